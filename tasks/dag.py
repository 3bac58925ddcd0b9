"""Thin Prefect tasks. The store is their cache: Prefect's own cannot see a deleted file."""

import logging
from collections.abc import Callable
from typing import Any

from prefect import State, Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Completed, Failed

from tensorprep.errors import CancelledError, TensorprepError, TransientError
from tensorprep.tasks.core.runtime.tracebacks import own_traceback

RETRY_DELAYS = [1.0, 2.0, 4.0]


def task(kind: str, title: str, state_name: str = "Completed") -> Task[..., Any]:
    """A task that calls the function given to it. Prefect walks through data, but not that."""

    def perform(body: Callable[[], object]) -> State[Any]:
        try:
            result = body()
        except TransientError:
            logging.getLogger("prefect.task_runs").addFilter(_without_our_traceback)
            raise  # only a raised error is retried
        except TensorprepError as error:
            return state_of(error)
        return Completed(name=state_name, message=title, data=result)  # the log shows the title

    return Task(
        perform,
        name=kind,
        task_run_name=lambda: title,  # a plain string would be read as a format
        description=f"tensorprep's {kind} task",
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=lambda _task, _run, state: isinstance(state.data, TransientError),
    )


def state_of(error: TensorprepError) -> State[Any]:
    """An expected failure as a state, so that the UI shows its message and no traceback of ours."""
    if not error.is_logged and (own := own_traceback(error)):
        get_run_logger().error("%s", own)
        error.is_logged = True
    ended = Cancelled if isinstance(error, CancelledError) else Failed
    return ended(message=str(error), data=error)


def failed_deployment(error: TensorprepError) -> State[Any]:
    """A deployment's process raises the error of its state again, and would log that as a crash."""
    logging.getLogger("prefect.flow_runs").addFilter(_is_news)
    return state_of(error)


def _is_news(record: logging.LogRecord) -> bool:
    is_ours = record.exc_info and isinstance(record.exc_info[1], TensorprepError)
    return not (is_ours and record.funcName == "run_flow")


def _without_our_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], TransientError):
        record.exc_info = None
    return True
