"""Account for every file of a source: it is used, rejected or counted as ignored.

Unused files that would give other rows, labels or splits raise a doubt, and others a warning.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from tensorprep.errors import explained, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.core.files.listing import File, named, stem_of, suffix_of
from tensorprep.tasks.core.files.opening import read_file
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.remarks import UNRELATED, Doubt
from tensorprep.tasks.sources.base.names import SPLIT_OF_WORD, split_in_name, splits_in_name
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.objects.hints import Hint, annotations_among
from tensorprep.tasks.sources.source import FEW_FILES, Claim, Source

_ANNOTATIONS = re.compile(r"label|annot|class(es|_)|ground.?truth|caption|split", re.IGNORECASE)
_LISTS_TRIED, _LINES_TRIED, _LIST_BYTES = 20, 1000, 2**26
_LIST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")
_PROSE = (".md", ".rst", ".text")
_LABEL_TITLES = ("label", "labels", "class")
# By the source's kind, what its rows are, and the kind of the unused file.
_REMEDIES = {
    ("images", "images", "table"): "If it lists the images, name its column of labels with --label",
    (
        "table",
        "table",
        "images",
    ): "If the table names them, set the source's `image:` to the column",
    ("table", "images", "images"): "The table does not name them. Add them to it, or point at them",
}


def settle_account(scan: Scan, chosen: Source[Any], claim: Claim, kinds: list[Source[Any]]) -> None:
    """Count the files that gave nothing as ignored, and point out those that look like data."""
    listing = chosen.listing
    told = scan.used.union((name for name, _ in scan.rejected), *scan.passed_over.values())
    scan.pass_over(UNRELATED, (n for n in listing.without(claim.files).ids if n not in told))
    scan.absorb(listing)
    if skipped := [f"{kind} ({count:,})" for kind, count in scan.skipped.items()]:
        scan.notes.append(f"Skipped: {', '.join(skipped)}.")
    if not (names := {*scan.passed_over.get(UNRELATED, ())}):
        return
    unused = listing.with_files(named(listing.files, names.__contains__))
    scan.doubts += _unused_lists(scan, unused.files, chosen.spec)
    if hint := unread_annotations(chosen):
        scan.warnings.append(hint.warning)
    elif captions := _captions_beside(scan):
        scan.notes.append(
            "Most rows have a .txt file beside them. To read both, set the source's "
            f'`fields: {{{chosen.field or "image"}: "**/*{suffix_of(scan.ids[0])}", '
            'caption: "**/*.txt"}`.'
        )
    if not chosen.spec.has_paired_files:  # whose wildcards have chosen their files
        known = hint.files if hint else captions
        unused = unused.with_files(named(unused.files, lambda name: name not in known))
        scan.warnings += _unused_data(chosen.name, scan, unused, kinds)


def unread_annotations(chosen: Source[Any]) -> Hint | None:
    """Return a hint at annotations among the files, unless the settings say what to read."""
    is_told = chosen.spec.type or chosen.spec.fields
    return None if is_told else annotations_among(chosen.listing.files)


def _unused_data(kind: str, scan: Scan, unused: Listing, kinds: list[Source[Any]]) -> Iterator[str]:
    """Yield a warning for each kind of unused file that looks like data."""
    kind_of = dict.fromkeys(unused.files.ids, "text")
    for other in reversed(kinds):
        files = other.of(unused).recognised()
        kind_of |= dict.fromkeys((file.id for file in files), other.name)
    by_kind: dict[str, list[str]] = {}
    for name, other_kind in kind_of.items():
        if other_kind != "text" or splits_in_name(name) or _ANNOTATIONS.search(name):
            by_kind.setdefault(other_kind, []).append(name)
    if kind == "text" and len(prose := unused.with_suffixes(_PROSE)) > FEW_FILES:
        yield f"Not used: {some(prose.ids, 3)}. `type: text` reads them, or `ignore:` them."
    for other_kind, names in by_kind.items():
        if other_kind == "images" and len(names) <= FEW_FILES and not splits_in_name(names[0]):
            continue
        remedy = f"To read that, point the source at it, or set `type: {other_kind}`"
        if other_kind == "text":
            remedy = "If it holds rows, labels or splits, point at a table of them (`type: table`)"
        remedy = _REMEDIES.get((kind, scan.modality, other_kind), remedy)
        yield f"Not used: {some(names, 3)}. {remedy}; else list that in the source's `ignore:`."


def _captions_beside(scan: Scan) -> set[str]:
    """Return the text files that are named like a row, if most rows have one."""
    texts = {name for name in scan.passed_over.get(UNRELATED, ()) if name.endswith(".txt")}
    if 2 * len(texts) <= len(scan.ids):
        return set()
    captions = texts.intersection(f"{name.rpartition('.')[0]}.txt" for name in scan.ids)
    return captions if 2 * len(captions) > len(scan.ids) else set()


def unopened(archives: Sequence[File], files: Sequence[File]) -> Doubt:
    """Return the doubt about archives with nearly all the bytes, beside files that give rows."""
    packed = [file.id for file in archives]
    others = sorted({file.id for file in files}.difference(packed))
    # Folders stand for their files, unless an archive lies in there too.
    shared = {name.partition("/")[0] for name in packed}
    tops = (name if (top := name.partition("/")[0]) in shared else top for name in others)
    return (
        f"Nearly all of the source lies in {some(packed, 3)}, but the files beside that give rows "
        f"too: {some(others, 3)}.",
        {
            "The data is in the archives.": {"ignore": [f"/{top}" for top in dict.fromkeys(tops)]},
            "The data is in the other files.": {"ignore": [f"/{name}" for name in packed]},
        },
    )


def _unused_lists(scan: Scan, unused: Sequence[File], source: SourceSpec) -> Iterator[Doubt]:
    """Yield a doubt for each list that names the rows' files, with splits or labels they lack."""
    found = [file for file in named(unused, _may_list_rows) if file.status.st_size < _LIST_BYTES]
    if scan.ids_are_positions or not found:
        return
    names = {name.rpartition("/")[2] for name in scan.ids}
    names |= {stem for stem in map(stem_of, names) if not stem.isdecimal()}
    lists = {file.id: lines for file in found[:_LISTS_TRIED] if (lines := _naming(file, names))}
    ignoring = {"That is no part of the data set.": {"ignore": [f"/{name}" for name in lists]}}
    is_of_images = scan.codec.is_photo and not scan.fields
    for name, lines in lists.items():
        is_table = is_of_images and not name.lower().endswith(".txt")
        titles = [title for title in _cells(lines[0]) if title.lower() in _LABEL_TITLES]
        if scan.splits is None and _gives_splits(name, lines, len(scan.ids)):
            tables = {"The tables give the rows, their splits and labels.": {"type": "table"}}
            yield (
                f"{name} lists files of the source with a split, which they would not get. "
                "Folders train/ and test/ would give it to them.",
                (tables if is_table else {}) | ignoring,
            )
        elif is_table and titles and not scan.classes and source.label is None:
            yield (
                f"{name} lists the images with a '{titles[0]}', but they would get no label.",
                {"That column has their labels.": {"label": titles[0]}} | ignoring,
            )


