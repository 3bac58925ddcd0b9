"""A year of nightly runs and one gc, beside a store that got the same rows at once."""

import gc
from argparse import Namespace
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np

import tensorprep as tp
from benchmarks.harness import TENSORPREP, interleaved, measure, print_table, server

DAYS, ADDED, REMOVED = 365, 60, 5


def main(options: Namespace) -> None:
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
    files = len(list(Path(store).glob("artifacts/*/*.pt")))
    return title, files, size / fresh, seconds[store] / seconds["fresh"]
