"""Dedupe: its recall and its time beside peers, the cost of 1% more, and large inputs."""

import json
import re
import shutil
import sys
import time
from argparse import Namespace
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
from scipy.sparse import triu
from sklearn.feature_extraction.text import CountVectorizer

from benchmarks.corpora import Writer, write_lines
from benchmarks.harness import PEERS, TENSORPREP, Cost, measure, median, print_table

JACCARD, FILES, COMPARED, VECTORS = 0.8, 10, 100_000, 600_000
PIPELINE = f"""
source: {{path: texts, text: text}}
steps: {{load: {{}}, dedupe: {{jaccard: {JACCARD}}}}}
"""


def main(options: Namespace) -> None:
    Path("rows.yaml").write_text(PIPELINE)
    for count in (COMPARED, 1_000_000):
        shutil.rmtree("texts", ignore_errors=True)
        texts = Writer(options.texts / "speeches").with_copies(count + count // 100)
        rows = ({"text": text} for text in texts)
        for number in range(FILES):
            write_lines(Path(f"texts/{number}.jsonl"), islice(rows, count // FILES))
        write_lines(Path("more.jsonl"), rows)
        costs: dict[str, list[Cost]] = defaultdict(list)
        for _ in range(options.rounds):
            shutil.rmtree(".tensorprep", ignore_errors=True)
            _run("a first run", costs)
            shutil.copy("more.jsonl", "texts")
            _run("1% added", costs)
            Path("texts/more.jsonl").unlink()
            if count == COMPARED:
                _peers(costs)
        table = [(work, *median(runs)[:2]) for work, runs in costs.items()]
        print_table(f"{count:,} texts", ["work", "s", "peak MB"], table)
        if count == COMPARED:
            _recall()
    _vectors()


def _vectors() -> None:
    """Time `dedupe` on random vectors, of which one in a hundred is a near copy."""
    shutil.rmtree(".tensorprep", ignore_errors=True)
    Path("rows.yaml").write_text("source: vectors.npy\nsteps: {load: {}, dedupe: {}}")
    rows = np.random.default_rng(0).standard_normal((VECTORS + VECTORS // 100, 384), np.float32)
    rows[1::100] = rows[::100] + rows[1::100] / 10
    costs: dict[str, list[Cost]] = defaultdict(list)
    for title, count in {"a first run": VECTORS, "1% added": len(rows)}.items():
        np.save("vectors.npy", rows[:count])
        _run(title, costs)
    table = [(work, *cost[:2]) for work, (cost,) in costs.items()]
    print_table(f"{VECTORS:,} vectors of 384", ["work", "s", "peak MB"], table)


def _run(title: str, costs: dict[str, list[Cost]]) -> None:
    time.sleep(2)  # or the new files would not be remembered
    costs[title].append(cost := measure(*TENSORPREP, "run", "rows.yaml", "--json"))
    seconds = sum(step["seconds"] for step in json.loads(cost.output)["steps"].values())
    costs[f"{title}: its steps alone"].append(cost._replace(seconds=seconds))


def _peers(costs: dict[str, list[Cost]]) -> None:
    shutil.rmtree("trove", ignore_errors=True)
    files = sorted(Path("texts").iterdir())
    costs["semhash"].append(measure(sys.executable, PEERS / "semhash_texts.py", *files))
    costs["datatrove"].append(measure(sys.executable, PEERS / "datatrove_texts.py", "texts"))


def _recall() -> None:
    """Compare the groups with the pairs that a sparse product of all texts' 5-grams gives."""
    texts = {
        f"{file.name}:{number}": json.loads(line)["text"]
        for file in Path("texts").iterdir()
        for number, line in enumerate(file.read_text().splitlines())
    }
    grams = CountVectorizer(binary=True, ngram_range=(5, 5), token_pattern=r"[^\W_]+")
    sets = grams.fit_transform(texts.values())
    shared, sizes = triu(sets @ sets.T, 1), np.diff(sets.indptr)
    is_near = shared.data >= JACCARD * (sizes[shared.row] + sizes[shared.col] - shared.data)
    measure(*TENSORPREP, "run", "rows.yaml")
    shown = json.loads(measure(*TENSORPREP, "show", "rows", "--json").output)
    dropped = shown["dropped"]["dedupe"]["rows"]
    kept_for = {row["id"]: re.sub(".* copy of ", "", row["reason"]) for row in dropped}
    groups = np.array([kept_for.get(name, name) for name in texts])
    found = groups[shared.row[is_near]] == groups[shared.col[is_near]]
    print(f"\nOf {len(found):,} pairs by the exact index, {found.sum():,} share a group.")
