"""Many runs that each add a few rows: what they take, and the store that they leave."""

import gc
import os
import statistics
import time
from argparse import Namespace
from collections import deque
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from torch import Tensor

import tensorprep as tp
from benchmarks.harness import TENSORPREP, interleaved, measure, print_table, server

DAYS, ADDED, REMOVED = 365, 60, 5
RUNS, FIRST_ROWS, FEW = 100, 100, 5


def main(options: Namespace) -> None:
    _nine_steps(options)
    _year(options)


def shifted(batch: Tensor) -> Tensor:
    return batch + 1


def blended(first: Tensor, second: Tensor) -> Tensor:
    return (first + second) / 2


def size(batch: Tensor) -> Tensor:
    return batch.abs().mean(1)


@tp.step(expand=True)
def halves(row: Tensor) -> list[Tensor]:
    return [*row.reshape(2, -1)]


@tp.step(per_row=True)
def doubled(row: Tensor) -> Tensor:
    return 2 * row


NINE_STEPS = {
    "load": {},
    "normalise": {"freeze": True, "save_as": "float32"},
    "shifted": {"use": shifted},
    "blended": {"use": blended, "input": ["shifted", "load"]},
    "size": {"use": size},
    "filter": {"min": 0.5},
    "halves": {"use": halves, "input": "blended"},
    "doubled": {"use": doubled},
    "pool": {},
}


def _nine_steps(options: Namespace) -> None:
    """Time increments to a young store and to an old one in turn, without Prefect's share."""
    turns = 3 * options.rounds
    inputs = np.random.default_rng(0).random((FIRST_ROWS + FEW * (RUNS + turns), 16), np.float32)

    def run(store: str, number: int) -> float:
        pipeline = tp.Pipeline(source=inputs[: FIRST_ROWS + FEW * number], steps=NINE_STEPS)
        start = time.process_time()
        tp.run(pipeline, store=store, quiet=True)
        return time.process_time() - start

    with patch.dict(os.environ, TENSORPREP_TEST_IN_PROCESS="1"):
        run("young", 0)
        for number in range(RUNS + 1):
            run("old", number)
        times = [(run("young", turn), run("old", RUNS + turn)) for turn in range(1, turns + 1)]
    young, old = map(statistics.median, zip(*times, strict=True))
    headings = ["the first runs, s of CPU", f"after {RUNS} runs", "ratio"]
    print_table(
        f"Nine steps, {FEW} more rows in each run, no gc", headings, [(young, old, old / young)]
    )


def _year(options: Namespace) -> None:
    """Compare a year of nightly runs, and one gc, with a store that got the same rows at once."""
    inputs = np.random.default_rng(0).random((DAYS * ADDED, 512), np.float32)
    with server():
        for day in range(1, DAYS + 1):
            pipeline = tp.Pipeline(source=inputs[day * REMOVED : day * ADDED], steps={"load": {}})
            tp.run(pipeline, store="after gc", quiet=True)
        tp.run(pipeline, store="fresh", quiet=True)
    gc.collect()
    rows = [_row("before gc", "after gc", options.rounds)]
    measure(*TENSORPREP, "gc", "--store", "after gc", "--grace", "0")
    rows.append(_row("after gc", "after gc", options.rounds))
    headings = ["store", "artifacts", "size, times a fresh one's", "epoch, times a fresh one's"]
    print_table(f"{DAYS} runs that each add {ADDED} rows and remove {REMOVED}", headings, rows)


def _row(title: str, store: str, rounds: int) -> tuple[object, ...]:
    stores = store, "fresh"
    loaders = {name: tp.open("data", store=name).loader("train", batch_size=256) for name in stores}
    seconds = interleaved({n: partial(deque, x, 0) for n, x in loaders.items()}, 10 * rounds)
    size, fresh = (sum(path.stat().st_size for path in Path(n).rglob("*")) for n in stores)
    files = len(list(Path(store).glob("artifacts/**/*.pt")))
    return title, files, size / fresh, seconds[store] / seconds["fresh"]
