"""Scan a source: list its files, let the kinds claim them, read the winner's, account for all."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from tensorprep.errors import NoDataError, UsageError, some
from tensorprep.storage.format.ids import as_ids
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.files.downloads import distrust_downloads
from tensorprep.tasks.core.files.listing import ARCHIVE, Files, Paths
from tensorprep.tasks.core.files.walk import Listing, walk
from tensorprep.tasks.core.remarks import DRAWN, UnclearError, question
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources import custom
from tensorprep.tasks.sources.account import settle_account, unopened, unread_annotations
from tensorprep.tasks.sources.arbiter import are_the_bulk, choose, no_data
from tensorprep.tasks.sources.base.cache import Delegation, PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import NO_LABELS, SourceSpec
from tensorprep.tasks.sources.fields.orientation import laid_on_photos
from tensorprep.tasks.sources.listing import (
    Objects,
    list_objects,
    with_members,
    without_ignored,
    without_joined,
)
from tensorprep.tasks.sources.registry import SOURCES, AnySourceSpec
from tensorprep.tasks.sources.source import Source
from tensorprep.tasks.sources.tables.reader import TableSource


def scan_source(
    spec: AnySourceSpec,
    index: Index,
    code_folder: Path,
    objects: list[Objects] | None = None,
    tasks: Delegation | None = None,
) -> Scan:
    """Return the source's rows, or stop if it has two readings.

    `objects` are what tasks have listed. With `tasks`, the scan may leave new files to those.
    """
    distrust_downloads()
    try:
        with PartCache(index, spec, tasks) as cache:
            listing = Listing(Files.of([]))
            if spec.parts:
                return _curated(_scan_parts(spec, index, code_folder), spec, cache)
            if spec.query:
                scan = _scan_query(spec, cache)
            elif spec.data is None:
                scan, listing = _scan_files(spec, cache, code_folder, objects)
            else:
                from tensorprep.tasks.sources.memory.data import scan_memory

                _require_no_paths(spec.data, code_folder)
                scan = scan_memory(spec.data, spec, cache)
            _require_one_reading(scan := _curated(scan, spec, cache), spec)
            return laid_on_photos(scan, spec, listing, cache)
    except UnclearError as error:
        given = spec.model_dump(by_alias=True, exclude_defaults=True)
        holder = "that part" if spec.asked else "`source:`"
        raise UsageError(question(error.doubt, given, holder)) from None


def _curated(scan: Scan, spec: AnySourceSpec, cache: PartCache) -> Scan:
    if scan.is_curated or not (spec.is_curated and len(scan.keys)):
        return scan
    from tensorprep.tasks.sources.tables.curated import curated  # it imports pyarrow

    return curated(scan, spec, cache)


def _scan_parts(spec: AnySourceSpec, index: Index, code_folder: Path) -> Scan:
    from tensorprep.tasks.sources.parts import combined, mixed_columns

    def scanned(name: str, *written: str) -> Scan:
        part, asked = spec.parts[name], spec.asked_of_parts()
        asked.written += written
        # Its own labels are not used then, and so no row is rejected for lack of one.
        label = part.label or (NO_LABELS if spec.label == NO_LABELS else None)
        part = part.model_copy(update={"label": label, "asked": asked})
        try:
            return scan_source(cast(AnySourceSpec, part), index, code_folder)
        except UsageError as error:
            raise UsageError(f"In the part '{name}': {error}") from None

    scans = {name: scanned(name) for name in spec.parts}
    scans |= {name: scanned(name, *columns) for name, columns in mixed_columns(scans).items()}
    return combined(scans, with_labels=not spec.label)


def _scan_query(spec: AnySourceSpec, cache: PartCache) -> Scan:
    """Run the query anew, since nothing else tells whether a database has changed."""
    from tensorprep.tasks.sources.curation.side_tables import queried
    from tensorprep.tasks.sources.tables.scanning import scan_tables

    TableSource(spec, listing := Listing(Files.of([])), cache).require_known_settings()
    if not len(table := queried(spec, "the query", spec)):
        raise UsageError(f"The query gives no rows from {spec.place}. Check it.")
    folder = spec.path if spec.database else spec.path.parent  # where named files lie
    return scan_tables([table], [], spec.model_copy(update={"path": folder}), cache, listing)


def _scan_files(
    spec: AnySourceSpec, cache: PartCache, code_folder: Path, objects: list[Objects] | None
) -> tuple[Scan, Listing]:
    if not (spec.url or spec.path.exists()):
        raise UsageError(f"The source {spec.path} does not exist. Check the path.")
    found = list_objects(spec.url, objects) if spec.url else walk(spec.path)
    state = found.files.state(), found.rejected, found.passed_over, custom.suffixes()
    if state[0] and (known := cache.recalled("listing", state)):
        paths = replace(found.files.paths, ids=as_ids(known.ids))
        return replace(known, read=FileBytes(paths)), found
    listing = without_ignored(found.with_files(found.files.in_order()) if spec.url else found, spec)
    listing, uncurated = without_joined(listing, spec), spec.uncurated()
    kinds: list[Source[Any]] = [*custom.sources(spec, listing, cache, code_folder)]
    for kind in (kind for kind in SOURCES if kind.name not in custom.registered):
        kinds.append(kind(spec if kind.has_columns else uncurated, listing, cache))
    scan, listing = _scan_listed(kinds)
    # Then it has read nothing but these files, and each row is one of them.
    rows = getattr(scan.read, "paths", None)
    is_plain = isinstance(scan.read, FileBytes) and isinstance(rows, Paths) and rows.root
    if state[0] and is_plain and scan.is_self_contained and not (cache.has_guessed or scan.fields):
        cache.remember("listing", state, scan)
    return scan, listing


def _scan_listed(kinds: list[Source[Any]]) -> tuple[Scan, Listing]:
    """Open archives only if the other files give no rows, since most lie beside their content."""
    spec, listing, cache = kinds[0].spec, kinds[0].listing, kinds[0].cache
    suffixes = {suffix for suffix in listing.suffix_counts() if ARCHIVE.search(suffix)}
    packed = listing.with_files(listing.with_suffixes(suffixes))
    archives = packed.without([file for kind in kinds for file in kind.of(packed).recognised()])
    if not archives:
        return _scan_claimed(kinds), listing
    is_packed = are_the_bulk(archives, listing.files)
    if len(archives) < len(listing.files):
        try:
            scan = _scan_claimed(kinds)
        except UsageError as error:
            if not (is_packed or isinstance(error, NoDataError)):
                raise
        else:
            if scan.ids:
                are_missed = is_packed and not scan.used.issuperset(archives.ids)
                scan.doubts[:0] = [unopened(archives, listing.files)] if are_missed else []
                return scan, listing
    listing = without_ignored(with_members(listing, archives, cache), spec)
    return _scan_claimed([kind.of(listing) for kind in kinds]), listing


def _scan_claimed(kinds: list[Source[Any]]) -> Scan:
    source, claim = choose(kinds)
    spec, listing = source.spec, source.listing
    try:
        source.require_known_settings()
        parts, make = source.parts(claim), partial(source.scan, claim)
        context = parts and digest([source.name, source.version], listing.files.ids.joined())
        scan = source.cache.remembered(parts, context, make) if parts else make()
    except UnclearError:
        raise
    except UsageError as error:
        hint = unread_annotations(source)
        raise type(error)(f"{error} {hint.warning}") if hint else error from None
    if not (scan.ids or scan.rejected):
        raise no_data(spec, listing)
    if source.field and not scan.fields:
        scan.fields = {source.field: scan.as_field()}
    settle_account(scan, source, claim, kinds)
    return scan


def _require_no_paths(data: object, folder: Path) -> None:
    """Refuse a list of folders or files, whose names would else be taken for texts."""

    def is_path(item: object) -> bool:
        if not isinstance(item, str | os.PathLike):
            return False
        return item != "" and os.path.exists(folder / item)

    if isinstance(data, list | tuple) and data and all(map(is_path, data)):
        raise UsageError(
            f"The source is a list of paths: {some(map(str, data))}. Give the one folder that "
            "holds them, with `ignore:` for all else. If they are texts, give a NumPy array."
        )


def _require_one_reading(scan: Scan, spec: SourceSpec) -> None:
    """Raise for the scan's first open doubt."""
    if spec.resplit and scan.splits is not None:
        raise UsageError(
            f"{spec.place} has its own splits, from {scan.splits_from or 'its files'}. "
            "Remove `resplit`, which is for names that only look like splits."
        )
    are_splits_settled = spec.resplit or scan.splits is not None
    for evidence, readings in scan.doubts:
        if not (are_splits_settled and DRAWN.keys() <= readings.keys()):
            raise UnclearError((evidence, readings))
