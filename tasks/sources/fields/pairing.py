"""Pair the files of some fields by what their wildcards matched."""

import re
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from tensorprep.errors import NoDataError, UsageError, some
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.sources.base.wildcards import field_pattern, literal_length
from tensorprep.tasks.sources.layouts.tree import stem_of


class Match(NamedTuple):
    file: File
    folders: tuple[str, ...]  # what each ** stood for
    names: tuple[str, ...]  # and each * and ?
    stems: tuple[str, ...]  # the same, less the suffix that a last * took


def matches(globs: dict[str, str], files: list[File]) -> dict[str, list[Match]]:
    """A file that fits several fields goes to those whose wildcards spell out the most."""
    globs = {name: f"{glob}/*" if glob.endswith("**") else glob for name, glob in globs.items()}
    found: dict[str, list[Match]] = {}
    taken: dict[str, int] = {}
    for name in sorted(globs, key=lambda name: -literal_length(globs[name])):
        pattern, length = field_pattern(globs[name]), literal_length(globs[name])
        are_folders = [token == "**" for token in re.findall(r"\*\*|[*?]", globs[name])]
        takes_suffix = globs[name].endswith("*") and not globs[name].endswith(".*")
        found[name] = []
        for file in files:
            if (match := pattern.fullmatch(file.id)) and taken.setdefault(
                file.id, length
            ) == length:
                parts = list(zip(match.groups(), are_folders, strict=False))
                folders = tuple(part for part, is_folder in parts if is_folder)
                names = tuple(part for part, is_folder in parts if not is_folder)
                stems = (*names[:-1], stem_of(names[-1])) if takes_suffix else names
                found[name].append(Match(file, folders, names, stems))
        if not found[name]:
            others = f"It has {some((file.id for file in files), 3)}. " if files else ""
            raise NoDataError(
                f"No file fits the field '{name}', \"{globs[name]}\". {others}Paths start at the "
                "source, and **/ stands for any folders."
            )
    return {name: found[name] for name in globs}


def partners(rows: list[Match], others: list[Match], field: str) -> list[File | None]:
    """The file of another field for each row. Suffixes and case count only where they must."""
    depth = min(len(rows[0].folders), len(others[0].folders))
    count = min(len(rows[0].names), len(others[0].names))

    def by_key(found: list[Match], part: str, fold: Callable[[str], str]) -> dict[str, list[File]]:
        groups = defaultdict(list)
        for match in found:
            words = [*match.folders[:depth], *getattr(match, part)[:count]]
            groups[fold("\0".join(words))].append(match.file)
        return groups

    paired: dict[str, File] = {}
    folds: list[Callable[[str], str]] = [str, str.casefold]
    for way in product(("names", "stems"), folds):
        used = {file.id for file in paired.values()}
        theirs = by_key([match for match in others if match.file.id not in used], *way)
        for key, own in by_key([m for m in rows if m.file.id not in paired], *way).items():
            if key in theirs:
                _require_one_each(own, theirs[key], field)
                paired[own[0].id] = theirs[key][0]
    if not paired:
        raise UsageError(
            f"No file of the field '{field}', such as {others[0].file.id}, pairs with a row such "
            f"as {rows[0].file.id}. Their wildcards must stand for the same words."
        )
    return [paired.get(match.file.id) for match in rows]


def _require_one_each(rows: list[File], others: list[File], field: str) -> None:
    if len(rows) > 1 or len(others) > 1:
        one, several = (rows[0], others) if len(others) > 1 else (others[0], rows)
        raise UsageError(
            f"The field '{field}' is ambiguous: {one.id} pairs with both {several[0].id} and "
            f"{several[1].id}. Remove one, list it in `ignore:`, or narrow the wildcards."
        )
