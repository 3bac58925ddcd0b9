"""The one way into a task, in this process or in any other."""

import time
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

from tensorprep.errors import UsageError
from tensorprep.storage.backend.files import Place, stamp_of
from tensorprep.tasks.core.files.downloads import distrust_downloads
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.runtime.devices import choose_device
from tensorprep.tasks.core.runtime.machine import usable_cores
from tensorprep.tasks.core.runtime.numerics import standard_numerics
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.core.task import Task
from tensorprep.tasks.worker.compute import compute_rows, fit_state
from tensorprep.tasks.worker.probing import probe_step, require_same_libraries
from tensorprep.tasks.worker.rejections import retry_rejected


def perform(task: Task, result: Result) -> Result:
    """Fills `result` as it goes, so that a caller in this process sees progress, and part of it."""
    distrust_downloads()
    if task.lease:
        require_same_store(task.lease)
    threads = task.threads or max(usable_cores() // task.sharing, 1)
    task = replace(task, device=str(choose_device(task.device)), threads=threads)
    return _perform(task, result)


@standard_numerics()  # only now, since choosing the device may have imported torch
def _perform(task: Task, result: Result) -> Result:
    if task.is_checking:
        _check(task, result)
        return result
    require_same_libraries(task)
    started = time.monotonic()
    try:
        if task.rows.node.needs.external:
            from tensorprep.tasks.worker.external.task import consult  # it imports torch

            consult(task, result)
        elif task.is_fitting:
            fit_state(task, result)
        else:
            compute_rows(task, result)
    finally:
        result.seconds[task.rows.node.name] += time.monotonic() - started
    return result


def _check(task: Task, result: Result) -> None:
    from tensorprep.tasks.worker.external.task import review_rejections  # these import torch
    from tensorprep.tasks.worker.spot_check import check_rows

    if task.rows.node.needs.external:  # the only check that it gets, and one that makes no call
        review_rejections(task)
    elif task.action == "retry":
        retry_rejected(task, result)
    else:
        (check_rows if task.action == "check" else probe_step)(task)


def warm_up(step: Step, device: str) -> None:
    with suppress(Exception):  # its task meets the fault again, and reports it
        standard_numerics()(step.warm_up)(choose_device(device))


def require_same_store(lease: Place) -> None:
    """The run's lease shows that it is the same store, and not just the same path."""
    if not stamp_of(lease):
        raise UsageError(
            f"A worker cannot see the store {lease.parent.parent}. Use a URL, or a folder that "
            "every machine has under the same path."
        )


def require_same_release(version: str) -> None:
    if version != (own := metadata.version("tensorprep")):
        raise UsageError(f"A worker has tensorprep {own}. Install {version} there.")
