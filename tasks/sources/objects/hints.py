"""Notice annotations in a source that is read without them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tensorprep.errors import explained
from tensorprep.tasks.core.files.listing import File, named, stem_of
from tensorprep.tasks.core.files.opening import read_file
from tensorprep.tasks.sources.images.examining import IMAGE_SUFFIXES

_SIGNS = {
    "yolo": (".txt", rb"\A\W*\d+(\.0)?([ \t,]+[01]([.,]\d+)?){4}"),
    "voc": (".xml", rb"<annotation[ >].*<(bndbox|size)>"),
    "coco": (".json", rb'"(category_id|iscrowd|supercategory)"|"images"\s*:\s*\[.*"file_name"'),
}
_FILES_TRIED, _PEEK = 8, 2**14


class Hint(NamedTuple):
    warning: str
    files: set[str]


def annotations_among(files: Sequence[File]) -> Hint | None:
    """Its warning names the `type:` for them."""
    others = [*named(files, lambda name: name.lower().endswith((".txt", ".xml", ".json")))]
    stems = {stem_of(file.id) for file in files if file.suffix in IMAGE_SUFFIXES} if others else ()
    for kind, (suffix, sign) in _SIGNS.items() if stems else ():
        own = [file for file in others if file.suffix == suffix]
        own = own if kind == "coco" else [file for file in own if stem_of(file.id) in stems]
        for file in own[:: len(own) // _FILES_TRIED + 1]:
            with explained(f"read {file.path}"):
                start = read_file(file.path, _PEEK)
            if re.search(sign, start, re.DOTALL):
                warning = (
                    f"{file.id} looks like annotations. To read the images with their objects, set "
                    f"the source's `type: {kind}`; else list such files in its `ignore:`."
                )
                return Hint(warning, {file.id for file in own})
    return None
