"""Keep a pipeline on a schedule from this process."""

import asyncio
import os
import signal
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo, available_timezones

import tzlocal
from prefect import Flow, flow
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.runner import Runner
from prefect.schedules import Cron, Interval, Schedule
from prefect.types.entrypoint import EntrypointType
from pydantic import Field
from slugify import slugify

from tensorprep.errors import UsageError, suggest
from tensorprep.flows.prefect_flow import SETTINGS, as_deployment, run_unattended
from tensorprep.flows.server.connection import connected, shared_with_process
from tensorprep.flows.server.discovery import Server
from tensorprep.flows.server.notifications import notifying
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import DEVICE_PATTERN, Options
from tensorprep.storage.backend.remote import is_url
from tensorprep.tasks.core.settings import seconds_in

# A run that falls due while another is going is dropped, so that runs never pile up.
_ONE_AT_A_TIME = ConcurrencyLimitConfig(
    limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
)

_SHORTEST = timedelta(seconds=10)
_FIRST_RUN_DELAY = timedelta(seconds=15)  # time for the server's scheduler to notice


def serve_job(
    target: str,
    job: Job,
    schedule: Schedule,
    server: Server,
    notify: str | None,
    ready: Callable[[], None],
) -> None:
    """Run the job on its schedule until Ctrl-C or SIGTERM, which leave the schedule paused."""
    options = job.options
    if options.store or not job.pipeline.store:  # else each run reads it from the pipeline file
        options = replace(options, store=str(job.store.root))
    if options.model and Path(options.model).exists():
        options = replace(options, model=str(Path(options.model).resolve()))
    target = target if is_url(target) else str(Path(target).expanduser().absolute())
    # Where a run notes its failure if it can no longer read the pipeline file.
    os.environ["TENSORPREP_STORE"] = str(job.store.root)
    with connected(server), shared_with_process():
        # The runner keeps the flow object, and so ignores the entrypoint, the pull steps and the
        # job variables that the server has for the deployment.
        runner = Runner(query_seconds=3, prefetch_seconds=3)
        deployment: Any = runner.add_flow(
            _flow_for(target, job.name, options),
            slugify(job.name, allow_unicode=True, lowercase=False) or "data",
            schedule=schedule,
            parameters={"target": target, "name": job.name},
            tags=job.tags,
            concurrency_limit=_ONE_AT_A_TIME,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        with notifying(deployment, notify):
            ready()
            signal.signal(signal.SIGINT, runner.handle_sigterm)  # it cancels the run in progress
            asyncio.run(runner.start())


def _flow_for(served_target: str, served_name: str, options: Options) -> Flow[..., Any]:
    """Make a flow whose runs can change only the device, the threads and `refit`.

    A target, a model, a store or a cluster can bring code with it, so a run may choose none.
    """

    def served(
        target: str,
        name: str,
        device: Annotated[str, Field(pattern=DEVICE_PATTERN)] = options.device,
        workers: Annotated[int, Field(ge=1)] | None = options.workers,
        refit: bool = False,
    ) -> Any:
        """Bring the served dataset up to date.

        Args:
            target: What `tensorprep serve` was given. It cannot be changed.
            name: The dataset's name. It cannot be changed.
            device: auto, cpu, cuda, cuda:N, mps or xpu.
            workers: Threads to compute on; by default one for each core.
            refit: Fit frozen statistics again.
        """
        chosen = replace(options, device=device, workers=workers, refit=refit)
        return as_deployment(partial(run_unattended, served_target, chosen))

    served.__annotations__ |= {"target": Literal[served_target], "name": Literal[served_name]}
    return flow(**SETTINGS)(served)


def make_schedule(cron: str | None, every: str | None, timezone: str | None) -> Schedule:
    timezone = timezone or tzlocal.get_localzone_name() or "UTC"
    if timezone not in (known := available_timezones()):
        raise UsageError(f"Unknown time zone '{timezone}'. {suggest(timezone, sorted(known))}")
    if (cron is None) == (every is None):
        raise UsageError('Give one schedule: --cron "0 2 * * *" or --every 15m.')
    if every is not None:
        start = (datetime.now(UTC) + _FIRST_RUN_DELAY).astimezone(ZoneInfo(timezone))
        return Interval(_duration(every), anchor_date=start, timezone=timezone)
    try:
        return Cron(str(cron), timezone=timezone)
    except ValueError:
        raise UsageError(
            f"'{cron}' is not a cron expression. Give minute, hour, day, month and weekday in "
            'quotes, such as "0 2 * * *" for 02:00 daily.'
        ) from None


def _duration(text: str) -> timedelta:
    duration = timedelta(seconds=seconds_in(text) or 0)
    if duration >= _SHORTEST and not text.isdecimal():
        return duration
    raise UsageError(f"--every takes a time of 10s or more, such as 15m or 1h30m, not '{text}'.")
