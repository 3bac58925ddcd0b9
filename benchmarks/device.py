"""Decoding and embedding on the best device here, beside the usual script, and how they agree.

It needs only torch, torchvision, NumPy and Pillow, and makes its own photos and weights:

    PYTHONPATH=src python -m benchmarks device

So it puts a task's parts together itself, and has no store and no Prefect.
"""

import copy
import sys
from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.harness import interleaved, print_table

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def main(options: Namespace) -> None:
    if not find_spec("blake3"):  # nothing is hashed here
        sys.modules["blake3"] = SimpleNamespace(blake3=None)
    from tensorprep.tasks.core.runtime.devices import choose_device
    from tensorprep.tasks.core.runtime.machine import usable_cores

    device, cores = choose_device("auto"), usable_cores()
    files = _write_photos(64 * cores if device.type == "cpu" else 4096)
    model, made = _resnet18(), {}
    ways = {"script": partial(_script, copy.deepcopy(model).to(device), device, cores)}
    for precision in ["fp32"] if device.type == "cpu" else ["fp32", "bf16", "fp16"]:
        ways[precision] = _ours(copy.deepcopy(model), precision, files, device, cores)

    def keep(name: str) -> None:
        made[name] = ways[name]()

    seconds = interleaved({name: partial(keep, name) for name in ways}, options.rounds)
    centre = made["script"].mean(0)  # random weights give all photos much the same embedding
    rows = [
        (
            name,
            len(files) / own,
            seconds["script"] / own,
            f"{torch.cosine_similarity(made[name] - centre, made['script'] - centre).min():.5f}",
        )
        for name, own in seconds.items()
    ]
    print_table(f"On {device}", ["tool", "images/s", "times the script", "worst cosine"], rows)


def _write_photos(count: int) -> list[Path]:
    """Blobs with grain, in files of about a photo's size."""
    generator, files = (
        np.random.default_rng(0),
        [Path(f"photos/a/{n:05}.jpg") for n in range(count)],
    )
    files[0].parent.mkdir(parents=True)
    grain = generator.integers(0, 16, (375, 500, 3), np.uint8)
    for path in files:
        blobs = Image.fromarray(generator.integers(0, 240, (6, 8, 3), np.uint8)).resize((500, 375))
        Image.fromarray(np.minimum(blobs, 239) + grain).save(path, quality=90)
    return files


def _resnet18() -> nn.Module:
    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval()
    model.fc = nn.Identity()
    return model


def _script(model: nn.Module, device: torch.device, workers: int) -> Tensor:
    recipe = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    photos = torchvision.datasets.ImageFolder("photos", recipe)
    with torch.inference_mode():
        batches = DataLoader(photos, batch_size=32, num_workers=workers)
        return torch.cat([model(images.to(device)).cpu() for images, _ in batches])


def _ours(model: nn.Module, precision: str, files: list[Path], device: torch.device, cores: int):
    from tensorprep.tasks.codecs.images.decode import decode
    from tensorprep.tasks.core.card import Card
    from tensorprep.tasks.core.geometry.resize import Resize
    from tensorprep.tasks.core.runtime.devices import map_in_order, own_stream
    from tensorprep.tasks.core.runtime.numerics import standard_numerics
    from tensorprep.tasks.models.inputs import image_inputs
    from tensorprep.tasks.models.sharing import SharedModel
    from tensorprep.tasks.models.tuning import tuned
    from tensorprep.tasks.steps.embed.engines import AUTOCAST, Engine

    card = Card("resnet18", "torchvision", "", image_inputs((224,), 0.875, "bilinear", MEAN, STD))
    engine, resize = (
        Engine(card, None, precision, "torch", False, device, None),
        Resize.of(card.inputs),
    )
    engine.model = SharedModel(
        tuned(model, AUTOCAST.get(precision)).to(device), parallel=device.type == "cpu"
    )
    size = 4 if device.type == "cpu" else 128

    def embed(batch: list[Path]) -> Tensor:
        pictures = [resize.picture(*decode(path.read_bytes(), path.name, 768)) for path in batch]
        with own_stream(device):
            return engine(torch.stack(pictures)).float().cpu()

    @standard_numerics()
    def run() -> Tensor:
        batches = (files[at : at + size] for at in range(0, len(files), size))
        return torch.cat([*map_in_order(embed, batches, cores)])

    return run
