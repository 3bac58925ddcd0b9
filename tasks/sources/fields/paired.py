"""A folder in which each row has a file for each field, paired by what their wildcards match."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from tensorprep.errors import NoDataError, UsageError, some
from tensorprep.storage.format.table import TRAIN
from tensorprep.tasks.core.files.listing import File, full_suffix, stem_of
from tensorprep.tasks.core.remarks import DRAWN, UNRELATED
from tensorprep.tasks.sources.base.names import field_pattern, literal_length
from tensorprep.tasks.sources.base.scan import NamedSplit, Scan, split_anew, with_fields
from tensorprep.tasks.sources.base.spec import FieldsSpec
from tensorprep.tasks.sources.fields.kinds import KINDS, kind_of_suffix
from tensorprep.tasks.sources.fields.transcripts import listed_texts
from tensorprep.tasks.sources.layouts import read_layout
from tensorprep.tasks.sources.objects.reader import listed_objects
from tensorprep.tasks.sources.source import Claim, Evidence, Source

# For each kind of field whose files may list many rows, the function that reads those.
_LISTINGS: dict[str, Callable[..., tuple[Scan, dict[str, NamedSplit]]]] = {
    "text": listed_texts,
    "objects": listed_objects,
}


class Match(NamedTuple):
    """A file that fits a field's wildcards."""

    file: File
    folders: tuple[str, ...]  # what each ** stood for
    names: tuple[str, ...]  # and each * and ?
    stems: tuple[str, ...]  # the same, less the suffix that a last * took


class _Field(NamedTuple):
    """A field's scan, and what it has for each row, by the row's id."""

    scan: Scan
    places: dict[str, int]  # in the scan
    reasons: dict[str, str]  # why it is rejected
    origins: dict[str, NamedSplit]  # its file, and the split that this gives it

    def of(self, rows: list[str]) -> Scan:
        """Return the field's scan of these rows."""
        return self.scan.take(np.array([self.places[row] for row in rows], int))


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
        spec, listed = self.spec, [*claim.files]
        found = matches({name: str(field.files) for name, field in spec.fields.items()}, listed)
        first, *others = found
        fitting = {match.file.id for matched in found.values() for match in matched}
        unrelated = [file for file in listed if file.id not in fitting]
        fields = {first: self._paired(first, {m.file.id: m.file for m in found[first]})}
        leading = [match for match in found[first] if match.file.id not in fields[first].scan.used]
        fields |= {name: self._other(name, leading or found[first], found[name]) for name in others}
        layout = read_layout(fields[first].scan.ids, spec, unrelated, self.cache)

        placed = [fields[first].scan.ids[at] for at in layout.used]
        reasons = {row: why for row in placed if (why := _problem(row, fields))}
        whole = [at for at, row in enumerate(placed) if row not in reasons]
        ids = [placed[at] for at in whole]
        scans = {name: field.of(ids) for name, field in fields.items()}
        for name in others:
            scans[name].rejected = []  # they are told as their rows' reasons
        layout = layout.take(whole)
        kind = KINDS[self._kind(first, [match.file for match in found[first]])]
        kind.correct_layout(layout, scans[first], spec)
        scan = layout.describe(with_fields(scans))
        of_objects = (name for part in scans.values() for name in part.classes)
        scan.classes = list(dict.fromkeys([*scan.classes, *of_objects]))
        scan.rejected += reasons.items()
        rows = {*ids, *dict(scan.rejected)}
        for name in others:
            origins = fields[name].origins
            _split_by_listings(scan, [origins[row] for row in ids], spec)
            scan.used |= {file for row, (file, _) in origins.items() if row in rows} - rows
        told = rows.union(scan.used, *scan.passed_over.values())
        scan.pass_over(UNRELATED, (file.id for file in unrelated if file.id not in told))
        scan.pass_over("paired with no row", sorted(fitting - told))
        return scan

    def _other(self, name: str, rows: list[Match], found: list[Match]) -> _Field:
        """Read a field after the first, whose files pair up with the rows, or else list them."""
        try:
            pairs = partners(rows, found, name)
        except UsageError:
            files, ids = [match.file for match in found], [match.file.id for match in rows]
            if not (read := _LISTINGS.get(self._kind(name, files))):
                raise
            scan, origins = read(ids, files, self.spec, self.cache)
            if not origins:
                raise
            scan.notes.insert(0, f"The files of '{name}' list many rows, each by its name.")
            places = {row: at for at, row in enumerate(scan.ids)}
            return _Field(scan, places, dict(scan.rejected), origins)
        return self._paired(name, pairs)

    def _paired(self, name: str, pairs: dict[str, File]) -> _Field:
        """Read a field that has a file for each row."""
        if (kind := self._kind(name, files := [*pairs.values()])) not in KINDS:
            raise UsageError(
                f"Say how to read the field '{name}', such as {files[0].id}: give it `files:`, and "
                f"`as:` {', '.join(KINDS)}. A step of your own can read any file's bytes."
            )
        scan = KINDS[kind].read(files, self.spec.for_field(name), self.cache)
        places, reasons = {file: at for at, file in enumerate(scan.ids)}, dict(scan.rejected)
        return _Field(
            scan,
            {row: places[file.id] for row, file in pairs.items() if file.id in places},
            {row: reasons[file.id] for row, file in pairs.items() if file.id in reasons},
            {row: (file.id, None) for row, file in pairs.items()},
        )

    def _kind(self, name: str, files: list[File]) -> str:
        suffix = Counter(full_suffix(file.id) for file in files).most_common(1)[0][0]
        return self.spec.fields[name].kind or kind_of_suffix(suffix) or ""


def _problem(row: str, fields: dict[str, _Field]) -> str | None:
    """Return why the row lacks one of the fields, if it does."""
    for name, field in fields.items():
        if row in field.reasons:
            return f"its {name}, {field.origins[row][0]}, is rejected: {field.reasons[row]}"
        if row not in field.places:
            return f"it has no {name}"
    return None


def _split_by_listings(scan: Scan, origins: list[NamedSplit], spec: FieldsSpec) -> None:
    """Give rows that have no splits those of the files that list them, such as train/text."""
    splits = [split for _, split in origins]
    if scan.splits is not None or spec.resplit or {*splits} in (set(), {None}, {TRAIN}):
        return
    named = some(dict.fromkeys(file for file, split in origins if split is not None))
    if unnamed := dict.fromkeys(file for file, split in origins if split is None):
        evidence = f"The rows in {named} have a split, but some in {some(unnamed)} have none."
        scan.doubts.append((f"{evidence} Name that part train, val or test.", DRAWN))
    elif len({*splits}) == 1:
        scan.warnings.append(split_anew(named))
    else:
        scan.splits, scan.splits_from = np.array(splits, np.uint8), named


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


def partners(rows: list[Match], others: list[Match], field: str) -> dict[str, File]:
    """Return another field's file by each row's id. Suffixes and case count only if they must."""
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
            f"as {rows[0].file.id}. Their wildcards must stand for the same words. A field whose "
            "files list many rows comes after the field that they name."
        )
    return {row.file.id: paired[row.file.id] for row in rows if row.file.id in paired}


def _require_one_each(rows: list[File], others: list[File], field: str) -> None:
    if len(rows) > 1 or len(others) > 1:
        one, several = (rows[0], others) if len(others) > 1 else (others[0], rows)
        raise UsageError(
            f"The field '{field}' is ambiguous: {one.id} pairs with both {several[0].id} and "
            f"{several[1].id}. Remove one, list it in `ignore:`, or narrow the wildcards."
        )
