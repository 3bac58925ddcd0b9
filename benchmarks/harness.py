"""Time whole processes and functions, and print tables."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

TENSORPREP = [sys.executable, "-m", "tensorprep"]
PEERS = Path(__file__).parent / "peers"


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak of private memory, summed over the process and its children
    output: str


def measure(*command: object, **env: str) -> Cost:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        words = [*map(str, command)]
        process = subprocess.Popen(words, stdout=output, stderr=log, env=os.environ | env)
        looked = 0.0
        while process.poll() is None:
            time.sleep(0.005)
            if time.perf_counter() - looked > 0.2:
                looked, peak = time.perf_counter(), max(peak, _private_bytes(process.pid))
        seconds = time.perf_counter() - start
        output.seek(0)
        log.seek(0)
        if process.returncode:
            raise SystemExit(f"{' '.join(words)} failed:\n{log.read()[-3000:]}")
        return Cost(seconds, peak / 1e6, output.read())


def median(costs: Sequence[Cost]) -> Cost:
    seconds = statistics.median(cost.seconds for cost in costs)
    return Cost(seconds, max(cost.megabytes for cost in costs), costs[-1].output)


def interleaved(work: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each, after one turn to warm up."""
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds + 1):
        for name, function in work.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


@contextmanager
def server() -> Iterator[None]:
    command = [*TENSORPREP, "ui", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise SystemExit("The Prefect server did not start.")
            yield
        finally:
            if logs := sys.modules.get("prefect.logging.handlers"):  # of runs in this process
                logs.APILogWorker.drain_all()
            process.terminate()


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, str):
            return value
        return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"

    print(f"\n{title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(cell, row))} |", flush=True)


def _private_bytes(pid: int) -> int:
    import psutil  # the suite `device` does without

    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total
