"""A folder of photos and resnet18: a first run, a rerun, and a rerun with 10 more files."""

import os
import shutil
import statistics
import sys
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import torch
from PIL import Image

import tensorprep as tp
from benchmarks.harness import PEERS, TENSORPREP, Cost, measure, median, print_table, server
from tensorprep.storage.store import Store
from tensorprep.tasks.devices import map_in_order
from tensorprep.tasks.loaders.data import Data
from tensorprep.tasks.machine import usable_cores
from tensorprep.tasks.models import onnx_models
from tensorprep.tasks.models.card import Card

SETTINGS = {"onnx": "{}", "torch": "{runtime: torch}", "int8": "{precision: int8}"}
ADDED = 10


def main(options: Namespace) -> None:
    shutil.copytree(options.photos, "photos", copy_function=shutil.copyfile)
    files = sorted(path for path in Path("photos").glob("*/*"))
    for folder in (Path("photos"), *Path("photos").iterdir()):
        folder.chmod(0o755)
    for name, embed in SETTINGS.items():
        steps = f"{{load: {{}}, normalise: {{}}, embed: {embed}}}"
        Path(f"{name}.yaml").write_text(f"source: photos\nstore: work/{name}\nsteps: {steps}")
    commands = {name: [*TENSORPREP, "run", f"{name}.yaml"] for name in SETTINGS}
    commands |= {
        p: [sys.executable, str(PEERS / f"{p}.py"), "photos"]
        for p in ("script", "hf_datasets", "coco")
    }
    costs: dict[tuple[str, str], list[Cost]] = defaultdict(list)

    def time_each(work: str, *names: str) -> None:
        for name in names:
            costs[work, name].append(measure(*commands[name]))

    def add_files(batch: int) -> None:
        for number, path in enumerate(files[:ADDED]):
            Image.open(path).save(path.with_name(f"added-{batch}-{number}.jpg"), quality=80 + batch)

    for _ in range(options.rounds):
        for path in Path("photos").glob("*/added-*"):
            path.unlink()
        for folder in ("work", os.environ["TENSORPREP_CACHE"]):
            shutil.rmtree(folder, ignore_errors=True)
        with server():
            time_each("first run", *commands)  # "onnx" is first, and so pays for the export
            for name in ("onnx", "int8"):
                _remove_rows(Store(f"work/{name}"))
                time_each("all rows again", name)
            time_each("nothing changed, with a server", "onnx")
        time_each("nothing changed", "onnx", "hf_datasets", "coco")
        add_files(0)
        with server():
            time_each("10 added", *SETTINGS, "hf_datasets", "coco")
        add_files(1)
        time_each("10 added, without a server", "onnx")
    found = {key: median(runs) for key, runs in costs.items()}
    rows = [(work, name, cost.seconds, cost.megabytes) for (work, name), cost in found.items()]
    print_table(f"{len(files):,} photos, whole process", ["work", "tool", "s", "peak MB"], rows)
    _print_rates(
        statistics.median(float(c.output) for c in costs["first run", "script"]), found, len(files)
    )


def _remove_rows(store: Store) -> None:
    """The export and the calibration stay, since they are paid for once."""
    for kind in store.catalog.kinds():
        for entry in store.catalog.entries(kind):
            if entry.holds == "rows":
                store.catalog.remove(entry)


def _print_rates(script: float, found: dict[tuple[str, str], Cost], photos: int) -> None:
    """An increment has a first run's start-up, so the difference is the steady work."""
    exact = tp.open("torch", store="work/torch")
    rows: list[tuple[object, ...]] = [("script", script, 1.0, "", "")]
    for name in SETTINGS:
        seconds = (
            found.get(("all rows again", name), found["first run", name]).seconds
            - found["10 added", name].seconds
        )
        data = tp.open(name, store=f"work/{name}")
        same = [data.ids.index(row) for row in exact.ids]
        cosine = torch.cosine_similarity(data["embed"][same], exact["embed"][:]).mean()
        rate = (photos - ADDED) / seconds
        rows.append(
            (
                name,
                rate,
                rate / script,
                f"{cosine:.5f}",
                f"{_accuracy(exact, data['embed'][same]):.1%}",
            )
        )
    bare = _bare_rate(Card(**exact._run.steps["embed"].model), exact["normalise"][:4])
    rows.append(("the model alone", bare, bare / script, "", ""))
    headings = ["tool", "images/s", "times the script", "mean cosine", "linear classifier"]
    print_table("Steady rate", headings, rows)


def _accuracy(data: Data, embeddings: torch.Tensor) -> float:
    """Five-fold, since a test split of a hundred rows cannot tell one point."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score

    return cross_val_score(LogisticRegression(max_iter=2000), embeddings, data.labels).mean()


def _bare_rate(card: Card, images: torch.Tensor) -> float:
    graph, rates = onnx_models.exported(card, images), []
    for size in (1, 1, 2, 4):
        start = time.perf_counter()
        list(map_in_order(graph, [images[:size].contiguous()] * (200 // size), usable_cores()))
        rates.append(200 / (time.perf_counter() - start))
    return max(rates)
