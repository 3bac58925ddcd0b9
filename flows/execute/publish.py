"""Make a finished plan's version the dataset's latest."""

from dataclasses import replace
from typing import Any

from tensorprep.flows.execute.provenance import meta_files
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import ColumnInfo, Version
from tensorprep.storage.upkeep.needs import artifacts_of


def publish(run: RunState, plan: Plan) -> RunRecord:
    """Store the version, take a batch from each split's loader, and only then move "latest"."""
    job = run.job
    job.store.add_version(plan.version, plan.paging, run.flow_run_id)
    record, meta = run.record(plan), meta_files(plan)
    if not loaders_are_tried(plan):
        _try_loaders(job, record, plan.version, meta)
    run.commit(plan, record, meta)
    if plan.paging:  # for `ls`
        artifacts_of(job.store, job.store.manifest(record.version), plan.version)
    return record


def loaders_are_tried(plan: Plan) -> bool:
    """Whether the latest version has the same loaders over the same kind of rows."""
    old, manifest, rows = plan.job.previous, plan.job.previous_manifest, plan.version.rows
    if old is None or manifest is None:
        return False
    label_form = rows.labels.dtype.name, rows.labels.ndim, bool(rows.classes)
    is_alike = _unfitted(manifest.columns) == _unfitted(plan.version.columns)
    named = [plan.loaders["column"], plan.loaders.get("target")]
    names = [name for each in named for name in ([each] if isinstance(each, str) else each or ())]
    goes_by_values = plan.loaders.keys() & {"mix", "window", "classes"}
    if goes_by_values or any(name.partition(".")[0] not in plan.steps for name in names):
        is_alike &= old.version == plan.version.id  # other rows may not do for them
    return is_alike and (manifest.label_form, old.loaders) == (label_form, plan.loaders)


def _unfitted(columns: dict[str, ColumnInfo]) -> list[ColumnInfo]:
    """Return the columns without the keys that every new fit changes."""
    return [replace(column, key="") if column.fitted else column for column in columns.values()]


def _try_loaders(job: Job, record: RunRecord, version: Version, meta: list[bytes]) -> None:
    import torch

    from tensorprep.tasks.data.data import Data

    plainly: dict[str, Any] = {"num_workers": 0, "pin_memory": False, "drop_last": False}
    plainly["batch_size"] = 2  # one row may be an hour of sound
    plainly["shuffle"] = False  # a shuffled batch may take a download of every artifact
    plainly["generator"] = torch.Generator()  # leaves the caller's seeded random numbers alone
    if record.is_preview and record.loaders.get("window"):  # its few rows have gaps between them
        plainly |= {"window": None, "target": ""}
    data = Data(job.store, job.name, record, version=version, meta=meta)
    for loader in data.loaders(shard=False, **plainly).values():
        next(iter(loader))
