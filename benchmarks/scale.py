"""10,000 and 100,000 image files. They are 32 pixels wide, so that the model takes minutes."""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import TENSORPREP, measure, median, print_table

WALK = "import os\nfor top, _, names in os.walk('photos'):\n  for n in names: os.stat(f'{top}/{n}')"


def write_photos(first: int, count: int) -> None:
    generator = np.random.default_rng(first)
    for number in range(first, first + count):
        (folder := Path(f"photos/c{number % 100}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (32, 32, 3), np.uint8)).save(
            folder / f"{number}.jpg"
        )


def main(options: Namespace) -> None:
    Path("p.yaml").write_text("source: photos\nsteps: {load: {size: 32}, normalise: {}, embed: {}}")
    rows, written = [], 0
    for count in (1_000, 10_000, 100_000):
        write_photos(written, count - written)
        written, run = count, [*TENSORPREP, "run", "p.yaml", "--store", f"store-{count}"]
        first, added = measure(*run), []
        for _ in range(options.rounds):
            write_photos(written, 10)
            written += 10
            added.append(measure(*run))
        pairs = [
            (measure(*run), measure(sys.executable, "-c", WALK)) for _ in range(options.rounds)
        ]
        same, walk = (median(costs).seconds for costs in zip(*pairs, strict=True))
        rows.append((count, first.seconds, first.megabytes, median(added).seconds, same, walk))
    headings = [
        "files",
        "first run, s",
        "peak MB",
        "10 added, s",
        "nothing changed, s",
        "walk and stat, s",
    ]
    print_table("Many small files", headings, rows)
    report = measure(*TENSORPREP, "report", "p", "--store", f"store-{count}")
    page = Path("p-report.html").stat().st_size / 1e6
    print_table("Their report", ["s", "peak MB", "page, MB"], [(*report[:2], page)])
