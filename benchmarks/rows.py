"""Millions of rows with `load` alone: in an array, in files, and in tables."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.harness import TENSORPREP, Cost, measure, median, print_table
from benchmarks.scale import WALK

OPEN = "import sys, tensorprep as tp\nnext(iter(tp.open('p', store=sys.argv[1]).loader('train')))"
_BARE = "A bare walk and stat"
_SETTLING_SECONDS = 2.1  # a newer file is read again by each run
_TABLE_FILES, _TABLE_ROWS, _TABLE_COLUMNS = 20, 100_000, 100


def write_array(rows: int, added: int = 0) -> None:
    """New rows go into the middle."""
    values = np.random.default_rng(0).random((rows, 8), np.float32)
    new = np.random.default_rng(1).random((added, 8), np.float32)
    np.save("rows.npy", np.insert(values, rows // 2, new, axis=0))


def write_images(first: int, last: int) -> None:
    for number in range(first, last):
        (folder := Path(f"photos/c{number % 100}")).mkdir(parents=True, exist_ok=True)
        pixels = number.to_bytes(4) * 48
        (folder / f"{number}.ppm").write_bytes(b"P6 8 8 255\n" + pixels)


def part_of_table(number: int) -> pa.Table:
    values = np.random.default_rng(number).random((_TABLE_COLUMNS, _TABLE_ROWS)).round(6)
    return pa.table({f"x{at}": column for at, column in enumerate(values)})


def costs(
    source: str, store: str, add: Callable[[int], None], rounds: int, step: str = "{}"
) -> dict[str, Cost]:
    """`add` puts in one more row, or one more file."""

    def command(*words: str) -> Cost:
        return median([measure(*TENSORPREP, *words, "--store", store) for _ in range(rounds)])

    Path("p.yaml").write_text(f"source: {source}\nsteps: {{load: {step}}}")
    run, added = [*TENSORPREP, "run", "p.yaml", "--store", store], []
    time.sleep(_SETTLING_SECONDS)
    found = {"First run": measure(*run)}
    for number in range(1, rounds + 1):
        add(number)
        time.sleep(_SETTLING_SECONDS)
        added.append(measure(*run))
    measure(*TENSORPREP, "run", "tiny.yaml", "--store", store)
    return found | {
        "One more": median(added),
        "`plan`, nothing changed": command("plan", "p.yaml"),
        "`plan` of the tiny data set": command("plan", "tiny.yaml"),
        "`ls`": command("ls"),
        "`diff`": command("diff", "p"),
        "`tp.open` and a shuffled batch": measure(sys.executable, "-c", OPEN, store),
        "`gc`": measure(*TENSORPREP, "gc", "--keep", "1", "--grace", "0", "--store", store),
    }


def arrays(rounds: int) -> dict[str, dict[str, Cost]]:
    found = {}
    for rows in (1_000_000, 10_000_000):
        write_array(rows)
        found[f"{rows:,} rows"] = costs("rows.npy", f"a{rows}", partial(write_array, rows), rounds)
    return found


def images(rounds: int) -> dict[str, dict[str, Cost]]:
    found, written = {}, 0
    for count in (100_000, 1_000_000):
        write_images(written, count)
        written = count + rounds

        def add(number: int, count: int = count) -> None:
            write_images(count + number - 1, count + number)

        found[title := f"{count:,} files"] = costs("photos", f"f{count}", add, rounds, "{size: 8}")
        walks = [measure(sys.executable, "-c", WALK) for _ in range(rounds)]
        found[title][_BARE] = median(walks)
    return found


def tables() -> dict[str, dict[str, Cost]]:
    def add_file(number: int) -> None:
        table = part_of_table(_TABLE_FILES + number - 1)
        pyarrow.parquet.write_table(table, f"parts/{_TABLE_FILES + number:03}.parquet")

    def add_line(_: int) -> None:
        with open("table.csv", "a") as file:
            print(*[0.5] * _TABLE_COLUMNS, sep=",", file=file)

    Path("parts").mkdir()
    with pyarrow.csv.CSVWriter("table.csv", part_of_table(0).schema) as writer:
        for number in range(_TABLE_FILES):
            writer.write_table(part_of_table(number))
            add_file(number + 1 - _TABLE_FILES)
    size = Path("table.csv").stat().st_size / 1e9
    return {
        f"A CSV of {size:.1f} GB": costs("table.csv", "csv", add_line, 1),
        f"The same in {_TABLE_FILES} Parquet files": costs("parts", "parquet", add_file, 1),
    }


def show(title: str, found: dict[str, dict[str, Cost]]) -> None:
    cells = {
        name: [
            f"{own[name].seconds:.3g} s, {own[name].megabytes:,.0f} MB" for own in found.values()
        ]
        for name in next(iter(found.values()))
    }
    for base in (name for name in ("First run", _BARE) if name in cells):
        ratios = (own["One more"].seconds / own[base].seconds for own in found.values())
        cells[f"One more ÷ {base.lower()}"] = [f"{ratio:.2g}" for ratio in ratios]
    print_table(title, ["Work", *found], [[name, *own] for name, own in cells.items()])


def main(options: Namespace) -> None:
    np.save("tiny.npy", np.random.default_rng(2).random((100, 8), np.float32))
    Path("tiny.yaml").write_text("source: tiny.npy\nsteps: {load: {}}")
    measure(*TENSORPREP, "run", "tiny.yaml")  # makes Prefect's database
    show("An array of 8 floats a row", arrays(options.rounds))
    show("Images of 8 pixels a side", images(options.rounds))
    show(f"{_TABLE_FILES * _TABLE_ROWS:,} rows of {_TABLE_COLUMNS} numbers", tables())
