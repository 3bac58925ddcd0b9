"""Run tasks on a Dask cluster, through prefect-dask."""

import asyncio
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any
from weakref import WeakKeyDictionary

import prefect
import torch
from prefect.futures import PrefectFuture
from prefect.settings import get_current_settings

from tensorprep.errors import TensorprepError, UsageError, missing_extra
from tensorprep.flows.execute.executor import Errand
from tensorprep.flows.execute.runners import RunnerExecutor
from tensorprep.flows.server.connection import in_environment
from tensorprep.flows.server.discovery import HOST, bypass_proxy
from tensorprep.flows.spec.runner import DaskSpec
from tensorprep.storage.backend.files import Place
from tensorprep.tasks.core.runtime.machine import usable_cores
from tensorprep.tasks.worker.perform import require_same_release, require_same_store
from tensorprep.version import __version__

try:
    import distributed
    from prefect_dask.task_runners import DaskTaskRunner, PrefectDaskFuture
except ImportError:
    raise missing_extra("`runner: dask`", "prefect-dask", "dask") from None


_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# A new process takes this one's environment, so the nannies of a cluster take turns.
_spawning = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()


class DaskExecutor(RunnerExecutor):
    def __init__(self, runner: Any, lease: Place, wait: int) -> None:
        super().__init__(runner, lease)
        self._client, self._wait = runner.client, wait
        self._needs: set[str] = set()  # the resources that tasks have asked for
        self._next_look, self._deadline = 0.0, math.inf

    def new_trouble(self) -> str | None:
        """Warn when no fitting worker is left, and later give up. Dask would wait for ever."""
        if (now := time.monotonic()) < self._next_look:
            return None
        self._next_look = now + 1
        if any(self._needs <= worker["resources"].keys() for worker in self._workers()):
            self._deadline = math.inf
            return None
        none_left = f"No Dask worker{' with a GPU' * bool(self._needs)} is left"
        if now > self._deadline:
            raise TensorprepError(
                f"{none_left}, and none came within {self._wait} s. Start some, or raise the "
                "runner's `wait`, and run again; finished work is kept."
            )
        if self._deadline < math.inf:
            return None
        self._deadline = now + self._wait
        return f"{none_left}. The run waits {self._wait} s for one."

    @property
    def slots(self) -> int:
        """One more than the workers' threads. They are counted anew, since workers come and go."""
        return max(sum(worker["nthreads"] for worker in self._workers()), 1) + 1

    @property
    def sharing(self) -> int:
        threads: Counter[str] = Counter()
        for worker in self._workers():
            threads[worker["host"]] += worker["nthreads"]
        return max(threads.values(), default=1)

    def _start(
        self, errand: Errand, task: prefect.Task[..., Any], parameters: dict[str, Any], edges: Any
    ) -> PrefectFuture[Any]:
        """Submit through the runner's client, since the runner itself cannot pass resources on."""
        # Dask lowers the case of a resource that comes from an environment variable.
        gpus = {name for w in self._workers() for name in w["resources"] if name.upper() == "GPU"}
        wants_gpu = gpus and errand.device != "cpu"
        self._needs |= {min(gpus)} if wants_gpu else set()
        future = self._client.submit(
            task,
            parameters=parameters,
            dependencies=edges,
            return_type="state",
            resources={min(gpus): 1} if wants_gpu else None,
        )
        return PrefectDaskFuture(future.task_run_id, future)

    def _workers(self) -> list[dict[str, Any]]:
        return list(self._client.scheduler_info(n_workers=-1)["workers"].values())


@contextmanager
def start_dask(given: Any, lease: Place) -> Iterator[DaskExecutor]:
    """Start or join the cluster that `given` names: a DaskSpec, or the user's DaskTaskRunner."""
    spec = given if isinstance(given, DaskSpec) else DaskSpec()
    with ExitStack() as stack:
        # Dask logs each step of a cluster's start and end, and a heartbeat that comes too late.
        log = logging.getLogger("distributed")
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        try:
            if spec is not given:
                runner = given.duplicate()
            elif spec.address:
                runner = DaskTaskRunner(address=spec.address)
            else:
                cluster = stack.enter_context(_cluster(spec))
                login = {"security": cluster.security}
                runner = DaskTaskRunner(address=cluster.scheduler_address, client_kwargs=login)
            client = stack.enter_context(runner).client
            client.wait_for_workers(1, timeout=spec.wait)
        except (OSError, ImportError, AttributeError, TypeError, ValueError) as error:
            raise TensorprepError(
                f"Cannot get a Dask worker: {str(error).rstrip('.')}. Check `runner:`."
            ) from error
        _require_reach(client, lease)
        yield DaskExecutor(runner, lease, spec.wait)


class _Nanny(distributed.Nanny):
    """A Dask nanny whose worker sees only its own GPU from its first line on.

    Dask sets a worker's `env` only after the process has imported the user's script, which may
    have started CUDA on all GPUs by then.
    """

    async def instantiate(self) -> Any:
        if (gpu := self.env.get(_VISIBLE_GPUS)) is None:
            return await super().instantiate()
        async with _spawning.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            with in_environment({_VISIBLE_GPUS: gpu}):
                return await super().instantiate()


def _cluster(spec: DaskSpec) -> Any:
    if spec.cluster:
        cluster = resolve_name(spec.cluster)(**spec.options)
        if spec.workers or not cluster.plan:
            cluster.scale(spec.workers or 1)
        return cluster
    quiet = {"silence_logs": logging.CRITICAL}
    gpus = _visible_gpus()
    # A GPU's worker has a second thread, to decode some rows while it embeds others.
    options = [
        {"env": {_VISIBLE_GPUS: gpu}, "resources": {"GPU": 1}, "nthreads": 2} for gpu in gpus
    ] or [{"nthreads": 1}] * (spec.workers or usable_cores())
    # A scheduler runs any code that it is sent, and every user of the machine can reach this one.
    security = distributed.Security.temporary()
    local = {
        "host": HOST,
        "dashboard_address": f"{HOST}:0",
        "security": security,
        "protocol": "tls",
    }
    # Dask would count the pages of mapped artifacts, and restart a healthy worker.
    shared = local | quiet | {"memory_limit": 0} | spec.options
    workers = {
        n: {"cls": _Nanny, "options": o | shared} for n, o in enumerate(options[: spec.workers])
    }
    scheduler = {"cls": distributed.Scheduler, "options": local | {"port": 0, "dashboard": False}}
    return distributed.SpecCluster(workers, scheduler, security=security, **quiet)


def _visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get(_VISIBLE_GPUS)
    return named.split(",")[:count] if named else [str(number) for number in range(count)]


def _require_reach(client: Any, lease: Place) -> None:
    look = partial(_problem, __version__, lease, str(get_current_settings().api.url))
    for worker, problem in client.run(look, on_error="return").items():
        if isinstance(problem, Exception):
            problem = f"It cannot run tensorprep ({problem!r}). Install tensorprep[dask] there."
        if problem:
            raise UsageError(f"The Dask worker {worker} is not ready. {problem}")


def _problem(version: str, lease: Place, api_url: str) -> str | None:
    """Say why the worker that this runs on cannot take the run's tasks, or return None."""
    import httpx

    try:
        require_same_release(version)
        require_same_store(lease)
        bypass_proxy(api_url)
        httpx.get(f"{api_url}/health", timeout=10)
    except TensorprepError as error:
        return str(error)
    except httpx.HTTPError as error:
        return (
            f"It cannot reach the Prefect server at {api_url} ({error}). Set PREFECT_API_URL to "
            "one that all machines can reach."
        )
    return None
