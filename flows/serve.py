"""Keep a pipeline on a schedule from this process."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from prefect import serve
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.schedules import Schedule
from prefect.types.entrypoint import EntrypointType
from slugify import slugify

from tensorprep.flows.flow import preprocess
from tensorprep.flows.server.connection import connected
from tensorprep.flows.server.discovery import Server
from tensorprep.flows.server.notifications import notifying
from tensorprep.flows.spec.job import Job
from tensorprep.storage.backend.remote import is_url

# A run that falls due while another is going is dropped, so that runs never pile up.
_ONE_AT_A_TIME = ConcurrencyLimitConfig(
    limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
)


def serve_job(
    target: str,
    job: Job,
    schedule: Schedule,
    server: Server,
    notify: str | None,
    ready: Callable[[], None],
) -> None:
    """Returns on Ctrl-C, leaving the schedule paused."""
    options = job.options
    if options.store or not job.pipeline.store:  # else each run reads it from the pipeline file
        options = replace(options, store=str(job.store.root))
    if options.model and Path(options.model).exists():
        options = replace(options, model=str(Path(options.model).resolve()))
    target = target if is_url(target) else str(Path(target).expanduser().absolute())
    parameters = {n: v for n, v in asdict(options).items() if n not in ("limit", "debug")}
    # Where a run notes its failure if it can no longer read the pipeline file.
    os.environ["TENSORPREP_STORE"] = str(job.store.root)
    with connected(server):
        deployment: Any = preprocess.to_deployment(
            slugify(job.name, allow_unicode=True, lowercase=False) or "data",
            schedule=schedule,
            parameters={"target": target} | parameters,
            tags=job.tags,
            concurrency_limit=_ONE_AT_A_TIME,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        with notifying(deployment.apply(), notify):
            ready()
            serve(deployment, print_starting_message=False, query_seconds=3, prefetch_seconds=3)
