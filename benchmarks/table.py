"""A CSV of a million rows: 16 columns of numbers, 3 of categories, and a label."""

import shutil
from argparse import Namespace

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import TENSORPREP, measure, median, print_table, server

ROWS = 1_000_000


def main(options: Namespace) -> None:
    generator, words = np.random.default_rng(0), np.array(["red", "green", "blue", "grey", "pink"])
    columns = {f"x{n}": generator.normal(size=ROWS).round(5) for n in range(16)}
    columns |= {name: generator.choice(words, ROWS) for name in ("a", "b", "c", "label")}
    pyarrow.csv.write_csv(pa.table(columns), "table.csv")
    run, firsts = [*TENSORPREP, "run", "table.csv"], []
    with server():
        for _ in range(options.rounds):
            shutil.rmtree(".tensorprep", ignore_errors=True)
            firsts.append(measure(*run))
    costs = {"first run": firsts, "nothing changed": [measure(*run) for _ in range(options.rounds)]}
    rows = [(work, *median(runs)[:2]) for work, runs in costs.items()]
    print_table("1,000,000 rows by 20 columns", ["work", "s", "peak MB"], rows)
