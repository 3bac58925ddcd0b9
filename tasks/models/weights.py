"""Put a file's weights into a model: all of them, or it is an error."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from tensorprep.errors import TransientError, UsageError, some
from tensorprep.tasks.models.files import AVERAGED

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_PREFIXES = re.compile(r"^((module|_orig_mod|model)\.)+")  # DDP, torch.compile, Lightning
# Names in torchvision's own downloads, from before it rewrote DenseNet and ViT.
_OLD_NAMES = {
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",
    r"(encoder_layer_\d+\.mlp)\.linear_1\.": r"\1.0.",
    r"(encoder_layer_\d+\.mlp)\.linear_2\.": r"\1.3.",
}


def load_weights(
    model: nn.Module, path: str, heads: tuple[str, ...], *, averaged: bool = False
) -> None:
    """Load a file's weights into a model, leaving out those of the dropped classifier `heads`."""
    dropped, expected = tuple(f"{head}." for head in heads), model.state_dict()
    state = read_weights(path, averaged=averaged)
    state = {k: v for k, v in state.items() if k in expected or not k.startswith(dropped)}
    problems = {
        "lacks": lacking(model, state),
        "has unknown weights": [key for key in state if key not in expected],
        "has other shapes for": [
            key for key in state if key in expected and state[key].shape != expected[key].shape
        ],
    }
    for problem, keys in problems.items():
        if keys:
            raise UsageError(
                f"{path} does not fit the model: it {problem} {some(keys, 3)}. "
                "Set `model:` to the architecture that these weights were trained in."
            )
    expected.update(state)  # in place, since some layers ask it for their version
    model.load_state_dict(expected)


def lacking(model: nn.Module, state: Mapping[str, torch.Tensor]) -> list[str]:
    names = (name for name in model.state_dict() if not name.endswith("num_batches_tracked"))
    return [name for name in names if name not in state]


def read_weights(path: str, *, averaged: bool) -> dict[str, torch.Tensor]:
    """Read a file's state dict. With `averaged`, prefer a checkpoint's moving average."""
    remedy = "Save just the weights, with torch.save(model.state_dict(), path)."
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # a training script's flags
            is_safetensors = path.endswith(".safetensors")
            content: Any = (
                load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
            )
    except Exception as error:  # a cut or foreign file raises any of several types
        raise UsageError(
            f"{path} is damaged, or holds code as well as weights. {remedy}"
        ) from error
    if isinstance(content, Mapping):
        parts = (*AVERAGED, *_WRAPPERS) if averaged else _WRAPPERS
        content = next((content[k] for k in parts if isinstance(content.get(k), dict)), content)
        if state := {_renamed(k): v for k, v in content.items() if isinstance(v, torch.Tensor)}:
            return state
    raise UsageError(f"{path} holds no named weights. {remedy}")


def download_weights(url: str) -> Path:
    """Download weights into torch's cache, where timm and torchvision look too."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            checksum = re.search(r"-([a-f0-9]{8,})\.", path.name)
            torch.hub.download_url_to_file(url, str(path), checksum[1] if checksum else None)
        except (OSError, RuntimeError) as error:
            raise TransientError(
                f"Cannot download {url}: {error}. Check the network, or put that file at {path}."
            ) from error
    return path


def _renamed(name: str) -> str:
    for old, new in _OLD_NAMES.items():
        name = re.sub(old, new, name)
    return _PREFIXES.sub("", name)
