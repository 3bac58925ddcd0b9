"""The body in `flow.py` as a Prefect flow, which deployments and `tp.run` both call."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import httpx
from prefect import State, flow, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Cancelled
from pydantic import Field
from rich.console import Console

from tensorprep.errors import CancelledError, TensorprepError, UsageError
from tensorprep.flows.execute.failures import failure_noted, note_unreadable
from tensorprep.flows.execute.prefect_engine import PrefectEngine, failure_announced
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.explain.terminal import make_console, say
from tensorprep.flows.flow import prepare
from tensorprep.flows.server.connection import (
    connected,
    console_logs_hidden,
    pointed_at,
    unusable,
    wait_until_recorded,
)
from tensorprep.flows.server.discovery import Server, configured_server, lost_warning
from tensorprep.flows.server.outage import ServerWatch, leave_other_server
from tensorprep.flows.server.rest import FLOW_NAME, flow_run_name
from tensorprep.flows.server.signals import STOPPED, reclaim_sigterm, sigterm_as_interrupt
from tensorprep.flows.spec.job import Job, default_name
from tensorprep.flows.spec.options import DEVICE_PATTERN, Options
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.format.records import RunRecord, Summary
from tensorprep.tasks.dag import state_of
from tensorprep.tasks.steps.embed.plan import Precision

AbsolutePath = Annotated[str, Field(pattern=r"^([/~]|\w+://[^@?]+$)")]

# A job of this process may hold tensors and functions, so it cannot be a parameter of the flow.
_handed_over: ContextVar[Callable[[], Any] | None] = ContextVar("handed_over", default=None)


def _run_name() -> str:
    given = flow_run.parameters
    name = given["name"] or default_name(Path(given["target"]))
    return flow_run_name(name, flow_run.scheduled_start_time)


def _cancel_if_stopped(flow: object, flow_run: FlowRun, state: State[Any]) -> None:
    """Mark a run as Cancelled if a signal came just before its body. Prefect calls that a crash."""
    if isinstance(sys.exception(), KeyboardInterrupt | TerminationSignal):
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(flow_run.id, Cancelled(message=STOPPED), force=True)


SETTINGS: dict[str, Any] = {
    "name": FLOW_NAME,
    "persist_result": False,
    "flow_run_name": _run_name,
    "on_crashed": [_cancel_if_stopped],
}


@flow(**SETTINGS)
def preprocess(
    target: AbsolutePath,
    store: AbsolutePath | None = None,
    name: str | None = None,
    model: str | None = None,
    label: str | None = None,
    text: str | None = None,
    device: Annotated[str, Field(pattern=DEVICE_PATTERN)] = "auto",
    workers: Annotated[int, Field(ge=1)] | None = None,
    runner: str | None = None,
    refit: bool = False,
    type: str | None = None,
    precision: Precision | None = None,
    max_removed: Annotated[float, Field(ge=0, le=1)] | None = None,
    keep_splits: bool | None = None,
    max_calls: Annotated[int, Field(ge=0)] | None = None,
    yes: bool = False,
    keep_answers: bool = False,
) -> Any:
    """Load, normalise and embed the rows that the store lacks, then build the loaders.

    Args:
        target: The absolute path or URL of a data folder, a data file or a pipeline file.
        store: The absolute path or URL of the store. Needed unless the pipeline file has `store:`.
        name: The dataset's name; by default the target's stem.
        model: The model to embed with, such as timm/resnet50.a1_in1k.
        label: The label column of a table, or `none` to read no labels.
        text: The column of a table whose texts are to be embedded.
        device: auto, cpu, cuda, cuda:N, mps or xpu.
        workers: Threads to compute on; by default one for each core.
        runner: local, dask, or the address of a Dask scheduler.
        refit: Fit frozen statistics again.
        type: The kind of source, such as audio or coco; by default it is inferred.
        precision: Of every embed step; by default as the pipeline has it.
        max_removed: The share of the latest version's rows that may go; 1 allows all.
        keep_splits: Whether rows keep their splits when a table's columns are edited.
        max_calls: The most calls that the run's external steps may make.
        yes: Pay again for rows whose answers an edit has outdated.
        keep_answers: Keep those answers instead.
    """
    options = Options.among(locals())
    if body := _take_handed_over():
        return body()
    return as_deployment(partial(run_unattended, target, options))


def as_deployment(body: Callable[[], object]) -> Any:
    """Call a deployed flow's body, and turn an expected error or a signal into the run's state."""
    try:
        with ExitStack() as stack:
            # A supervisor with this setting starts an evicted run again, unless it was cancelled.
            if not os.getenv("PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR"):
                stack.enter_context(sigterm_as_interrupt())
            if server := configured_server():
                stack.enter_context(pointed_at(server))
            return body()
    except TensorprepError as error:
        return _failed_deployment(error)
    except KeyboardInterrupt:
        return _failed_deployment(CancelledError(STOPPED))


def run_unattended(target: str, options: Options) -> Summary:
    """Carry out a deployment's run. A failure is also sent as an event, since nobody watches."""
    with failure_announced(options.name or default_name(Path(target))):
        return _deployed(target, options)


