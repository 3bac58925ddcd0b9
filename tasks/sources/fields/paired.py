"""A folder in which each row has a file for each field, paired by what their wildcards match."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from tensorprep.errors import NoDataError, UsageError, some
from tensorprep.tasks.core.files.listing import File, stem_of
from tensorprep.tasks.core.remarks import UNRELATED, Rejection
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan, with_fields
from tensorprep.tasks.sources.base.spec import FieldsSpec
from tensorprep.tasks.sources.base.wildcards import field_pattern, literal_length
from tensorprep.tasks.sources.fields.kinds import KINDS, kind_of_suffix
from tensorprep.tasks.sources.layouts import read_layout
from tensorprep.tasks.sources.source import Claim, Evidence, Source


class PairedSource(Source[FieldsSpec]):
    """A folder whose `fields:` are given by wildcards."""

    name, settings, holds_many_rows = "files that pair up", FieldsSpec, False
    refuses = frozenset({"label", "label_type", "layout", "root"})

    def answers_to(self, kind: str) -> bool:
        return self.spec.has_paired_files

    def claim(self) -> Claim | None:
        is_asked = self.spec.has_paired_files
        return (
            Claim(self.listing.files, Evidence.ASKED, holds_many_rows=False) if is_asked else None
        )

    def guess(self) -> None:
        return None

    def scan(self, claim: Claim) -> Scan:
        return _scan(self.spec, [*claim.files], self.cache)


def _scan(source: FieldsSpec, listed: list[File], cache: PartCache) -> Scan:
    found = matches({name: str(spec.files) for name, spec in source.fields.items()}, listed)
    first, *others = found
    fitting = {match.file.id for matched in found.values() for match in matched}
    unrelated = [file for file in listed if file.id not in fitting]
    files: dict[str, list[File | None]] = {first: [match.file for match in found[first]]}
    files |= {name: partners(found[first], found[name], name) for name in others}
    scans = {name: _read(name, [*filter(None, files[name])], source, cache) for name in found}
    layout = read_layout(scans[first].ids, source, unrelated, cache)

    rows = [match.file.id for match in found[first]]
    places = {name: _places(name, rows, files[name], scans[name]) for name in found}
    ids, whole, rejected = [scans[first].ids[at] for at in layout.used], [], list[Rejection]()
    for at, row in enumerate(ids):
        if reason := next((p[row] for p in places.values() if isinstance(p[row], str)), None):
            rejected.append((row, str(reason)))
        else:
            whole.append(at)
    fields = {n: scans[n].take(np.array([places[n][ids[at]] for at in whole], int)) for n in found}
    for name in others:
        fields[name].rejected = []  # they are told as their rows' reasons
    scan = layout.take(whole).describe(with_fields(fields))
    of_objects = (name for part in fields.values() for name in part.classes)
    scan.classes = list(dict.fromkeys([*scan.classes, *of_objects]))
    scan.rejected += rejected
    scan.pass_over(UNRELATED, (file.id for file in unrelated if file.id not in scan.used))
    used = {file.id for of_field in files.values() for file in of_field if file}
    scan.pass_over("paired with no row", sorted(fitting - used))
    return scan


def _read(name: str, files: list[File], source: FieldsSpec, cache: PartCache) -> Scan:
    suffix = Counter(file.suffix for file in files).most_common(1)[0][0]
    kind = source.fields[name].kind or kind_of_suffix(suffix)
    if kind not in KINDS:
        raise UsageError(
            f"Say how to read the field '{name}', such as {files[0].id}: give it `files:`, and "
            f"`as:` {', '.join(KINDS)}. A step of your own can read any file's bytes."
        )
    return KINDS[kind].read(files, source.for_field(name), cache)


def _places(
    field: str, rows: list[str], files: list[File | None], scan: Scan
) -> dict[str, int | str]:
    """Return by row where the field's scan has its file, or else why not."""
    known: dict[str, int | str] = {name: at for at, name in enumerate(scan.ids)}
    known |= {name: f"its {field}, {name}, is rejected: {why}" for name, why in scan.rejected}
    lacking = f"it has no {field}"
    pairs = zip(rows, files, strict=True)
    return {row: known.get(file.id, lacking) if file else lacking for row, file in pairs}


class Match(NamedTuple):
    file: File
    folders: tuple[str, ...]  # what each ** stood for
    names: tuple[str, ...]  # and each * and ?
    stems: tuple[str, ...]  # the same, less the suffix that a last * took


def matches(globs: dict[str, str], files: list[File]) -> dict[str, list[Match]]:
    """Return each field's files. One that fits several goes to those that spell out the most."""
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
    """Return the file of another field for each row. Suffixes and case count only if they must."""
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
        for key, ours in by_key([m for m in rows if m.file.id not in paired], *way).items():
            if key in theirs:
                _require_one_each(ours, theirs[key], field)
                paired[ours[0].id] = theirs[key][0]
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
