"""600 photos and resnet18, in whole processes: a first run, and reruns after small changes."""

import json
import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from PIL import Image

from benchmarks.harness import PEERS, TENSORPREP, Cost, measure, median, print_table, server

PHOTOS, CHANGED = 600, 12
OURS = [*TENSORPREP, "run", "photos", "--store", "work/store"]
COMMANDS = {"tensorprep": OURS} | {
    peer: [sys.executable, PEERS / f"{peer}.py", "photos"]
    for peer in ("coco", "hf_datasets", "script")
}


def main(options: Namespace) -> None:
    costs: dict[str, dict[str, list[Cost]]] = defaultdict(lambda: defaultdict(list))

    def time_each(work: str, *peers: str) -> None:
        time.sleep(2)  # or the changed files would be hashed in the next run too
        for name in ("tensorprep", *peers):
            costs[work][name].append(measure(*COMMANDS[name]))

    for _ in range(options.rounds):
        own = os.environ["TENSORPREP_CACHE"], os.environ["PREFECT_HOME"]
        for folder in ("photos", "work", *own):
            shutil.rmtree(folder, ignore_errors=True)
        files = copy_photos(options.photos, Path("photos"), PHOTOS)
        time_each("the first run on a machine", "coco", "hf_datasets", "script")
        shutil.rmtree("work/store")
        shutil.rmtree("work/cocoindex")
        shutil.rmtree("work/embeddings")
        time_each("a later first run", "coco")
        time_each("nothing changed", "coco", "hf_datasets")
        _add(files, 0)
        time_each(f"{CHANGED} added", "coco", "hf_datasets")
        with server():
            measure(*OURS)  # the server's first answers are slow
            time_each("nothing changed, with a server")
            _add(files, 1)
            time_each(f"{CHANGED} added, with a server", "hf_datasets")
            costs[f"{CHANGED} added, under watch"]["tensorprep"].append(_watched(files))
        measure(*COMMANDS["coco"])
        for path in files[:CHANGED]:
            path.unlink()
        time_each(f"{CHANGED} deleted", "coco")
        files[-1].parent.rename("photos/renamed")
        time_each("a class renamed", "coco")
    found = {work: {n: median(own) for n, own in tools.items()} for work, tools in costs.items()}
    rows = [
        (work, name, cost.seconds, cost.seconds / tools["tensorprep"].seconds, cost.megabytes)
        for work, tools in found.items()
        for name, cost in tools.items()
    ]
    print_table(f"{PHOTOS} photos", ["work", "tool", "s", "times ours", "peak MB"], rows)


def copy_photos(source: Path, target: Path, count: int) -> list[Path]:
    """From all of its classes."""
    files = sorted(source.glob("*/*"))
    chosen = [files[at * len(files) // count] for at in range(count)]
    copies = [target / path.relative_to(source) for path in chosen]
    for path, copy in zip(chosen, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    return copies


def _add(files: list[Path], batch: int) -> None:
    for number, path in enumerate(files[:CHANGED]):
        Image.open(path).save(path.with_name(f"added-{batch}-{number}.jpg"), quality=80 + batch)


def _watched(files: list[Path]) -> Cost:
    """From the last file's writing to the run's summary."""
    command = ["watch" if word == "run" else word for word in (*OURS, "--json")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as watch:
        try:
            watch.stdout.readline()
            _add(files, 2)
            start, summary = time.perf_counter(), json.loads(watch.stdout.readline())
            assert summary["steps"]["embed"]["computed"] == CHANGED
            return Cost(time.perf_counter() - start, 0, "")
        finally:
            watch.terminate()
