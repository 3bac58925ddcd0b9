"""Leave out the rows that a pipeline's `exclude:` names."""

import re
import unicodedata
from dataclasses import replace
from itertools import islice
from pathlib import Path

from tensorprep.errors import UsageError, counted, some
from tensorprep.flows.spec.pipeline import Pipeline
from tensorprep.storage.backend.scratch import where
from tensorprep.storage.format.ids import Ids, as_ids
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.sources.base.scan import Excluded, Scan
from tensorprep.tasks.sources.base.splitting import whole_row_keys

_MOST_MARKS = 8


def without_excluded(scan: Scan, pipeline: Pipeline) -> Scan:
    if not pipeline.exclude:
        return scan
    ids = as_ids(scan.ids)
    wanted = _ids(pipeline, ids, {name for name, _ in scan.rejected})
    is_named = ids.among(wanted)
    named = where(is_named)
    keys = whole_row_keys(scan.take(named)).tolist()
    rows = {ids[at]: Excluded(keys[n].hex(), at - n) for n, at in enumerate(named.tolist())}
    found = {*rows, *(name for name, _ in scan.rejected if name in wanted)}
    kept = where(~is_named)
    if not len(kept):
        raise UsageError("`exclude:` names every row. Take some out of it.")
    scan = scan.take(kept)
    warnings = list(scan.warnings)
    if unknown := sorted(wanted - found):
        warnings.append(f"`exclude:` names rows that the source does not have: {some(unknown)}.")
    return replace(
        scan,
        excluded=sorted(wanted),
        excluded_rows=rows,
        rejected=[rejection for rejection in scan.rejected if rejection[0] not in found],
        notes=[*scan.notes, f"Excluded {counted(len(found), 'row')}."],
        warnings=warnings,
    )


def misspelt_exclusion(scan: Scan) -> str | None:
    """Say which excluded id names no row but nearly names one, which would then stay in."""
    if scan.ids_are_positions and not any("#" in name for name in scan.excluded):
        return None
    unknown = {_plain(name): name for name in scan.excluded if name not in scan.excluded_rows}
    parents = {name.rpartition("#")[0]: name for name in unknown.values() if "#" in name}
    with_folders = {tail: name for plain, name in unknown.items() for tail in _tails(plain)}
    for row in scan.ids if unknown else ():
        if row in parents:
            return (
                f"`exclude:` leaves out the source's rows, and {parents[row]} is a child of one. "
                f"Name {row}, or drop the child with a filter."
            )
        near = (unknown[tail] for tail in _tails(_plain(row)) if tail in unknown)
        if name := with_folders.get(_plain(row)) or next(near, None):
            return f"`exclude:` names {name}, which is no row's id. Write {row}, or take it out."
    return None


def _plain(name: str) -> str:
    return name.casefold().replace("\\", "/")


def _tails(path: str) -> list[str]:
    """Return the path, and what is left of it after each of its folders."""
    return [path.split("/", depth)[-1] for depth in range(path.count("/") + 1)]


def _ids(pipeline: Pipeline, ids: Ids, rejected: set[str]) -> set[str]:
    if not isinstance(given := pipeline.exclude, Path):
        return {unicodedata.normalize("NFC", name) for name in given if name}
    if not (path := pipeline.path_to(given)).is_file():
        raise UsageError(f"There is no file {path}. Give `exclude:` a file, or a list of ids.")
    lines = [*map(_readings, read_text(path, None)[0].split("\n"))]
    doubtful = {name for readings in lines if len(readings) > 1 for name in readings}
    known = {*ids.at(where(ids.among(doubtful))), *rejected} if doubtful else set()
    return {next((name for name in line if name in known), line[-1]) for line in lines} - {""}


def _readings(line: str) -> list[str]:
    """Return the ids that a line may mean, longest first, since a # may start a comment."""
    line = unicodedata.normalize("NFC", line.strip())
    starts = [mark.start() for mark in islice(re.finditer(r"(?<!\S)#", line), _MOST_MARKS)]
    return [line, *(line[:start].rstrip() for start in reversed(starts))]
