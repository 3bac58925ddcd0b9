"""timm's models. Their config.json says what they expect, so a plan need not import timm."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorprep.errors import UsageError, explained, some, suggest
from tensorprep.storage.backend.files import atomic_write, cache_folder
from tensorprep.tasks.models.files import checkpoint
from tensorprep.tasks.models.inputs import image_inputs

if TYPE_CHECKING:
    from torch import nn

_SOURCES = ("url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source")


def download(name: str, revision: str | None, *, weights: bool) -> tuple[str, str | None, Path]:
    """Download a model, and return its full name, its Hub commit if any, and its folder."""
    from tensorprep.tasks.models.hub import NoSuchModelError, hub_folder

    name, missing = name.removeprefix("timm/"), None
    if "." in name:  # nearly all have a repository of this name, which spares importing timm
        try:
            folder = hub_folder(f"timm/{name}", revision, weights=weights)
        except NoSuchModelError as error:
            missing = error
        else:
            return f"timm/{name}", folder.name, folder
    import timm

    if not timm.is_model_pretrained(name):
        known = suggest(name, timm.list_models())
        raise missing or UsageError(f"timm has no pretrained model '{name}'. {known}")
    config: Any = timm.get_pretrained_cfg(name)
    if config.hf_hub_id:
        folder = hub_folder(config.hf_hub_id, revision, weights=weights)
        return config.hf_hub_id, folder.name, folder
    if revision:
        raise UsageError(f"timm keeps '{name}' off the Hub, so it has no `revision`. Remove that.")
    name = f"timm/{config.architecture}.{config.tag}".rstrip(".")
    return name, None, folder_from_url(name, weights=weights)


def folder_from_url(name: str, *, weights: bool) -> Path:
    """Make a folder like those on the Hub, for a model whose config is in timm's code."""
    import timm

    from tensorprep.tasks.models.weights import download_weights

    stated: Any = timm.get_pretrained_cfg(name.removeprefix("timm/"))
    kept = {key: value for key, value in stated.to_dict().items() if key not in _SOURCES}
    config = {"architecture": stated.architecture, "pretrained_cfg": kept}
    folder = cache_folder() / name
    with atomic_write(folder / "config.json") as file:
        file.write(json.dumps(config).encode())
    if weights:
        link, path = folder / "model.pth", download_weights(stated.url)
        with explained(f"write {link}"), suppress(FileExistsError):
            if link.resolve() != path.resolve():
                link.unlink(missing_ok=True)
            link.symlink_to(path.resolve())
    return folder


def is_usual(config: dict[str, Any]) -> bool:
    """Whether `inputs` describes all that timm's transform does for this config."""
    expected = config.get("pretrained_cfg", config)
    channels, height, width = expected.get("input_size", (3, 224, 224))
    return (
        (channels, height) == (3, width)
        and (expected.get("crop_pct") or 1) <= 1
        and expected.get("crop_mode") in (None, "center", "squash")
        and expected.get("interpolation") in (None, "bilinear", "bicubic")
        and not config.get("model_args")
    )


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


def recipe(model: Any) -> dict[str, Any]:
    from timm.data.config import resolve_model_data_config

    settings = json.loads(json.dumps(resolve_model_data_config(model)))  # with lists for tuples
    if takes_grey(model):  # its config may still be that of the RGB model that it was made from
        settings["input_size"][0] = 1
        settings |= {key: [sum(settings[key]) / len(settings[key])] for key in ("mean", "std")}
    return {"library": "timm", "settings": settings, "channels": settings["input_size"][0]}


def takes_grey(model: Any) -> bool:
    with suppress(AttributeError):
        return bool(model.get_submodule(_layers(model, "first_conv")[0]).in_channels == 1)
    return False


def build(folder: Path, weights: str | None) -> "nn.Module":
    import timm

    from tensorprep.tasks.models.weights import load_weights

    model: Any = timm.create_model(f"local-dir:{folder}", pretrained=not weights, num_classes=0)
    if weights:
        load_weights(model, weights, _layers(model, "classifier"), averaged=True)
    else:
        _require_whole(model, folder)
    built: nn.Module = model
    return built


def _require_whole(model: Any, folder: Path) -> None:
    """Raise an error if the file lacks weights, which timm would silently leave random."""
    import timm

    from tensorprep.tasks.models.weights import lacking, read_weights

    path = folder / checkpoint(folder)[0]
    if missing := lacking(model, read_weights(str(path), averaged=True)):
        try:  # it may only have older names for them, which timm knows
            timm.create_model(f"local-dir:{folder}", pretrained=True)
        except RuntimeError as error:
            raise UsageError(
                f"{path} lacks weights for {some(missing, 3)}. Save the model again, or correct "
                "the architecture in its config.json."
            ) from error


def _layers(model: Any, role: str) -> tuple[str, ...]:
    names = model.pretrained_cfg.get(role) or ""
    return (names,) if isinstance(names, str) else tuple(names)
