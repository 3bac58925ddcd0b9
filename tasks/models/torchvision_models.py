"""torchvision's classifiers: `torchvision/resnet50`, or `torchvision/resnet50.imagenet1k_v1`."""

from pathlib import Path
from typing import Any

from torch import nn
from torchvision import models

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import digest
from tensorprep.tasks.models.files import weights_digest
from tensorprep.tasks.models.inputs import crop_share, image_inputs
from tensorprep.tasks.models.weights import download_weights, load_weights

# What torchvision itself passes to these architectures when it loads pretrained weights.
_INCEPTION_OPTIONS = {"transform_input": True, "init_weights": False, "aux_logits": False}


def inputs(name: str) -> dict[str, Any]:
    preset = _lookup(name)[1].transforms()
    crop = crop_share(preset.crop_size[0], preset.resize_size[0])
    return image_inputs(preset.crop_size, crop, preset.interpolation.value, preset.mean, preset.std)


def recipe(name: str) -> dict[str, Any]:
    preset = _lookup(name)[1]
    settings = {"weights": f"{type(preset).__name__}.{preset.name}"}
    return {"library": "torchvision", "settings": settings, "channels": 3}


def model_digest(name: str, index: Index, *, weights: bool) -> str:
    pretrained = weights_digest(_download(name), index) if weights else None
    return digest(["torchvision", _lookup(name)[0], inputs(name), pretrained])


def build(name: str, weights: str | None) -> nn.Module:
    architecture, preset = _lookup(name)
    options: dict[str, Any] = {}
    if architecture in ("googlenet", "inception_v3"):
        options = _INCEPTION_OPTIONS
    elif architecture.startswith("vit_"):
        options = {"image_size": preset.meta["min_size"][0]}
    model: nn.Module = models.get_model(architecture, weights=None, **options)
    kind = nn.Conv2d if architecture.startswith("squeezenet") else nn.Linear
    *_, head = (path for path, module in model.named_modules() if isinstance(module, kind))
    model.set_submodule(head, nn.Identity())
    load_weights(model, weights or str(_download(name)), (head, "aux1", "aux2", "AuxLogits"))
    return model


def _lookup(name: str) -> tuple[str, Any]:
    architecture, _, tag = name.removeprefix("torchvision/").partition(".")
    if architecture not in (known := models.list_models(models)):
        raise UsageError(f"torchvision has no '{architecture}'. {suggest(architecture, known)}")
    presets, tag = models.get_model_weights(architecture).__members__, tag.upper() or "DEFAULT"
    if tag not in presets:
        raise UsageError(f"{architecture} has no weights '{tag}'. {suggest(tag, presets)}")
    return architecture, presets[tag]


def _download(name: str) -> Path:
    return download_weights(_lookup(name)[1].url)
