"""Look at a source, whatever its kind."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from tensorprep.errors import NoDataError, UsageError, counted, some, suggest
from tensorprep.storage.index.database import Index
from tensorprep.tasks.imports import import_reference
from tensorprep.tasks.sources import custom
from tensorprep.tasks.sources.base.remarks import UNRELATED
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.walk import File, Listing, are_the_bulk, suffix_of, walk
from tensorprep.tasks.sources.base.wildcards import ignore_pattern
from tensorprep.tasks.sources.detection import files_of, is_listed, kind_of, last_resort
from tensorprep.tasks.sources.fields.files import scan_paired
from tensorprep.tasks.sources.members import archives_among, list_members
from tensorprep.tasks.sources.objects.hints import Hint, annotations_among
from tensorprep.tasks.sources.pictures.traits import NOT_COLOURS
from tensorprep.tasks.sources.registry import READERS
from tensorprep.tasks.sources.remote import list_objects, mirror
from tensorprep.tasks.sources.unused import captions_beside, unopened, unused_data


def scan_source(source: SourceSpec, index: Index, code_folder: Path) -> Scan:
    if source.data is not None:
        from tensorprep.tasks.sources.memory import scan_memory

        return scan_memory(source.data, source, index)
    listing = _without_ignored(list_objects(source.url), source) if source.url else None
    if source.url and listing:
        if listing.files and not _is_streamed(source, listing.files):
            copy = {"path": mirror(source.url, listing.files, index), "url": None}
            mirrored = scan_source(source.model_copy(update=copy), index, code_folder)
            mirrored.absorb(listing)
            for own in mirrored.by_basis.values():  # by value: workers have no such copy
                own.read = partial(own.read)
            return mirrored
    elif not source.path.exists():
        raise UsageError(f"The source {source.path} does not exist. Check the path.")
    if source.type and ":" in source.type:
        return custom.scan_with(import_reference(source.type, code_folder), source)
    return _scan_listed(source, listing or _without_ignored(walk(source.path), source), index)


def _is_streamed(source: SourceSpec, files: list[File]) -> bool:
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
                scan.warnings += [unopened(archives)] * is_packed
                return scan
    list_members(listing, archives, source, index)
    return _scan_files(source, _without_ignored(listing, source), index)


def _scan_files(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    if source.has_paired_files:
        return scan_paired(source, listing, index)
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
    except UsageError as error:
        other, files = last_resort(listing.files)
        is_likelier = isinstance(error, NoDataError) or are_the_bulk(files, listing.files)
        if other not in (None, kind) and is_likelier and not source.describes_a_table():
            return _scan_as(str(other), source, listing, index)
        raise type(error)(f"{error} {hint.warning}") if hint else error from None
    if not scan.ids and all(NOT_COLOURS in why for _, why in scan.rejected):
        return _scan_as("arrays", source.model_copy(update={"type": "arrays"}), listing, index)
    return scan


def _without_ignored(listing: Listing, source: SourceSpec) -> Listing:
    if source.ignore:
        ignored = ignore_pattern(source.ignore).fullmatch
        listing.pass_over(
            "set to be ignored", (file.id for file in listing.files if ignored(file.id))
        )
        listing.files = [file for file in listing.files if not ignored(file.id)]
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
    if source.is_folder and not source.url:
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
    scan.warnings += [hint.warning] if hint else []
    scan.warnings += unused_data(kind, scan, hint.files if hint else captions)
    if captions:
        scan.notes.append(
            "Most rows have a .txt file beside them. To read both, set the source's "
            f'`fields: {{{field or "image"}: "**/*{suffix_of(scan.ids[0])}", '
            'caption: "**/*.txt"}`.'
        )
    return scan


def _no_data(source: SourceSpec, kind: str, files: list[File]) -> UsageError:
    found = f", only {counted(len(files), 'other file')} ({some((f.id for f in files), 3)})"
    if not source.is_folder and kind == "text":
        found = "; it is empty"
    return NoDataError(
        f"The source {source.place} holds no data that tensorprep reads{found if files else ''}. "
        "Point it at images, audio, video, arrays, tables or text files, or set the source's "
        "`type: table`, `arrays` or `text`."
    )
