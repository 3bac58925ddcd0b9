"""Tell the kind of a source, and which of its files are of that kind."""

from collections.abc import Sequence

from tensorprep.storage.format.table import SPLITS
from tensorprep.tasks.core.files.listing import File, suffix_of
from tensorprep.tasks.sources import custom
from tensorprep.tasks.sources.base.reader import Reader
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.registry import READERS
from tensorprep.tasks.sources.remote import starts_like_an_image

_FILES_SNIFFED = 20


def kind_of(source: SourceSpec, files: Sequence[File]) -> str:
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
        name: sum(map(reader.claims, sample)) * len(files) // max(len(sample), 1)
        for name, reader in READERS.items()
        if name not in counts and not reader.field
    }
    kind = max(counts, key=counts.__getitem__)
    if source.fields and kind not in custom.registered:
        is_table = not source.is_folder or any(map(READERS["table"].claims, files))
        return "table" if is_table else kind
    if not counts[kind]:
        return _kind_by_content(source, files)
    if kind in ("images", "text") and source.describes_a_table():
        # A label column is in a table, such as the labels.csv beside the images.
        is_one_for_each_split = kind == "text" and counts[kind] <= len(SPLITS)
        return (
            "table" if is_one_for_each_split or any(map(READERS["table"].claims, files)) else kind
        )
    return kind


def last_resort(files: Sequence[File]) -> tuple[str | None, list[File]]:
    """Of the kinds that give way to all others, the one with the most files, and those."""
    own = {n: [*filter(reader.claims, files)] for n, reader in READERS.items() if reader.field}
    kind = max(own, key=lambda name: len(own[name]))
    return kind if own[kind] else None, own[kind]


def is_listed(source: SourceSpec, reader: Reader, files: Sequence[File]) -> bool:
    """Whether a table names or holds the files of that reader's field."""
    has_table = bool(reader.field) and any(map(READERS["table"].claims, files))
    is_asked = bool(source.fields) or source.describes_a_table()
    return has_table and (is_asked or not any(map(reader.claims, files)))


def files_of(reader: Reader, files: Sequence[File]) -> list[File]:
    """Where the settings ask for a kind that knows none of them, those of the commonest suffix."""
    own = list(filter(reader.claims, files)) or _likely(reader, files)
    if own or not reader.likely_suffixes or reader.field:
        return own
    return max(_by_suffix(files).values(), key=len, default=[])


def _kind_by_content(source: SourceSpec, files: Sequence[File]) -> str:
    """Where no file has a suffix that tells."""
    likely = [name for name, own in READERS.items() if not own.field and _likely(own, files)]
    likely += ["table"] * source.describes_a_table()
    likely += filter(None, [last_resort(files)[0]])
    sample = files[:: len(files) // _FILES_SNIFFED + 1] if likely else []
    has_images = any(starts_like_an_image(file.path) for file in sample)
    return likely[0] if likely and not has_images else "images"


def _likely(reader: Reader, files: Sequence[File]) -> list[File]:
    """Those with the first of its likely suffixes that any file has."""
    by_suffix = _by_suffix(files)
    return next((by_suffix[suffix] for suffix in reader.likely_suffixes if suffix in by_suffix), [])


def _by_suffix(files: Sequence[File]) -> dict[str, list[File]]:
    groups: dict[str, list[File]] = {}
    for file in files:
        groups.setdefault(suffix_of(file.id.removesuffix(".gz")), []).append(file)
    return groups
