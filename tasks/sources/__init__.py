"""Look at a source, whatever its kind.

A kind of source is a module with `claims(file)` and `scan(source, files, index)`, named in KINDS.
"""

from pathlib import Path
from types import ModuleType

from tensorprep.errors import UsageError, counted, suggest
from tensorprep.storage.index import Index
from tensorprep.tasks.code.modules import import_reference
from tensorprep.tasks.sources import array_files, cifar, custom, images, tables, texts
from tensorprep.tasks.sources.remote import list_objects, mirror
from tensorprep.tasks.sources.scan import Scan
from tensorprep.tasks.sources.spec import SourceSpec
from tensorprep.tasks.sources.walk import File, walk

# In a mixed folder the kind with the most files wins, and of equals the first.
KINDS: dict[str, ModuleType] = {
    "cifar": cifar,
    "arrays": array_files,
    "table": tables,
    "images": images,
    "text": texts,
}


def scan_source(source: SourceSpec, index: Index, code_folder: Path) -> Scan:
    if source.data is not None:
        from tensorprep.tasks.sources.memory import scan_memory

        return scan_memory(source.data, source)
    listing = list_objects(source.url) if source.url else None
    if source.url and listing:
        if listing.files and (source.type or _kind_of(source, listing.files)) != "images":
            copy = {"path": mirror(source.url, listing.files, index), "url": None}
            return scan_source(source.model_copy(update=copy), index, code_folder)
    elif not source.path.exists():
        raise UsageError(f"The source {source.path} does not exist. Check the path.")
    if source.type and ":" in source.type:
        return custom.scan_with(import_reference(source.type, code_folder), source)
    listing = listing or walk(source.path)
    kind = source.type or _kind_of(source, listing.files)
    if kind in custom.registered:
        return custom.scan_with(custom.registered[kind][0], source)
    if kind not in KINDS:
        raise UsageError(
            f"Unknown source type '{kind}'. {suggest(kind, [*KINDS, *custom.registered])}"
        )
    source.require_only_settings_for(kind)
    files = listing.files
    if kind != "images" and source.path.is_dir():  # images are known by content, not by name
        files = [file for file in files if KINDS[kind].claims(file)]
    scan: Scan | None = KINDS[kind].scan(source, files, index) if files or source.inputs else None
    if scan is None or not (scan.ids or scan.rejected):
        others = f", only {counted(len(listing.files), 'other file')}" if listing.files else ""
        others = "; it is empty" if source.path.is_file() and kind == "text" else others
        raise UsageError(
            f"The source {source.place} holds no data that tensorprep reads{others}. "
            "Point it at images, arrays, tables or text files, or set the source's `type:`."
        )
    scan.ignored += listing.ignored + len(listing.files) - len(files)
    scan.rejected += listing.rejected
    return scan


def _kind_of(source: SourceSpec, files: list[File]) -> str:
    if source.inputs or source.targets:
        return "arrays"
    if source.text or source.image:
        return "table"
    counts = {
        name: sum(file.id.lower().endswith(suffixes) for file in files)
        for name, (_, suffixes) in custom.registered.items()
    }
    sample = files[:: len(files) // 1000 + 1]
    counts |= {
        name: sum(map(kind.claims, sample)) * len(files) // max(len(sample), 1)
        for name, kind in KINDS.items()
        if name not in counts
    }
    kind = max(counts, key=counts.__getitem__)
    if kind in ("images", "text") and source.named_columns():
        # A label column is in a table, such as the labels.csv beside the images.
        return (
            "table"
            if any(map(tables.claims, files)) or (kind == "text" and source.path.is_file())
            else kind
        )
    return kind if counts[kind] else "images"
