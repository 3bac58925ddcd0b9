"""A dataset's frozen fits. They cannot be rebuilt, and so outlive the versions that used them."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorprep.errors import DamageError, explained
from tensorprep.storage.backend.files import Place, atomic_write, listing
from tensorprep.storage.format.names import RUN_ID
from tensorprep.storage.format.records import RunRecord, StepRecord, read_json
from tensorprep.storage.keys import digest
from tensorprep.storage.store import Store

_SET_ASIDE = re.compile(rf"{RUN_ID.pattern}\.frozen\.json")


class FrozenFit(NamedTuple):
    step: StepRecord
    fields: frozenset[str]
    run_id: str  # the last one that used it

    @property
    def lasts(self) -> bool:
        """Whether the fit outlives its versions. An int8 calibration, a whole model, does not."""
        return not self.step.model


def frozen_fits(store: Store, name: str, runs: list[RunRecord]) -> list[FrozenFit]:
    """Return each step's last frozen fit, from `runs` and the records that gc has set aside."""
    records, fits = list(runs), dict[str, FrozenFit]()
    in_history = {run.id for run in runs}
    for path in set_aside_records(store, name).values():
        with suppress(DamageError):
            if content := read_json(path):
                records.append(RunRecord.from_json(content))
    for run in sorted(records, key=lambda run: run.id, reverse=True):
        for step_name, step in run.steps.items():
            if not (step.fit and step.input and step.is_frozen):
                continue
            fit = FrozenFit(step, run.fields_of(step_name), run.id)
            if fit.lasts or run.id in in_history:
                above = [run.steps[step.input].key, step.inputs and step.inputs[0].split(".")[1:]]
                fits.setdefault(digest([step.kind, step.settings, above, sorted(fit.fields)]), fit)
    return list(fits.values())


def set_aside_records(store: Store, name: str) -> dict[str, Place]:
    """Return the paths of the records that gc has set aside, by run id."""
    folder = store.run_path(name, "any").parent
    return {f.removesuffix(".frozen.json"): folder / f for f in listing(folder, _SET_ASIDE)}


def set_aside(store: Store, name: str, run_id: str) -> None:
    """Take a record out of the dataset's history. Renaming it needs no room on a full disk."""
    old, new = store.run_path(name, run_id), store.run_path(name, f"{run_id}.frozen")
    with explained(f"write {new}"):
        if isinstance(old, Path) and isinstance(new, Path):
            old.replace(new)
            return
        with atomic_write(new) as file:
            file.write(old.read_bytes())
        old.unlink()
