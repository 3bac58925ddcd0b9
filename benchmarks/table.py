"""A CSV of 2 million rows, in whole processes: 16 columns of numbers, 3 of categories, a label."""

import shutil
import sys
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import PEERS, TENSORPREP, Cost, measure, median, print_table, server

ROWS = 2_000_000
OURS = [*TENSORPREP, "run", "frozen.yaml"]
PANDAS = [sys.executable, PEERS / "scaler.py", "table.csv"]
_PEER = "pandas and StandardScaler"


def main(options: Namespace) -> None:
    generator, words = np.random.default_rng(0), np.array(["red", "green", "blue", "grey", "pink"])
    columns = {f"x{n}": generator.normal(size=ROWS).round(5) for n in range(16)}
    columns |= {name: generator.choice(words, ROWS) for name in ("a", "b", "c", "label")}
    Path("frozen.yaml").write_text(
        "source: table.csv\nsteps: {load: {}, normalise: {freeze: true}}"
    )
    with server():  # makes Prefect's database
        pass
    costs: dict[str, list[Cost]] = defaultdict(list)
    for _ in range(options.rounds):
        pyarrow.csv.write_csv(pa.table(columns), "table.csv")
        shutil.rmtree(".tensorprep", ignore_errors=True)
        time.sleep(2)  # or the next run would hash the file too
        costs[_PEER].append(measure(*PANDAS))
        costs["first run"].append(measure(*OURS))
        costs["nothing changed"].append(measure(*OURS))
        costs["one more row"].append(_with_one_more_row())
        with server():
            measure(*OURS)  # the server's first answers are slow
            costs["one more row, with a server"].append(_with_one_more_row())
    usual, found = (
        median(costs[_PEER]).seconds,
        {work: median(runs) for work, runs in costs.items()},
    )
    rows = [(work, *cost[:2], usual / cost.seconds) for work, cost in found.items()]
    headings = ["work", "s", "peak MB", "times as fast as pandas"]
    print_table(f"{ROWS:,} rows by 20 columns", headings, rows)


def _with_one_more_row() -> Cost:
    with open("table.csv", "a") as file:
        print(*np.random.default_rng().random(16), *["red"] * 4, sep=",", file=file)
    return measure(*OURS)
