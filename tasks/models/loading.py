"""Build the model that a card names, once for each process and device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

from tensorprep.errors import TensorprepError, UsageError
from tensorprep.storage.index import Index
from tensorprep.storage.keys import digest
from tensorprep.tasks.models import timm_models
from tensorprep.tasks.models.card import Card
from tensorprep.tasks.models.files import folder_digest, hub_folder, weights_digest

_MODELS_KEPT = 4
_loaded: dict[tuple[str, torch.device], nn.Module] = {}

# Held by all that draws from torch's one global generator, or counts on it.
generator_lock = threading.RLock()


def load_model(card: Card, device: torch.device) -> nn.Module:
    with _own_draws():
        model = _loaded.pop((card.digest, device), None)
        if model is None:
            model = _tune(build_model(card), card).to(device)
        _loaded[card.digest, device] = model
        if len(_loaded) > _MODELS_KEPT:
            del _loaded[next(iter(_loaded))]
        return model


def build_model(card: Card) -> nn.Module:
    """A new one, as its makers wrote it."""
    with _own_draws():
        return _build_checked(card).float().eval()


@contextmanager
def _own_draws() -> Iterator[None]:
    """Building a model draws random numbers, which must not shift the caller's seeded stream."""
    with generator_lock, torch.random.fork_rng(devices=[]):
        yield


def _build_checked(card: Card) -> nn.Module:
    forgetful, own_weights = Index(None), card.weights is None
    if card.library == "torchvision":
        from tensorprep.tasks.models import torchvision_models

        model = torchvision_models.build(card.name, card.weights)
        found = torchvision_models.model_digest(card.name, forgetful, weights=own_weights)
    else:
        folder = Path(card.name)
        if card.commit:
            folder = hub_folder(card.name, card.commit, weights=own_weights)
        model = _build_from_folder(card, folder)
        found = folder_digest(folder, forgetful, weights=own_weights)
    if card.weights:
        found = digest([found, weights_digest(Path(card.weights), forgetful)])
    # Hashed after loading, so that other weights can never be stored under this key.
    if found != card.digest:
        raise TensorprepError(
            f"The files of {card.weights or card.name} have changed since tensorprep looked at "
            "them. Run again. If they are a download, delete them first."
        )
    return model


def _build_from_folder(card: Card, folder: Path) -> nn.Module:
    if card.library == "timm":
        return timm_models.build(folder, card.weights)
    if card.weights:
        raise UsageError(
            "`weights:` works with timm and torchvision models. Save this one with "
            "save_pretrained(), and give `model:` that folder."
        )
    if card.library == "sentence-transformers":
        from tensorprep.tasks.models.text_models import TextModel

        return TextModel(folder)
    from tensorprep.tasks.models import transformers_models

    return transformers_models.build(folder)


def _tune(model: nn.Module, card: Card) -> nn.Module:
    """Fold batch norm into the convolutions, and lay their weights out channels-last."""
    if any(type(module) is nn.BatchNorm2d for module in model.modules()):
        from torch.fx.experimental.optimization import fuse

        with suppress(Exception), torch.no_grad():  # not every model can be traced
            folded = fuse(model) if card.library != "transformers" else model
            probe = torch.randn(1, 3, 64, 64)
            if torch.allclose(folded(probe), model(probe), rtol=1e-3, atol=1e-3):
                model = folded
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    return model
