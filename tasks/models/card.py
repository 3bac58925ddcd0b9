"""Identify a model and the input that it expects. The index spares doing so twice."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.storage.index import Index
from tensorprep.storage.keys import digest
from tensorprep.tasks.models import timm_models
from tensorprep.tasks.models.files import folder_digest, hub_folder, read_config, weights_digest

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


@dataclass(frozen=True)
class Card:
    name: str  # of a folder, a Hub repository or a torchvision model
    library: str
    digest: str
    inputs: dict[str, Any] = field(default_factory=dict)  # size, crop, squash, filter and stats
    commit: str | None = None  # on the Hub
    weights: str | None = None  # a file whose weights replace the model's own
    width: int = 0  # of an embedding, if its config says


def describe(
    name: str, weights: Path | None, revision: str | None, *, base: Path, index: Index
) -> Card:
    path = base / Path(name).expanduser()
    if path.is_file() and (path.parent / "config.json").exists() and weights is None:
        path, weights = path.parent, path
    elif name.endswith(_WEIGHTS_SUFFIXES) and not path.is_dir():
        raise UsageError(
            f"{path} {'holds weights but no architecture' if path.exists() else 'does not exist'}. "
            f"In a pipeline file, name both: embed: {{model: timm/resnet18, weights: {name}}}"
        )
    own_weights = weights is None
    if path.is_dir():
        found = folder_digest(path, index, weights=own_weights)
        card = _remembered(index, found, lambda: _folder_card(path, found))
        card = replace(card, name=str(path.resolve()))
    elif name.startswith((".", "/", "~")):
        raise UsageError(f"The model folder {path} does not exist. Check the path.")
    else:
        request = digest([name, revision, own_weights])
        card = _remembered(index, request, lambda: _named_card(name, revision, own_weights, index))
    if weights is None:
        return card
    weights = base / weights.expanduser()
    if not weights.is_file():
        raise UsageError(f"The weights file {weights} does not exist. Check the path.")
    both = digest([card.digest, weights_digest(weights, index)])
    return replace(card, digest=both, weights=str(weights))


def _remembered(index: Index, request: str, make: Callable[[], Card]) -> Card:
    if known := index.get("models", request):
        return Card(**known)
    card = make()
    index.put("models", {request: asdict(card)})
    return card


def _named_card(name: str, revision: str | None, weights: bool, index: Index) -> Card:
    if name.startswith("torchvision/"):
        from tensorprep.tasks.models import torchvision_models

        found = torchvision_models.model_digest(name, index, weights=weights)
        return Card(name, "torchvision", found, torchvision_models.inputs(name))
    if "/" not in name or name.startswith("timm/"):
        name = timm_models.repository(name)
    folder = hub_folder(name, revision, weights=weights)
    card = _folder_card(folder, folder_digest(folder, index, weights=weights))
    return replace(card, name=name, commit=folder.name)


def _folder_card(folder: Path, found: str) -> Card:
    config = read_config(folder)
    widths = (
        config.get("num_features"),
        config.get("hidden_size"),
        *config.get("hidden_sizes", ())[-1:],
    )
    card = partial(Card, str(folder), width=next(filter(None, widths), 0), digest=found)
    if "architecture" in config:
        return card("timm", inputs=timm_models.inputs(config))
    if (folder / "preprocessor_config.json").exists():
        from tensorprep.tasks.models import transformers_models

        return card("transformers", inputs=transformers_models.inputs(folder))
    return card("sentence-transformers")
