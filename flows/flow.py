"""The flow: scan the source, load, normalise and embed what is missing, then build DataLoaders.

`prepare` is the body of every run. Each call on `tasks` below starts some of the tasks that
`tasks/dag.py` names, and an engine carries them out: Prefect, inside the `@flow` of
`prefect_flow.py`, or the calling process, when there is nothing to compute. `run.py` chooses.
"""

from collections import Counter
from functools import partial
from importlib import import_module
from typing import Any

from rich.console import Console

from tensorprep.errors import SourceChangedError, TensorprepError
from tensorprep.flows.execute.engine import Engine
from tensorprep.flows.execute.orchestration import Orchestration
from tensorprep.flows.execute.publish import publish
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.reporting import with_stored_report
from tensorprep.flows.explain.warnings import reason_to_fail
from tensorprep.flows.plan.checks.traces import require_files_at_rest
from tensorprep.flows.plan.plan import Plan
from tensorprep.storage.format.records import RunRecord

_MAX_SCANS = 3
_MAX_PLANS = 200  # far more than fits and rejections can call for


def prepare(run: RunState, engine: Engine, console: Console) -> RunRecord:
    """Bring a dataset up to date, and return the record of the run."""
    with run.writing(), Orchestration(run, engine, console) as tasks:
        run.require_device()
        for scans_left in reversed(range(_MAX_SCANS)):
            try:
                with tasks.progress:
                    tasks.scan()
                    plan = _compute_missing_rows(run, tasks)
                break
            except SourceChangedError as error:
                if not scans_left:
                    raise SourceChangedError(
                        f"{error} The source keeps changing; run again once it is at rest. "
                        "Finished work is kept."
                    ) from None
                run.rescan_because(f"{error} The source was scanned again.")
        record = tasks.build_loaders(partial(publish, run, plan), plan)
        try:
            if run.job.pipeline.report:
                tasks.report(record)
                with_stored_report(run.job, record)
        finally:  # the version stands, even if its report fails
            engine.announce(record, plan.version, tasks.progress)
        return record


def _compute_missing_rows(run: RunState, tasks: Orchestration) -> Plan:
    """Run load, normalise, embed and any other steps, and return the plan that lacks nothing.

    The rows that one stage rejects, drops or adds decide those of the next, so each stage is
    followed by a new plan.
    """
    tries = Counter[tuple[str, str]]()
    for _ in range(_MAX_PLANS):
        plan = run.checked_plan(tasks.check)
        if problem := reason_to_fail(plan):
            raise TensorprepError(problem)
        tasks.show_cached(plan)
        if plan.is_done:
            return plan
        require_files_at_rest(plan.stage(), tries)
        tasks.compute(plan)
        run.replan()
    raise TensorprepError(f"Artifacts keep vanishing from {run.job.store.root}. Check its disk.")


def __getattr__(name: str) -> Any:
    """Give deployments their entrypoint, `preprocess`. Only that imports Prefect."""
    if name == "preprocess":
        return import_module("tensorprep.flows.prefect_flow").preprocess
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
