"""A field of texts whose files list many rows, by lines or as COCO's captions."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from tensorprep.errors import UsageError, some
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import guess_note, read_text
from tensorprep.tasks.core.files.walk import text_of
from tensorprep.tasks.core.samples import sample_keys
from tensorprep.tasks.core.settings import Encoded
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.part_rows import joined_parts
from tensorprep.tasks.sources.base.scan import NamedSplit, Scan
from tensorprep.tasks.sources.layouts.split_lists import by_ends, split_of_path
from tensorprep.tasks.sources.objects.finding import may_meet
from tensorprep.tasks.sources.texts import EMPTY_TEXT, scan_texts

_LINE = re.compile(r"^[^\S\n]*([^\s|]*)( *\||[^\S\n]*)(.*)", re.MULTILINE)


def listed_texts(
    rows: Sequence[str], files: list[File], source: Encoded, cache: PartCache
) -> tuple[Scan, dict[str, NamedSplit]]:
    """Return the rows that the files' lines name, and each row's file and split."""
    parts, find = cache.scans(partial(_read, source.encoding), files), _finder(rows)
    scan = joined_parts(files, parts)
    lines = [(file, name) for file, part in zip(files, parts, strict=True) for name in part.ids]
    by_row: dict[str, list[int]] = defaultdict(list)
    for at, (file, name) in enumerate(lines):
        if row := find(file, name):
            by_row[row].append(at)
    sound, empty = {}, sample_keys([""])[0]
    for row, places in by_row.items():
        if (scan.keys[places] != scan.keys[places[0]]).any():
            differing = dict.fromkeys(lines[at][0].id for at in places)
            scan.rejected.append((row, f"it has lines that differ, in {some(differing)}"))
        elif scan.keys[places[0]] == empty:
            scan.rejected.append((row, EMPTY_TEXT))
        else:
            sound[row] = places[0]
            scan.skip("lines that repeat an earlier one", len(places) - 1)
    scan.skip("lines that name no row", len(lines) - sum(map(len, by_row.values())))
    scan = scan.take(np.array([*sound.values()], np.int64))
    scan.ids, scan.ids_are_positions = [*sound], False
    if 2 * len(sound) <= min(len(rows), len(lines)):  # a text may begin with a name by chance
        return scan, {}
    holder_of = {row: lines[places[0]][0].id for row, places in by_row.items()}
    holders = {*holder_of.values()}
    for file, part in zip(files, parts, strict=True):
        if part.dialect["has_columns"] and file.id in holders:
            raise UsageError(
                f"The lines of {file.id} have several columns after a name. Keep one, or read that "
                "file as a table: point the source at it, and give each field its column."
            )
    splits = {file.id: split_of_path(file.id) for file in files}
    return scan, {row: (holder, splits[holder]) for row, holder in holder_of.items()}


def _read(encoding: str | None, path: str) -> Scan:
    """Return the words of each line, with the name before them for an id."""
    text, guessed = read_text(path, encoding)
    found = _coco_captions(text, path) if path.lower().endswith(".json") else _LINE.findall(text)
    lines = [(name, mark[-1:], words.strip()) for name, mark, words in found if name or words]
    scan = scan_texts([words for *_, words in lines], [text_of(name) for name, *_ in lines])
    with_more = sum(mark in ("|", "\t") and mark in words for _, mark, words in lines)
    scan.dialect = {"has_columns": 2 * with_more > len(lines)}
    scan.notes += [guess_note(text_of(posixpath.basename(path)), guessed)] if guessed else []
    return scan


def _coco_captions(text: str, path: str) -> list[tuple[str, str, str]]:
    """Return what `_LINE` would for each image of a COCO file, with a caption on each line."""
    try:
        content, captions = json.loads(text), defaultdict(list)
        for annotation in content["annotations"]:
            captions[annotation["image_id"]].append(" ".join(annotation["caption"].split()))
        return [(i["file_name"], "", "\n".join(captions[i["id"]])) for i in content["images"]]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(
            f"{path} has no captions in COCO's format. Narrow the field's wildcards, or read the "
            "file as a table."
        ) from None


def _finder(rows: Sequence[str]) -> Callable[[File, str], str | None]:
    """Return a function that gives the row which a file names.

    A file is about the nearest folder around it that has rows, since each may count from 0.
    """
    below = defaultdict(list)
    for row in rows:
        for folder in _folders(row):
            below[folder].append(row)
    known = cache(lambda folder: by_ends(below[folder]))

    def find(file: File, name: str) -> str | None:
        folder = next((folder for folder in _folders(file.id) if folder in below), "")
        found = known(folder).get(name.replace("\\", "/").removeprefix("./"), [])
        found = [row for row in found if may_meet(row, f"{file.id}/")]
        if len(found) > 1:
            raise UsageError(
                f"'{name}' in {file.id} may mean any of {some(found)}. Write its folder before it, "
                "list the others in `ignore:`, or narrow the wildcards."
            )
        return found[0] if found else None

    return find


def _folders(path: str) -> list[str]:
    """Return the folders around a file, from the nearest to the source itself."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) for depth in reversed(range(len(parts)))]