def _may_list_rows(name: str) -> bool:
    is_text = name.lower().endswith(".txt")
    return bool(splits_in_name(stem_of(name))) if is_text else name.lower().endswith(_LIST_SUFFIXES)


def _naming(file: File, names: set[str]) -> list[str]:
    """Return the file's lines if most of them have one of the names, and otherwise none."""
    with explained(f"read {file.path}"):
        content = read_file(file.path)
    lines = [line for line in content.decode("utf-8-sig", "replace").splitlines() if line.strip()]
    tried = lines[:: len(lines) // _LINES_TRIED + 1]
    hits = sum(not names.isdisjoint([*_cells(line), *re.split(r"[\s/\\]", line)]) for line in tried)
    return lines if 2 * hits >= len(tried) else []


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in re.split(r'[,;|\t"/\\]', line)]


def _gives_splits(name: str, lines: list[str], rows: int) -> bool:
    """Return whether the list holds out only some of the rows, or its cells name several splits."""
    if split_in_name(stem_of(name)) not in (None, TRAIN):
        return len(lines) < rows
    cells = {cell.lower() for line in lines for cell in re.split(r'[,;|\t" ]', line)}
    return len({SPLIT_OF_WORD[word] for word in cells.intersection(SPLIT_OF_WORD)}) > 1
