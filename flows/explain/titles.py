"""The names of a run and its tasks in the Prefect UI."""

from datetime import datetime

from tensorprep.errors import counted

FLOW = "tensorprep"
LOADERS = "build loaders"
CACHED_REPORT = "report: cached"


def run(name: str, start: datetime) -> str:
    return f"{name} {start.astimezone():%Y-%m-%d %H:%M:%S}"


def scan(name: str) -> str:
    return f"scan {name}"


def cached(step: str, rows: int) -> str:
    return f"{step}: {counted(rows, 'row')} cached"
