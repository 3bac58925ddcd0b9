"""Put a file's weights into a model: all of them, or it is an error."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from tensorprep.errors import UsageError, some

_WRAPPERS = ("state_dict", "model_state_dict", "model")
_PREFIXES = re.compile(r"^((module|_orig_mod|model)\.)+")  # DDP, torch.compile, Lightning
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")


def load_weights(model: nn.Module, path: str, heads: tuple[str, ...]) -> None:
    """`heads` are the classifier layers, which the model no longer has."""
    dropped = tuple(f"{head}." for head in heads)
    state = {
        _OLD_DENSENET.sub(r"\1\2.", _PREFIXES.sub("", name)): tensor
        for name, tensor in _read(path).items()
    }
    expected = model.state_dict()
    state = {k: v for k, v in state.items() if k in expected or not k.startswith(dropped)}
    missing = [k for k in expected if k not in state and not k.endswith("num_batches_tracked")]
    problems = {
        "lacks": missing,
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
    model.load_state_dict(expected | state)


def _read(path: str) -> Mapping[str, torch.Tensor]:
    remedy = "Save just the weights, with torch.save(model.state_dict(), path)."
    try:
        if path.endswith(".safetensors"):
            return load_file(path)
        content: Any = torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a cut or foreign file raises any of several types
        raise UsageError(
            f"{path} is damaged, or holds code as well as weights. {remedy}"
        ) from error
    if isinstance(content, Mapping):
        content = next((content[k] for k in _WRAPPERS if isinstance(content.get(k), dict)), content)
        if state := {k: v for k, v in content.items() if isinstance(v, torch.Tensor)}:
            return state
    raise UsageError(f"{path} holds no named weights. {remedy}")
