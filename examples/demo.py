"""A first run, a cached rerun, a rerun with more images, and a classifier from the loaders.

Usage: python examples/demo.py [FOLDER_OF_CLASS_FOLDERS]
"""

import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

import tensorprep as tp

DIGITS = 600
HELD_BACK = 10


def write_digits(folder: Path) -> None:
    digits = load_digits()
    for number in range(DIGITS):
        path = folder / str(digits.target[number]) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((digits.images[number] * 255 / 16).astype("uint8")).save(path)


def link_files(files: list[Path], source: Path, folder: Path) -> None:
    """The demo grows a folder of links, so that the photos themselves stay untouched."""
    for file in files:
        link = folder / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)


def train_classifier(loaders: Mapping[str, DataLoader[Any]], classes: int) -> None:
    torch.manual_seed(0)
    model = torch.nn.Linear(next(iter(loaders["train"]))[0].shape[1], classes)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
    for _ in range(40):
        for inputs, targets in loaders["train"]:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimiser.step()
    for split, loader in loaders.items():
        hits = torch.cat([model(inputs).argmax(1) == targets for inputs, targets in loader])
        print(f"{split} accuracy: {hits.float().mean():.1%} of {len(hits)} images")


def timed_run(title: str, folder: Path) -> Any:
    print(f"\n== {title}", flush=True)
    started = time.monotonic()
    run = tp.run(folder, store=folder.parent / "store")
    print(f"That took {time.monotonic() - started:.1f} s.", flush=True)
    return run


def main(scratch: Path, source: Path | None) -> None:
    if source is None:
        write_digits(source := scratch / "originals")
    files = sorted(path for path in source.rglob("*") if path.is_file())
    if len(files) < 2:
        sys.exit(f"{source} is not a folder of images.")
    later = files[1 :: max(len(files) // HELD_BACK, 2)][:HELD_BACK]
    folder = scratch / "demo"

    link_files([file for file in files if file not in later], source, folder)
    timed_run("First run: everything is computed", folder)
    timed_run("Second run: nothing is", folder)
    link_files(later, source, folder)
    run = timed_run(f"After adding {len(later)} files: only those are", folder)

    print("\n== A linear classifier, trained from the loaders")
    if run.classes and "train" in run.summary["splits"]:
        train_classifier(run.loaders(), len(run.classes))
    else:
        print("There is nothing to learn: put the photos in one folder for each class.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        try:
            main(Path(scratch), Path(sys.argv[1]).expanduser().resolve() if sys.argv[1:] else None)
        except tp.TensorprepError as error:
            sys.exit(f"Error: {error}")
