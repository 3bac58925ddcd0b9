"""The Prefect tasks of the flow in `flows/flow.py`.

    scan -> load -> normalise -> embed -> build_loaders

A step has one task for each partition of its missing rows, and one `cached` task for all others.
Each task only wraps `work`, a plain function with its arguments bound, which the calling process
can carry out without Prefect. Binding also keeps Prefect from traversing the arguments.
"""

import logging
import random
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeAlias

from prefect import State, Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed, Failed

from tensorprep.errors import CancelledError, TensorprepError, TransientError
from tensorprep.tasks.core.runtime.tracebacks import own_traceback

Work: TypeAlias = Callable[[], object]

# The store is the cache. Prefect's cannot see a deleted file, or reuse a part of a task.
_SETTINGS: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}


@task(**_SETTINGS)
def scan(work: Work) -> State[Any]:
    """Find the source's rows and their keys, and plan which of them each step lacks."""
    return _outcome_of(work)


@task(**_SETTINGS)
def read(work: Work) -> State[Any]:
    """List or read a share of the source on a worker, for the scan."""
    return _outcome_of(work)


@task(**_SETTINGS)
def load(work: Work) -> State[Any]:
    """Decode a partition's raw samples into tensors, and store them."""
    return _outcome_of(work)


@task(**_SETTINGS)
def normalise(work: Work) -> State[Any]:
    """Fit statistics on the training rows, or scale a partition by them and store it."""
    return _outcome_of(work)


@task(**_SETTINGS)
def embed(work: Work) -> State[Any]:
    """Pass a partition through a pretrained model, and store its embeddings."""
    return _outcome_of(work)


@task(**_SETTINGS)
def step(work: Work) -> State[Any]:
    """Apply any other step to a partition, such as augment, a filter or the user's function."""
    return _outcome_of(work)


@task(**_SETTINGS)
def cached(work: Work) -> State[Any]:
    """Stand in the graph for the results that the store holds already."""
    return _outcome_of(work, "Cached")


@task(**_SETTINGS)
def build_loaders(work: Work) -> State[Any]:
    """Build each split's DataLoader, take a batch from it, and publish the version."""
    return _outcome_of(work)


@task(**_SETTINGS)
def report(work: Work) -> State[Any]:
    """Look for duplicates, doubtful labels and drift in the new version."""
    return _outcome_of(work)


_TASKS = {t.name: t for t in (scan, read, load, normalise, embed, cached, build_loaders, report)}


def task_for(kind: str, title: str, retry_delays: list[float]) -> Task[..., Any]:
    """Return the task for a kind of work. The UI shows its run under `title`."""
    return _TASKS.get(kind, step).with_options(
        name=kind,
        task_run_name=lambda: title,  # a plain string would be read as a format
        retries=len(retry_delays),
        retry_delay_seconds=retry_delays,
        retry_condition_fn=lambda _task, _run, state: isinstance(state.data, TransientError),
    )


def state_of(error: TensorprepError) -> State[Any]:
    """Turn an expected error into a state, so that the UI shows its message and not our code."""
    if not error.is_logged and (user_traceback := own_traceback(error)):
        get_run_logger().error("%s", user_traceback)
        error.is_logged = True
    ended = Cancelled if isinstance(error, CancelledError) else Failed
    return ended(message=str(error), data=error)


def _outcome_of(work: Work, state_name: str = "Completed") -> State[Any]:
    try:
        result = work()
    except TransientError:
        logging.getLogger("prefect.task_runs").addFilter(_without_our_traceback)
        raise  # only a raised error is retried
    except TensorprepError as error:
        return state_of(error)
    return Completed(name=state_name, message=task_run.name, data=result)  # the log shows the name


def _without_our_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], TransientError):
        record.exc_info = None
    return True


def _keep_prefect_off_the_global_generator() -> None:
    """Give Prefect's threads a generator of their own, for their pings and their retries' jitter.

    A draw from Python's global one while a seeded step runs would change that step's row.
    """
    for module in ("websockets.asyncio.connection", "prefect.utilities.math"):
        vars(import_module(module))["random"] = random.SystemRandom()


_keep_prefect_off_the_global_generator()