def _deployed(target: str, options: Options) -> Summary:
    try:
        job = Job.of(target, options)
    except TensorprepError as error:
        note_unreadable(target, options, error, flow_run.id)
        raise
    usual = os.getenv("TENSORPREP_STORE", "")
    if not (options.store or job.pipeline.store or os.path.isabs(usual) or is_url(usual)):
        raise UsageError(
            "A deployment needs the absolute path of a store, since a worker's own folder "
            "may be temporary. Set the `store` parameter."
        )
    with failure_noted(run := RunState(job), is_unattended=True), ServerWatch() as watch:
        (engine := PrefectEngine(run, watch)).introduce()
        return prepare(run, engine, make_console(quiet=True)).summary


def _failed_deployment(error: TensorprepError) -> State[Any]:
    """Return the state for an expected error, and keep Prefect from logging it as a crash too."""
    logging.getLogger("prefect.flow_runs").addFilter(_is_news)
    return state_of(error)


def _is_news(record: logging.LogRecord) -> bool:
    is_ours = record.exc_info and isinstance(record.exc_info[1], TensorprepError)
    return not (is_ours and record.funcName == "run_flow")


def run_as_flow(run: RunState, server: Server, console: Console) -> RunRecord:
    """Call `preprocess` for a job of this process, and return its record or raise its error."""
    job, watch = run.job, ServerWatch()
    engine = PrefectEngine(run, watch)
    outcomes: list[RunRecord | BaseException] = []

    def body() -> Any:
        try:
            reclaim_sigterm()
            if link := server.link(flow_run.id):
                say(console, f"Follow this run at {link}")
            engine.introduce(job.parameters)
            outcomes.append(prepare(run, engine, console))
        except TensorprepError as error:
            outcomes.append(error)
            return state_of(error)
        except KeyboardInterrupt as interrupt:
            outcomes.append(interrupt)
            return state_of(CancelledError(STOPPED))
        finally:
            if not watch.answers():
                watch.give_up()
        return None

    with connected(server), console_logs_hidden(), watch:
        leave_other_server(server.api_url)
        try:
            ending = _call_preprocess(job, body)
            if server.process:
                wait_until_recorded(ending.state_details.flow_run_id, engine.started)
        except httpx.HTTPError as error:
            watch.is_down = True
            if not outcomes:
                raise unusable(server, error) from None
    if not outcomes:
        ending.result()  # raises what was not foreseen
    if isinstance(outcomes[0], BaseException):
        raise outcomes[0]
    if watch.is_down:
        outcomes[0].summary["warnings"].append(lost_warning(server))
    return outcomes[0]


def _call_preprocess(job: Job, body: Callable[[], Any]) -> Any:
    """Return the flow run's final state."""
    unchecked = preprocess.with_options(validate_parameters=False)  # data in memory has no path
    token = _handed_over.set(body)
    try:
        return unchecked(job.source.place, str(job.store.root), job.name, return_state=True)
    finally:
        _handed_over.reset(token)


def _take_handed_over() -> Callable[[], Any] | None:
    """Return the body that `run_as_flow` has left for this call of the flow, if any.

    `preprocess` cannot read the variable itself, since Prefect pickles it with its globals.
    """
    body = _handed_over.get()
    _handed_over.set(None)
    return body
