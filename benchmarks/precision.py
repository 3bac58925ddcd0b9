"""1,500 photos and resnet18 in each precision: first runs, in whole processes."""

import json
import shutil
from argparse import Namespace
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

import torch
from PIL import Image

import tensorprep as tp
from benchmarks.harness import TENSORPREP, Cost, measure, median, print_table

PHOTOS = 1500


def main(options: Namespace) -> None:
    _copy_photos(options)
    ways = ["fp32", "int8", *["bf16"] * torch.cpu._is_avx512_bf16_supported()]
    costs: dict[str, list[Cost]] = defaultdict(list)
    measure(*TENSORPREP, "run", "photos", "--limit", "4", "--flow")  # exports the model
    for way in ways * options.rounds:
        shutil.rmtree(way, ignore_errors=True)
        costs[way].append(
            measure(*TENSORPREP, "run", "photos", "--store", way, "--precision", way, "--json")
        )
    rows, exact = [], tp.open("photos", store="fp32")["embed"][:]
    for way in ways:
        cost = median(costs[way])
        cosines = torch.cosine_similarity(tp.open("photos", store=way)["embed"][:], exact)
        steps = [step["seconds"] for step in json.loads(cost.output)["steps"].values()]
        times = cost.seconds, median(costs["fp32"]).seconds / cost.seconds, steps[0], steps[-1]
        rows.append([way, *times, f"{cosines.mean():.4f}, {cosines.min():.4f}"])
    headings = ["precision", "s", "times fp32", "in load", "in embed", "mean and worst cosine"]
    print_table(f"{PHOTOS:,} photos", headings, rows)


def _copy_photos(options: Namespace) -> None:
    """Take the photos at hand, and mirror some if they are too few."""
    files = sorted(options.photos.glob("*/*"))
    files += sorted(options.media.glob("annotated/**/*.jpg")) if options.media else []
    Path("photos/all").mkdir(parents=True)
    for number, path in enumerate(islice(cycle(files), PHOTOS)):
        if number < len(files):
            shutil.copyfile(path, f"photos/all/{number}.jpg")
        else:
            Image.open(path).transpose(Image.FLIP_LEFT_RIGHT).save(f"photos/all/{number}.jpg")
