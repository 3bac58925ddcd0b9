"""Look at a source, whatever its kind."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tensorprep.errors import NoDataError, UsageError, counted, some, suggest
from tensorprep.storage.format.ids import as_ids
from tensorprep.storage.index.database import Index
from tensorprep.tasks.codecs.images.traits import NOT_COLOURS
from tensorprep.tasks.core.files.listing import File, Files, Paths, named, suffix_of
from tensorprep.tasks.core.files.walk import Listing, are_the_bulk, in_order, walk_quickly
from tensorprep.tasks.core.remarks import DRAWN, UNRELATED, UnclearError, question
from tensorprep.tasks.core.runtime.imports import import_reference
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources import custom
from tensorprep.tasks.sources.base.remembered import recalled_scan, remember_scan, request_of
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.wildcards import ignore_pattern
from tensorprep.tasks.sources.detection import files_of, is_listed, kind_of, last_resort
from tensorprep.tasks.sources.exports.reader import is_export
from tensorprep.tasks.sources.fields.files import scan_paired
from tensorprep.tasks.sources.fields.orientation import laid_on_photos
from tensorprep.tasks.sources.members import archives_among, list_members
from tensorprep.tasks.sources.objects.hints import Hint, annotations_among
from tensorprep.tasks.sources.registry import READERS
from tensorprep.tasks.sources.remote import Objects, list_objects, mirror
from tensorprep.tasks.sources.unused import (
    captions_beside,
    outnumbered,
    unopened,
    unused_data,
    unused_lists,
)


def scan_source(
    source: SourceSpec,
    index: Index,
    code_folder: Path,
    objects: list[Objects] | None = None,
    unread: list[Files] | None = None,
) -> Scan:
    """`objects` are what tasks have listed. For `unread`, see `Listing`."""
    try:
        require_one_reading(scan := _scan(source, index, code_folder, objects, unread), source)
        return laid_on_photos(scan, source, index)
    except UnclearError as error:
        given = source.model_dump(by_alias=True, exclude_defaults=True)
        raise UsageError(question(error.doubt, given)) from None


def _scan(
    source: SourceSpec,
    index: Index,
    code_folder: Path,
    objects: list[Objects] | None = None,
    unread: list[Files] | None = None,
) -> Scan:
    if source.data is not None:
        from tensorprep.tasks.sources.memory import scan_memory

        return scan_memory(source.data, source, index)
    if not (source.url or source.path.exists()):
        raise UsageError(f"The source {source.path} does not exist. Check the path.")
    if source.type and ":" in source.type and not source.url:
        return custom.scan_with(import_reference(source.type, code_folder), source)
    found = list_objects(source.url, objects) if source.url else walk_quickly(source.path)
    files, request = Files.of(found.files), request_of(source, "files")
    state = files.state(), found.rejected, found.passed_over, custom.suffixes()
    if state[0] and (known := recalled_scan(index, request, state)):
        return replace(known, read=FileBytes(replace(files.paths, ids=as_ids(known.ids))))
    listing = _without_ignored(replace(in_order(found), unread=unread), source)
    if source.url and listing.files and not _is_streamed(source, listing.files):
        return _scan_mirror(source, listing, index, code_folder)
    scan = _scan_listed(source, listing, index)
    # Then it has read nothing but these files, and each row is one of them.
    paths = getattr(scan.read, "paths", None)
    is_plain = isinstance(paths, Paths) and paths.root and scan.is_self_contained
    if state[0] and is_plain and not (unread or scan.fields):
        remember_scan(index, request, state, scan)
    return scan


def _scan_mirror(source: SourceSpec, listing: Listing, index: Index, code_folder: Path) -> Scan:
    copy = {"path": mirror(str(source.url), listing.files, index), "url": None}
    scan = _scan(source.model_copy(update=copy), index, code_folder)
    scan.absorb(listing)
    for own in scan.by_basis.values():  # by value: workers have no such copy
        own.read = partial(own.read)
    return scan


def _is_streamed(source: SourceSpec, files: Sequence[File]) -> bool:
    if source.fields or are_the_bulk(archives_among(files), files):
        return False
    return (source.type or kind_of(source, files)) == "images"


def _scan_listed(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    """Archives are opened only if the other files give nothing: most lie beside their content."""
    is_own = source.url or source.type in custom.registered
    archives = [] if is_own else archives_among(listing.files)
    if not archives:
        return _scan_files(source, listing, index)
    is_packed = are_the_bulk(archives, listing.files)
    if len(archives) < len(listing.files):
        try:
            scan = _scan_files(source, listing.copy(), index)
        except UsageError as error:
            if not (is_packed or isinstance(error, NoDataError)):
                raise
        else:
            if scan.ids:
                scan.doubts[:0] = [unopened(archives, listing.files)] if is_packed else []
                return scan
    list_members(listing, archives, source, index)
    return _scan_files(source, _without_ignored(listing, source), index)


def _scan_files(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    if source.has_paired_files:
        scan = scan_paired(source, listing, index)
        scan.doubts += unused_lists(scan, listing.files, source)
        return scan
    if is_export(source, listing, index):
        return _scan_as("export", source, listing, index)
    kind = source.type or kind_of(source, listing.files)
    if kind in custom.registered:
        return custom.scan_with(custom.registered[kind][0], source)
    if kind not in READERS:
        raise UsageError(
            f"Unknown source type '{kind}'. {suggest(kind, [*READERS, *custom.registered])}"
        )
    if source.type:
        return _scan_as(kind, source, listing, index)
    return _scan_inferred(kind, source, listing, index)


def _scan_inferred(kind: str, source: SourceSpec, listing: Listing, index: Index) -> Scan:
    hint = None if source.url else annotations_among(listing.files)
    try:
        scan = _scan_as(kind, source, listing.copy(), index, hint)
    except UnclearError:
        raise
    except UsageError as error:
        other, files = last_resort(listing.files)
        is_likelier = isinstance(error, NoDataError) or are_the_bulk(files, listing.files)
        if other not in (None, kind) and is_likelier and not source.describes_a_table():
            return _scan_as(str(other), source, listing, index)
        raise type(error)(f"{error} {hint.warning}") if hint else error from None
    if not (scan.ids or listing.unread) and all(NOT_COLOURS in why for _, why in scan.rejected):
        return _scan_as("arrays", source.model_copy(update={"type": "arrays"}), listing, index)
    return scan


def _without_ignored(listing: Listing, source: SourceSpec) -> Listing:
    if source.ignore:
        ignored = ignore_pattern(source.ignore).fullmatch
        listing.pass_over("set to be ignored", (file.id for file in named(listing.files, ignored)))
        listing.files = named(listing.files, lambda name: not ignored(name))
    return listing


def _scan_as(
    kind: str, source: SourceSpec, listing: Listing, index: Index, hint: Hint | None = None
) -> Scan:
    field, everything = READERS[kind].field, listing.files
    reader = READERS[kind := "table" if is_listed(source, READERS[kind], everything) else kind]
    if source.fields and kind != "table":
        raise UsageError(
            f"The fields of {source.place} name columns, but it is not read as a table. For files, "
            'give each field wildcards, such as "**/*.png".'
        )
    source.require_only_settings_for(kind, reader.settings)
    if source.is_folder and not (source.url or reader.takes_all):
        listing.files = files_of(reader, everything)
        own = {file.id for file in listing.files}
        listing.others = [file for file in everything if file.id not in own]
    can_scan = listing.files or source.inputs or (source.root and everything) or kind == "images"
    scan: Scan | None = reader.scan(source, listing, index) if can_scan else None
    if scan is None or not (scan.ids or scan.rejected):
        raise _no_data(source, kind, everything)
    scan.absorb(listing)
    scan.pass_over(UNRELATED, (file.id for file in listing.others))
    if field and not scan.fields:
        scan.fields = {field: replace(scan)}
    captions = set() if hint else captions_beside(scan)
    scan.doubts += [*outnumbered(kind, scan, source), *unused_lists(scan, everything, source)]
    scan.warnings += [hint.warning] if hint else []
    scan.warnings += unused_data(kind, scan, hint.files if hint else captions)
    if captions:
        scan.notes.append(
            "Most rows have a .txt file beside them. To read both, set the source's "
            f'`fields: {{{field or "image"}: "**/*{suffix_of(scan.ids[0])}", '
            'caption: "**/*.txt"}`.'
        )
    return scan


def _no_data(source: SourceSpec, kind: str, files: Sequence[File]) -> UsageError:
    found = f", only {counted(len(files), 'other file')} ({some((f.id for f in files), 3)})"
    if not source.is_folder and kind == "text":
        found = "; it is empty"
    return NoDataError(
        f"The source {source.place} holds no data that tensorprep reads{found if files else ''}. "
        "Point it at images, audio, video, arrays, tables or text files, or set the source's "
        "`type: table`, `arrays` or `text`."
    )


def require_one_reading(scan: Scan, source: SourceSpec) -> None:
    """Raise for the scan's first open doubt."""
    if source.resplit and scan.splits is not None:
        raise UsageError(
            f"{source.place} has its own splits, from {scan.splits_from or 'its files'}. "
            "Remove `resplit`, which is for names that only look like splits."
        )
    are_splits_settled = source.resplit or scan.splits is not None
    for evidence, readings in scan.doubts:
        if not (are_splits_settled and DRAWN.keys() <= readings.keys()):
            raise UnclearError((evidence, readings))
