"""Leave out the rows that a pipeline's `exclude:` names."""

import unicodedata
from dataclasses import replace
from pathlib import Path

from tensorprep.errors import UsageError, counted, some
from tensorprep.flows.spec.pipeline import Pipeline
from tensorprep.storage.backend.scratch import where
from tensorprep.storage.format.ids import as_ids
from tensorprep.tasks.sources.base.encodings import read_text
from tensorprep.tasks.sources.base.scan import Scan


def without_excluded(scan: Scan, pipeline: Pipeline) -> Scan:
    if not pipeline.exclude:
        return scan
    wanted = _ids(pipeline)
    ids = as_ids(scan.ids)
    is_named = ids.among(wanted)
    found = {*ids.at(where(is_named)), *(name for name, _ in scan.rejected if name in wanted)}
    kept = where(~is_named)
    if not len(kept):
        raise UsageError("`exclude:` names every row. Take some out of it.")
    scan = scan.take(kept)
    warnings = list(scan.warnings)
    if unknown := sorted(wanted - found):
        warnings.append(f"`exclude:` names rows that the source does not have: {some(unknown)}.")
    if scan.ids_are_positions:
        warnings.append(
            "`exclude:` goes by position here, so inserting or sorting rows will make it name "
            "others. Give a table an `id:` column."
        )
    return replace(
        scan,
        rejected=[rejection for rejection in scan.rejected if rejection[0] not in found],
        notes=[*scan.notes, f"Excluded {counted(len(found), 'row')}."],
        warnings=warnings,
    )


def _ids(pipeline: Pipeline) -> set[str]:
    names = pipeline.exclude
    if isinstance(names, Path):
        if not (path := pipeline.path_to(names)).is_file():
            raise UsageError(f"There is no file {path}. Give `exclude:` a file, or a list of ids.")
        names = [line.strip() for line in read_text(path, None)[0].split("\n")]
    return {unicodedata.normalize("NFC", name) for name in names if name}
