"""Notice annotations in a source that is read without them."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from tensorprep.errors import explained
from tensorprep.tasks.core.files.listing import File, named, stem_of
from tensorprep.tasks.core.files.opening import read_file
from tensorprep.tasks.sources.images import IMAGE_SUFFIXES

# For each `type:`, its files' suffix, whether they are named like images, and a mark in them.
_SIGNS = {
    "yolo": (".txt", True, rb"\A\W*\d+(\.0)?([ \t,]+[01]([.,]\d+)?){4}"),
    "voc": (".xml", True, rb"<annotation[ >].*<(bndbox|size)>"),
    "labelme": (".json", True, rb'"shapes"\s*:\s*\[|"imageData"\s*:'),
    "cvat": (".xml", False, rb"<annotations>\s*<(version>|meta>|image )"),
    "coco": (
        ".json",
        False,
        rb'"(category_id|iscrowd|supercategory)"|"images"\s*:\s*\[.*"file_name"',
    ),
}
_FILES_TRIED, _PEEK = 8, 2**14


class Hint(NamedTuple):
    """A warning that names the `type:` for some annotations, and the ids of their files."""

    warning: str
    files: set[str]


def annotations_among(files: Sequence[File], other_than: str = "") -> Hint | None:
    """Return a hint if some of the files look like the annotations of images among them."""
    others = [*named(files, lambda name: name.lower().endswith((".txt", ".xml", ".json")))]
    stems = {stem_of(file.id) for file in files if file.suffix in IMAGE_SUFFIXES} if others else ()
    peek = cache(_peek)
    for kind, (suffix, are_named_alike, sign) in _SIGNS.items() if stems else ():
        fitting = [file for file in others if file.suffix == suffix and kind != other_than]
        fitting = [file for file in fitting if not are_named_alike or stem_of(file.id) in stems]
        for file in fitting[:: len(fitting) // _FILES_TRIED + 1]:
            if re.search(sign, peek(file.path), re.DOTALL):
                warning = (
                    f"{file.id} looks like annotations. To read the images with their objects, set "
                    f"the source's `type: {kind}`; else list such files in its `ignore:`."
                )
                return Hint(warning, {file.id for file in fitting})
    return None


def _peek(path: str) -> bytes:
    with explained(f"read {path}"):
        return read_file(path, _PEEK)
