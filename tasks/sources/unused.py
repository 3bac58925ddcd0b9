"""Files that look like part of the data set, and were not used.

Those that would give other rows, labels or splits raise a doubt, and the others a warning.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorprep.errors import counted, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.core.files.listing import File, named
from tensorprep.tasks.core.remarks import UNRELATED, Doubt
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.split_words import SPLIT_OF_WORD, split_in_name, splits_in_name
from tensorprep.tasks.sources.layouts.tree import stem_of
from tensorprep.tasks.sources.registry import READERS

_ANNOTATIONS = re.compile(r"label|annot|class(es|_)|ground.?truth|caption|split", re.IGNORECASE)
_FEW_PICTURES = 5
_LISTS_TRIED, _LINES_TRIED, _LIST_BYTES = 20, 1000, 2**26
_LIST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt")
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


def unused_data(kind: str, scan: Scan, explained: set[str]) -> Iterator[str]:
    """One warning for each kind of them."""
    by_kind: dict[str, list[str]] = {}
    status: Any = None  # a kind claims a file by its name alone
    for name in sorted(set(scan.passed_over.get(UNRELATED, ())) - explained):
        file = File(name, name, status)
        other = next((other for other in READERS if READERS[other].claims(file)), "text")
        if other != "text" or splits_in_name(name) or _ANNOTATIONS.search(name):
            by_kind.setdefault(other, []).append(name)
    for other, names in by_kind.items():
        if other == "images" and len(names) <= _FEW_PICTURES and not splits_in_name(names[0]):
            continue  # they may just show the data
        remedy = f"To read that, point the source at it, or set `type: {other}`"
        if other == "text":
            remedy = "If it holds rows, labels or splits, point at a table of them (`type: table`)"
        remedy = _REMEDIES.get((kind, scan.modality, other), remedy)
        yield f"Not used: {some(names, 3)}. {remedy}; else list that in the source's `ignore:`."


def captions_beside(scan: Scan) -> set[str]:
    """The text files that are named like a row, if most rows have one."""
    texts = {name for name in scan.passed_over.get(UNRELATED, ()) if name.endswith(".txt")}
    if 2 * len(texts) <= len(scan.ids):
        return set()
    captions = texts.intersection(f"{name.rpartition('.')[0]}.txt" for name in scan.ids)
    return captions if 2 * len(captions) > len(scan.ids) else set()


def unopened(archives: list[File], files: Sequence[File]) -> Doubt:
    """For archives that have nearly all the bytes, beside files that give rows too."""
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


def outnumbered(kind: str, scan: Scan, source: SourceSpec) -> Iterator[Doubt]:
    """Images, sounds or videos that are unused, though there is one for each row or more."""
    unused, least = scan.passed_over.get(UNRELATED, []), max(len(scan.ids), 1)
    least += kind == "table"  # it may well have a line for each
    if source.type or source.fields or source.describes_a_table() or len(unused) < least:
        return
    status: Any = None
    for other in (
        other for other in ("images", "audio", "video") if other not in (kind, scan.modality)
    ):
        if len(names := [n for n in unused if READERS[other].claims(File(n, n, status))]) >= least:
            yield (
                f"As {kind}, the source has {counted(len(scan.ids), 'row')}. But it also has "
                f"{counted(len(names), 'file')} of {other}, such as {names[0]}.",
                {f"Read the {other}.": {"type": other}, f"Read the {kind}.": {"type": kind}},
            )


def unused_lists(scan: Scan, files: Sequence[File], source: SourceSpec) -> Iterator[Doubt]:
    """Tables and lists that name the rows' files, and have the splits or labels that those lack."""
    unused = {name for name in scan.passed_over.get(UNRELATED, ()) if _may_list_rows(name)}
    if scan.ids_are_positions or not unused:
        return
    found = [
        file for file in named(files, unused.__contains__) if file.status.st_size < _LIST_BYTES
    ]
    names = {name.rpartition("/")[2] for name in scan.ids}
    names |= {stem for stem in map(stem_of, names) if not stem.isdecimal()}
    lists = {file.id: lines for file in found[:_LISTS_TRIED] if (lines := _naming(file, names))}
    ignoring = {"That is no part of the data set.": {"ignore": [f"/{name}" for name in lists]}}
    is_of_images = scan.modality == "images" and not scan.fields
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
    """The file's lines if most of them have one of the names, and otherwise none."""
    (content,) = FileBytes([file.path])(np.zeros(1, np.int64))
    lines = [line for line in content.decode("utf-8-sig", "replace").splitlines() if line.strip()]
    tried = lines[:: len(lines) // _LINES_TRIED + 1]
    hits = sum(not names.isdisjoint([*_cells(line), *re.split(r"[\s/\\]", line)]) for line in tried)
    return lines if 2 * hits >= len(tried) else []


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in re.split(r'[,;|\t"/\\]', line)]


def _gives_splits(name: str, lines: list[str], rows: int) -> bool:
    """A held-out list of only some of the rows does, and so do cells that name several splits."""
    if split_in_name(stem_of(name)) not in (None, TRAIN):
        return len(lines) < rows
    cells = {cell.lower() for line in lines for cell in re.split(r'[,;|\t" ]', line)}
    return len({SPLIT_OF_WORD[word] for word in cells.intersection(SPLIT_OF_WORD)}) > 1
