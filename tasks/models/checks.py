"""Try a model on probes: does it get what its library would give it, and does it repeat?"""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tensorprep.errors import UsageError
from tensorprep.storage.tensors import dtype_name
from tensorprep.tasks.core.geometry.resize import Resize
from tensorprep.tasks.core.runtime.numerics import standard_numerics
from tensorprep.tasks.models.inputs import side_or_pair
from tensorprep.tasks.models.processors import PIXELS, Outputs, Processor, pack

# Heights and widths, in multiples of the model's: its own, a large wide one and a small tall one.
_SCALES = ((1, 1), (1.33, 1.91), (0.83, 0.57))
_DETAIL = 24  # blobs along a side: enough to show a small shift, too few for rounding to matter
_LEVELS_APART = 1.0  # of 255, on average; two libraries' resizing differs by a third of that
TEXT_PROBE = ["A probe.", "Another probe, with some more words in it."]


@standard_numerics()
def fitting_inputs(name: str, stated: dict[str, Any], recipe: dict[str, Any]) -> dict[str, Any]:
    """Correct a model's `stated` inputs until they give what its library's processor gives."""
    if recipe["channels"] not in (1, 3):  # such rows come from arrays, and no processor applies
        return stated
    resize, processor = Resize.of(stated), Processor(recipe, stated["size"])
    probes = [_probe(resize.height * down, resize.width * across) for down, across in _SCALES]
    outputs = [*map(processor, probes)]
    if any(
        not torch.equal(pack(a), pack(processor(b))) for a, b in zip(outputs, probes, strict=True)
    ):
        raise UsageError(
            f"The processor of {name} is random. Save it with its evaluation settings."
        )
    if not all(_is_picture(processor, output) for output in outputs):
        return _packed_inputs(name, recipe, outputs)

    inputs, pictures = dict(stated), [*map(processor.picture, outputs)]
    if not _same_stats(stated["stats"], processor.stats):
        inputs["stats"] = processor.stats
    if processor.is_bgr or outputs[0][PIXELS].shape[1] == 1:
        inputs["channels"] = "bgr" if processor.is_bgr else "grey"
    if recipe["channels"] == 1:
        probes = [probe.convert("L").convert("RGB") for probe in probes]
    ours = (torch.tensor(resize.picture(probe, probe.size)) for probe in probes)
    if not all(map(_same_picture, ours, pictures)):
        inputs |= {"processor": recipe, "size": side_or_pair(pictures[0].shape[1:])}
        if len({picture.shape for picture in pictures}) > 1:
            inputs["any_size"] = True
    return inputs


def require_repeatable(name: str, model: nn.Module, probe: Tensor | list[str]) -> None:
    """Raise an error if a model gives two results for one input.

    It may draw random numbers, so the caller has to set the global generator aside.
    """
    with torch.no_grad():
        first = model(probe)
        is_steady = torch.allclose(first, model(probe), rtol=1e-4, atol=1e-6, equal_nan=True)
    if not is_steady:
        raise UsageError(
            f"{name} gives another result each time for the same input, even in eval mode, so it "
            "cannot be cached. Choose another model, or turn its randomness off in its config."
        )


def image_probe(inputs: dict[str, Any], recipe: dict[str, Any], size: Any = None) -> Tensor:
    """Return a batch of one made-up image, in the form that the model takes."""
    if "packed" in inputs:
        return pack(Processor(recipe)(_probe(224, 320)))[None]
    resize = Resize.of(inputs | {"size": size or inputs["size"]})
    return torch.rand(1, recipe["channels"], resize.height, resize.width)


def _probe(height: float, width: float) -> Image.Image:
    blobs = np.random.RandomState(0).randint(0, 256, (_DETAIL, _DETAIL, 3)).astype(np.uint8)
    size = max(round(width), 1), max(round(height), 1)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BILINEAR)


def _is_picture(processor: Processor, outputs: Outputs) -> bool:
    """Whether a processor's outputs are just an image, which uint8 pixels can stand for."""
    values, mask = outputs.get(PIXELS), outputs.get("pixel_mask")
    if values is None or values.shape[:-2] not in ((1, 1), (1, 3)):
        return False
    if mask is not None and not mask.all():
        return False
    mean, std = (torch.tensor(part).view(-1, 1, 1) for part in processor.stats.values())
    levels = ((values[0].flip(0) if processor.is_bgr else values[0]) * std + mean) * 255
    return bool((levels - processor.picture(outputs)).abs().mean() < _LEVELS_APART)


def _packed_inputs(name: str, recipe: dict[str, Any], outputs: list[Outputs]) -> dict[str, Any]:
    forms, *others = (
        {key: {"shape": list(v.shape[1:]), "dtype": dtype_name(v)} for key, v in output.items()}
        for output in outputs
    )
    if any(other != forms for other in others) or any(len(v) != 1 for v in outputs[0].values()):
        raise UsageError(
            f"The processor of {name} gives each image another shape, and a column has only one. "
            "Choose another model."
        )
    return {"processor": recipe, "packed": forms, "stats": {"mean": [0.0], "std": [1.0]}}


def _same_stats(one: dict[str, list[float]], other: dict[str, list[float]]) -> bool:
    return len(one["mean"]) <= len(other["mean"]) and all(
        np.allclose(one[part], other[part], rtol=1e-3, atol=1e-4) for part in ("mean", "std")
    )


def _same_picture(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool((one.float() - other).abs().mean() < _LEVELS_APART)
