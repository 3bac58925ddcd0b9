"""Build the model that a card names, once for each process and device."""

import copy
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tensorprep.errors import TensorprepError, UsageError, some
from tensorprep.storage.index.database import Index
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.runtime.numerics import generator_lock, standard_numerics
from tensorprep.tasks.models import checks, timm_models
from tensorprep.tasks.models.card import TEXT_LIBRARY, keyed
from tensorprep.tasks.models.files import folder_digest, model_files, read_config
from tensorprep.tasks.models.sharing import SharedModel
from tensorprep.tasks.models.tuning import tuned

_MODELS_KEPT = 4
_loaded: dict[tuple[str, Device, torch.dtype | None, bool], SharedModel] = {}
_copies: dict[tuple[str, Device], tuple[Hashable, SharedModel]] = {}


def load_model(
    card: Card, device: Device, autocast: torch.dtype | None = None, *, fp32_stem: bool = False
) -> SharedModel:
    with _own_draws():
        shared = _loaded.pop(place := (card.digest, device, autocast, fp32_stem), None)
        if shared is None:
            folds = card.library != "transformers"
            model = tuned(build_model(card), autocast, folds=folds, fp32_stem=fp32_stem).to(device)
            # An accelerator gains nothing from two batches at once, and a tokenizer is large.
            parallel = device.type == "cpu" and card.library != TEXT_LIBRARY
            shared = SharedModel(model, parallel=parallel)
        _loaded[place] = shared
        if len(_loaded) > _MODELS_KEPT:
            del _loaded[next(iter(_loaded))]
        return shared


def copied_module(network: nn.Module, device: Device, step: str, run: Hashable) -> SharedModel:
    """Copy a user's module to the device, once in each run. The original is left as it is."""
    with generator_lock:
        kept = _copies.pop(place := (step, device), None)
        if kept is None or kept[0] != run:
            del kept  # frees the device's memory first
            kept = run, SharedModel(copy.deepcopy(network).eval().to(device), parallel=False)
        _copies[place] = kept
        if len(_copies) > _MODELS_KEPT:
            del _copies[next(iter(_copies))]
        return kept[1]


def build_model(card: Card) -> nn.Module:
    """Build a new instance of a card's model, on the CPU and without any tuning."""
    with _own_draws(), _blamed(card):
        model, folder = _build(card)
        if not card.is_checked and (found := _check(card, model, folder)) != card.corrections:
            raise TensorprepError(
                f"{card.name} needs other {some(found | card.corrections)} than this version was "
                "made with. Run the pipeline again, and use the version that it gives."
            )
        return model


def corrections_for(card: Card) -> dict[str, Any]:
    """Check a model, and return how it must be treated unlike most. Raise if it is unusable."""
    with _own_draws(), _blamed(card):
        return _check(card, *_build(card))


@contextmanager
def _own_draws() -> Iterator[None]:
    """Keep the random numbers that building a model draws out of the caller's seeded stream."""
    with generator_lock, torch.random.fork_rng(devices=[]), standard_numerics():
        yield


@contextmanager
def _blamed(card: Card) -> Iterator[None]:
    try:
        yield
    except (TensorprepError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own for a model that is amiss
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UsageError(
            f"Cannot use the model {card.name}: {cause}. Check its files, or choose another."
        ) from error


def _build(card: Card) -> tuple[nn.Module, Path]:
    forgetful, own_weights = Index(None), card.weights is None
    if card.library == "torchvision":
        from tensorprep.tasks.models import torchvision_models

        model, folder = torchvision_models.build(card.name, card.weights), Path()
        found = torchvision_models.model_digest(card.name, forgetful, weights=own_weights)
    else:
        model = _build_from_folder(card, folder := _folder(card))
        names = card.files if card.commit else None  # a cache may have gained others since
        if names is None:
            names = model_files(folder, weights=own_weights, text=card.library == TEXT_LIBRARY)
        found = folder_digest(folder, names, forgetful)
    # Hashed after loading, so that other weights can never be stored under this key.
    if keyed(card, found, forgetful).digest != card.digest:
        raise TensorprepError(
            f"The files of {card.weights or card.name} have changed since tensorprep looked at "
            "them. Run again. If they are a download, delete them first."
        )
    return model.float().eval(), folder


def _folder(card: Card) -> Path:
    if Path(card.name).is_absolute():
        return Path(card.name)
    if not card.commit:
        return timm_models.folder_from_url(card.name, weights=not card.weights)
    from tensorprep.tasks.models.hub import hub_files, hub_folder

    if card.files is None:
        return hub_folder(card.name, card.commit, weights=not card.weights)
    config = ["config.json"] if card.library == "timm" else []
    return hub_files(card.name, card.commit, config + card.files)


def _build_from_folder(card: Card, folder: Path) -> nn.Module:
    if card.library == "timm":
        return timm_models.build(folder, card.weights)
    if card.weights:
        raise UsageError(
            "`weights:` works with timm and torchvision models. Save this one with "
            "save_pretrained(), and give `model:` that folder."
        )
    if card.library == TEXT_LIBRARY:
        from tensorprep.tasks.models.hf.text import TextModel

        return TextModel(folder)
    if "rate" in card.inputs:
        from tensorprep.tasks.models.hf.sound import SoundFeatures

        return SoundFeatures(folder)
    from tensorprep.tasks.models.hf.vision import Features

    return Features(folder, card.inputs.get("packed"))


def _check(card: Card, model: Any, folder: Path) -> dict[str, Any]:
    if card.library == TEXT_LIBRARY:
        model.require_whole(folder)
        checks.require_repeatable(card.name, model, checks.TEXT_PROBE)
        return {}
    if "rate" in card.inputs:
        checks.require_repeatable(card.name, model, torch.arange(4000.0).sin()[None])
        return {}
    corrections: dict[str, Any] = {}
    if card.library == "torchvision":
        from tensorprep.tasks.models import torchvision_models

        stated, recipe = card.inputs, torchvision_models.recipe(card.name)
    elif card.library == "timm":
        stated, recipe = timm_models.inputs(read_config(folder)), timm_models.recipe(model)
    else:
        from tensorprep.tasks.models.hf import vision

        stated, recipe = vision.inputs(folder), vision.recipe(folder)
    if (inputs := checks.fitting_inputs(card.name, stated, recipe)) != stated:
        corrections["inputs"] = inputs
    if "packed" in inputs:
        model.packed = inputs["packed"]
    try:
        checks.require_repeatable(card.name, model, checks.image_probe(inputs, recipe))
    except (ValueError, RuntimeError):
        # A processor may be saved with another size than the model's, which `size:` makes up for.
        if card.library != "transformers" or not (size := read_config(folder).get("image_size")):
            raise
        checks.require_repeatable(card.name, model, checks.image_probe(inputs, recipe, size))
    return corrections | (model.corrections if card.library == "transformers" else {})
