"""timm's models. Their config.json says what they expect, so a plan need not import timm."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorprep.errors import UsageError, suggest
from tensorprep.tasks.models.inputs import image_inputs

if TYPE_CHECKING:
    from torch import nn


def repository(name: str) -> str:
    name = name.removeprefix("timm/")
    if "." in name:
        return f"timm/{name}"
    import timm

    if not timm.is_model_pretrained(name):
        known = suggest(name, timm.list_models())
        raise UsageError(f"timm has no pretrained model '{name}'. {known}")
    config: Any = timm.get_pretrained_cfg(name)
    return str(config.hf_hub_id)


def inputs(config: dict[str, Any]) -> dict[str, Any]:
    expected = config.get("pretrained_cfg", config)
    return image_inputs(
        expected.get("input_size", (3, 224, 224))[1:],
        min(expected.get("crop_pct") or 0.875, 1),
        expected.get("interpolation", "bicubic"),
        expected.get("mean", (0.485, 0.456, 0.406)),
        expected.get("std", (0.229, 0.224, 0.225)),
        squash=expected.get("crop_mode") == "squash",
    )


def build(folder: Path, weights: str | None) -> "nn.Module":
    import timm

    from tensorprep.tasks.models.weights import load_weights

    model: Any = timm.create_model(f"local-dir:{folder}", pretrained=not weights, num_classes=0)
    if weights:
        head = model.pretrained_cfg.get("classifier") or ()
        load_weights(model, weights, heads=(head,) if isinstance(head, str) else tuple(head))
    built: nn.Module = model
    return built
