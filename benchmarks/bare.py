"""The parts of a task that compute, put together with only torch, torchvision, NumPy and Pillow.

A machine with a GPU often has no more than those, so there is no store here, and no Prefect.
"""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader

if not find_spec("blake3"):  # nothing is hashed here
    sys.modules["blake3"] = SimpleNamespace(blake3=None)

from tensorprep.storage.batch import Batch
from tensorprep.storage.tensors import given_statistics
from tensorprep.tasks.codecs.images.decode import decode
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.core.geometry.resize import Resize
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.devices import CPU, Device, choose_device, own_stream
from tensorprep.tasks.core.runtime.machine import usable_cores
from tensorprep.tasks.core.runtime.numerics import standard_numerics
from tensorprep.tasks.core.runtime.threads import map_in_order
from tensorprep.tasks.models.inputs import image_inputs
from tensorprep.tasks.models.sharing import SharedModel
from tensorprep.tasks.models.tuning import tuned
from tensorprep.tasks.steps.embed.engines import Engine
from tensorprep.tasks.steps.embed.run import Embedder
from tensorprep.tasks.steps.normalise.run import Normaliser, within_memory

DEVICE, CORES = choose_device("auto"), usable_cores()
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NO_ROWS = RowInfo(list, *[np.arange(0)] * 3)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Embedding:
    """The operations of `load`, `normalise` and `embed`, on a device."""

    def __init__(self, model: nn.Module, device: Device = DEVICE, precision: str = "fp32") -> None:
        inputs = image_inputs((224,), 0.875, "bilinear", MEAN, STD)
        card = Card("resnet18", "torchvision", str(id(self)), inputs)
        engine = Engine(card, None, precision, "torch", False, device, None)
        model = tuned(model, _DTYPES.get(precision)).to(device)
        engine.model = SharedModel(model, parallel=device == CPU)
        step = SimpleNamespace(name="embed", own_code=None)
        self._embed = Embedder(step, engine, None, 224**2, in_pieces=False)
        stats = given_statistics(**inputs["stats"], images=True)
        scale = Normaliser("normalise", stats, device, fitted=False, from_model=True)
        self._normalise = within_memory("normalise", scale, device)
        self._device, self._resize = device, Resize.of(inputs)

    @standard_numerics()
    def __call__(self, files: list[Path], threads: int = CORES) -> Tensor:
        size = self._embed.batch_size
        batches = (files[at : at + size] for at in range(0, len(files), size))
        return torch.cat([*map_in_order(self._of_batch, batches, threads)])

    def _of_batch(self, files: list[Path]) -> Tensor:
        pictures = [self._resize.picture(*decode(f.read_bytes(), f.name, 768)) for f in files]
        with own_stream(self._device):
            batch = Batch(self._normalise(np.array(pictures), NO_ROWS))
            return self._embed(batch, NO_ROWS).on_cpu().in_torch().values


def by_script(model: nn.Module, folder: Path, device: Device = DEVICE, workers: int = 0) -> Tensor:
    """Embed a folder of classes as the usual script does."""
    recipe = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    photos = torchvision.datasets.ImageFolder(folder, recipe)
    with torch.inference_mode():
        batches = DataLoader(photos, batch_size=32, num_workers=workers)
        return torch.cat([model.to(device)(images.to(device)).cpu() for images, _ in batches])


def worst_cosine(found: Tensor, expected: Tensor) -> float:
    centre = expected.mean(0)  # random weights give all photos much the same embedding
    return float(torch.cosine_similarity(found - centre, expected - centre).min())


def write_photos(folder: Path, count: int) -> list[Path]:
    """Write blobs with grain, in files of about a photo's size."""
    generator, files = np.random.default_rng(0), [folder / f"a/{n:05}.jpg" for n in range(count)]
    files[0].parent.mkdir(parents=True)
    grain = generator.integers(0, 16, (375, 500, 3), np.uint8)
    for path in files:
        blobs = Image.fromarray(generator.integers(0, 240, (6, 8, 3), np.uint8)).resize((500, 375))
        Image.fromarray(np.minimum(blobs, 239) + grain).save(path, quality=90)
    return files


def resnet18() -> nn.Module:
    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval()
    model.fc = nn.Identity()
    return model
