"""A million rows joined with a million, beside DuckDB; and a condition on the version."""

import shutil
import sys
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import TENSORPREP, Cost, measure, median, print_table

ROWS = 1_000_000
CONDITION = "country = 'FR' AND quality > 3"

# Each prints the seconds of its work, without Python's start and the imports that all work needs.
SCAN = """
import sys, time, pathlib, duckdb, pandas
from tensorprep.flows.spec.pipeline_file import read_pipeline
from tensorprep.storage.index.database import Index
from tensorprep.tasks.sources.scanning import scan_source
import tensorprep.tasks.sources.tables.scanning
source = read_pipeline(pathlib.Path(sys.argv[1])).source
start = time.perf_counter()
scan = scan_source(source, Index(None), pathlib.Path())
print(time.perf_counter() - start)
"""
DUCKDB = """
import time, duckdb, pandas, pyarrow
engine, start = duckdb.connect(), time.perf_counter()
query = "select side.* exclude (id) from 'rows.csv' as own left join 'side.csv' as side using (id)"
engine.sql(query).to_arrow_table()
print(time.perf_counter() - start)
"""
WHERE = f"""
import time, tensorprep as tp
data = tp.open("joined")
for _ in range(2):
    start = time.perf_counter()
    len(data.where({CONDITION!r}))
    print(time.perf_counter() - start)
"""


def main(options: Namespace) -> None:
    for title, spelling in {"whole numbers": "{}", "texts": "order-{:09}"}.items():
        _write(spelling)
        costs: dict[str, list[Cost]] = defaultdict(list)
        for _ in range(options.rounds):
            costs["the scan alone"].append(_timed(SCAN, "plain.yaml"))
            costs["the scan with the join"].append(_timed(SCAN, "joined.yaml"))
            costs["DuckDB's join of the two files"].append(_timed(DUCKDB))
            shutil.rmtree(".tensorprep", ignore_errors=True)
            costs["a whole first run with the join"].append(
                measure(*TENSORPREP, "run", "joined.yaml")
            )
            cost = measure(sys.executable, "-c", WHERE)
            for which, seconds in zip(("first", "second"), cost.output.split(), strict=True):
                costs[f"the {which} `data.where`"].append(cost._replace(seconds=float(seconds)))
        found = {work: median(runs) for work, runs in costs.items()}
        alone, joined, peer, *_ = (cost.seconds for cost in found.values())
        rows = [(work, *cost[:2]) for work, cost in found.items()]
        print_table(f"{ROWS:,} rows by keys that are {title}", ["work", "s", "peak MB"], rows)
        print(
            f"\nThe join adds {joined - alone:.2f} s, {(joined - alone) / peer:.2f} times DuckDB's."
        )


def _write(spelling: str) -> None:
    """Write two tables in different orders. In each, 5% of the keys are not in the other."""
    draw, spare = np.random.default_rng(0), ROWS // 20
    keys = np.array([*map(spelling.format, draw.permutation(ROWS + spare))])
    rows = {"id": keys[:ROWS], "label": draw.choice(["yes", "no"], ROWS)}
    rows |= {f"x{n}": draw.normal(size=ROWS).round(5) for n in range(4)}
    side = {"id": draw.permutation(keys[spare:]), "quality": draw.integers(1, 6, ROWS)}
    side |= {"country": draw.choice(["FR", "DE", "JP", "BR"], ROWS)}
    side |= {"price": draw.uniform(1, 500, ROWS).round(2)}
    side |= {"taken": np.datetime64("2024-01-01") + draw.integers(0, 365, ROWS)}
    for name, columns in {"rows.csv": rows, "side.csv": side}.items():
        pyarrow.csv.write_csv(
            pa.table(columns), name, pyarrow.csv.WriteOptions(quoting_style="none")
        )
    for name, join in {"plain": "", "joined": ", join: [{path: side.csv, key: id}]"}.items():
        Path(f"{name}.yaml").write_text(f"source: {{path: rows.csv, id: id{join}}}")
    time.sleep(2)  # or the files would be hashed again


def _timed(script: str, *arguments: str) -> Cost:
    cost = measure(sys.executable, "-c", script, *arguments)
    return cost._replace(seconds=float(cost.output))
