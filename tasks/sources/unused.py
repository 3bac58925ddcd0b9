"""Warn of files that look like part of the data set, and were not used."""

import re
from collections.abc import Iterator
from typing import Any

from tensorprep.errors import some
from tensorprep.tasks.sources.base.remarks import UNRELATED
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.paths.files import File
from tensorprep.tasks.sources.paths.split_words import splits_in_name
from tensorprep.tasks.sources.registry import READERS

_ANNOTATIONS = re.compile(r"label|annot|class(es|_)|ground.?truth|caption|split", re.IGNORECASE)
_FEW_PICTURES = 5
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


def unopened(archives: list[File]) -> str:
    return (
        f"Not opened: {some((file.id for file in archives), 3)}. To read the data in there, set "
        "the source's `type:` to its kind, or list the other files in `ignore:`."
    )
