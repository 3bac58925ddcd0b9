"""Make a finished plan's version the dataset's latest."""

from typing import Any

from tensorprep.flows.execute.state import RunState
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import Version


def publish(run: RunState, plan: Plan) -> RunRecord:
    """Moves "latest" only once each split's loader has given a batch."""
    job = run.job
    previous = None if run.result.counts else job.previous_version  # spares reading it again
    if not (previous and previous.is_stored_as(plan.version)):
        job.store.add_version(plan.version, run.flow_run_id)
    record = run.record(plan)
    if run.result.counts or not loaders_are_tried(plan):
        _try_loaders(job, record)
    run.commit(record)
    return record


def loaders_are_tried(plan: Plan) -> bool:
    """Whether the latest version has these very loaders, over rows of the same kind."""
    old, version = plan.job.previous, plan.job.previous_version
    if old is None or version is None:
        return False
    return (old.loaders, _outline(version)) == (plan.loaders, _outline(plan.version))


def _outline(version: Version) -> tuple[object, ...]:
    rows = version.rows
    return version.columns, rows.labels.dtype, rows.labels.ndim, bool(rows.classes)


def _try_loaders(job: Job, record: RunRecord) -> None:
    import torch

    from tensorprep.tasks.loaders.data import Data

    plainly: dict[str, Any] = {"num_workers": 0, "pin_memory": False, "drop_last": False}
    plainly["batch_size"] = 2  # one row may be an hour of sound
    plainly["shuffle"] = False  # a shuffled batch may take a download of every artifact
    plainly["generator"] = torch.Generator()  # leaves the caller's seeded random numbers alone
    for loader in Data(job.store, job.name, record).loaders(shard=False, **plainly).values():
        next(iter(loader))
