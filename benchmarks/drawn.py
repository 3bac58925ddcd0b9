"""Windows against a Dataset that slices, and patches against MONAI's PersistentDataset."""

import warnings
from argparse import Namespace
from collections import deque
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai import data as monai_data
from monai import transforms as t
from torch.utils.data import DataLoader, Dataset

import tensorprep as tp
from benchmarks.harness import interleaved, print_table

WINDOW, HORIZON = 96, 24
KEYS = ["image", "label"]


class Slicing(Dataset):
    """What a forecaster writes by hand, given the normalised rows and the windows' starts."""

    def __init__(self, rows: torch.Tensor, starts: list[int]) -> None:
        self.rows, self.starts = rows, starts

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        end = self.starts[index] + WINDOW
        return self.rows[end - WINDOW : end], self.rows[end : end + HORIZON]


def main(options: Namespace) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    windows(options.media / "tables/weather/weather.csv", options.rounds)
    rows = [
        ["Hippocampus", *patches(options.media / "volumes/hippocampus", 32, n, options.rounds)]
        for n in (1, 4)
    ]
    large = write_large(Path("large"))
    rows += [["256 x 256 x 192", *patches(large, 96, n, options.rounds)] for n in (1, 4)]
    headings = ["Volumes", "Side", "Patches of each", "tensorprep", "PersistentDataset", "Ratio"]
    print_table("Patches a second, half of them on the foreground", headings, rows)


def windows(file: Path, rounds: int) -> None:
    source = {"path": file, "time": "time_hour", "group": "origin"}
    data, rows = tp.run(tp.Pipeline(source=source, split={"train": 1}), quiet=True), []
    for size in (32, 64, 256):
        ours = data.loader("train", window=WINDOW, horizon=HORIZON, batch_size=size)
        starts = [int(row) - WINDOW for row in ours.dataset.ids]  # the file is in order
        plain = Slicing(data["normalise"][:], starts)
        torch.testing.assert_close(plain[-1], ours.dataset[len(plain) - 1])
        rows.append([size, *rates(ours, DataLoader(plain, size, shuffle=True), len(plain), rounds)])
    print_table("Windows a second", ["Batch", "tensorprep", "Slicing Dataset", "Ratio"], rows)


def patches(folder: Path, side: int, count: int, rounds: int) -> list[float]:
    steps = {"scan": {"use": "load", "spacing": 1}, "normalise": {"stats": "row"}}
    steps["mask"] = {"use": "load"}
    data = tp.run(tp.Pipeline(source=folder, steps=steps, split={"train": 1}), quiet=True)
    drawing = {"patch": side, "patches": count, "foreground": 0.5}
    ours = data.loader("train", "normalise", target="mask", batch_size=4, **drawing)

    cases = [
        {"image": folder / n, "label": folder / n.replace("images", "labels")} for n in data.ids
    ]
    transforms = t.Compose(
        [
            t.LoadImaged(KEYS, ensure_channel_first=True),
            t.Orientationd(KEYS, "RAS"),
            t.Spacingd(KEYS, [1, 1, 1], mode=["bilinear", "nearest"]),
            t.NormalizeIntensityd("image"),
            t.SpatialPadd(KEYS, [side] * 3),
            t.CastToTyped("label", torch.uint8),
            t.RandCropByPosNegLabeld(KEYS, "label", [side] * 3, num_samples=count),
        ]
    )
    theirs = monai_data.PersistentDataset(cases, transforms, f"monai-{folder.name}")
    loader = monai_data.DataLoader(theirs, batch_size=4 // count, shuffle=True)
    return [side, count, *rates(ours, loader, len(data) * count, rounds)]


def rates(ours: DataLoader, theirs: DataLoader, samples: int, rounds: int) -> list[float]:
    """The samples a second of each loader, once its caches are filled, and their ratio."""
    passes = {"ours": partial(deque, ours, 0), "theirs": partial(deque, theirs, 0)}
    seconds = interleaved(passes, rounds)
    return [*(samples / each for each in seconds.values()), seconds["theirs"] / seconds["ours"]]


def write_large(folder: Path) -> Path:
    """Eight volumes of noise, each with a cube for its foreground."""
    for number in range(8):
        scan = np.random.default_rng(number).integers(-1000, 1000, (256, 256, 192), np.int16)
        (mask := np.zeros(scan.shape, np.uint8))[60 + number : 140, 80:160, 50:110] = 1
        for part, values in (("images", scan), ("labels", mask)):
            (folder / part).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(values, np.eye(4)).to_filename(folder / part / f"{number}.nii")
    return folder
