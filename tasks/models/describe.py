"""Make the card of a named model, and check the model. The index spares doing so twice."""

from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

from tensorprep.errors import UsageError
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.models import timm_models
from tensorprep.tasks.models.card import DEFAULT_MODELS, TEXT_LIBRARY, keyed
from tensorprep.tasks.models.files import (
    folder_digest,
    is_timm,
    model_files,
    read_config,
    read_json,
    require_named_folder,
)

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


class WrongKindError(UsageError):
    """The model takes another kind of input, as a text model that is given images."""


def describe(
    name: str, weights: Path | None, revision: str | None, *, takes: str, base: Path, index: Index
) -> Card:
    """Return the card of a model, given as a folder or a name. Download it if need be."""
    path = base / Path(name).expanduser()
    if path.is_file() and (path.parent / "config.json").exists() and weights is None:
        path, weights = path.parent, path
    elif name.endswith(_WEIGHTS_SUFFIXES) and not path.is_dir():
        raise UsageError(
            f"{path} {'holds weights but no architecture' if path.exists() else 'does not exist'}. "
            f"In a pipeline file, name both: embed: {{model: timm/resnet18, weights: {name}}}"
        )
    require_named_folder(name, path)
    if weights and not (weights := base / weights.expanduser()).is_file():
        raise UsageError(f"The weights file {weights} does not exist. Check the path.")
    describer = _Describer(name, str(weights) if weights else None, takes, index)
    card = describer.of_folder(path.resolve()) if path.is_dir() else describer.of_name(revision)
    return keyed(card, card.digest, index)


class _Describer:
    """Makes and remembers cards. Their digests leave out `weights`, so one card serves for any."""

    def __init__(self, name: str, weights: str | None, takes: str, index: Index) -> None:
        self._name, self._weights, self._takes, self._index = name, weights, takes, index
        self._text = takes == "text"

    def of_folder(self, folder: Path) -> Card:
        self._library(folder)
        found = folder_digest(folder, self._files(folder), self._index)
        card = self._recall(found) or self._remember(found, self._checked(self._stated(folder)))
        return replace(card, name=str(folder))

    def of_name(self, revision: str | None) -> Card:
        request = digest([self._name, revision, not self._weights])
        if card := self._recall(request):
            return card
        # The commit outlasts the card, which an upgrade makes anew.
        pinned = self._index.get("commits", request) or self._index.get("models", request) or {}
        card = self._download(pinned.get("commit") or revision)
        self._index.put("commits", {request: {"commit": card.commit}})
        return self._remember(request, card)

    def _download(self, revision: str | None) -> Card:
        name, own_weights = self._name, not self._weights
        if name.startswith("torchvision/"):
            from tensorprep.tasks.models import torchvision_models

            self._require_kind("torchvision")
            found = torchvision_models.model_digest(name, self._index, weights=own_weights)
            inputs = torchvision_models.inputs(name)
            return Card(name, "torchvision", found, inputs, weights=self._weights)
        from tensorprep.tasks.models.hub import hub_folder

        if "/" not in name or name.startswith("timm/"):
            name, commit, folder = timm_models.download(name, revision, weights=own_weights)
        else:
            folder = hub_folder(name, revision, weights=own_weights)
            commit = folder.name
        card = replace(self._stated(folder), name=name, commit=commit, files=self._files(folder))
        # Importing timm takes seconds, which a run from a cached ONNX export does without.
        if name.startswith("timm/") and timm_models.is_usual(read_config(folder)):
            return card
        return self._checked(card)

    def _stated(self, folder: Path) -> Card:
        """Make a card from a model's config alone, without loading the model."""
        config, library, inputs = read_config(folder), self._library(folder), {}
        if library == "timm":
            inputs = timm_models.inputs(config)
        elif self._takes == "sound":
            inputs = {"rate": _sampling_rate(folder)}
        elif library == "transformers":
            from tensorprep.tasks.models.hf import vision

            inputs = vision.inputs(folder)
        widths = (
            config.get("num_features"),
            config.get("hidden_size"),
            config.get("d_model"),
            *config.get("hidden_sizes", ())[-1:],
        )
        found = folder_digest(folder, self._files(folder), self._index)
        width = next(filter(None, widths), 0)
        return Card(str(folder), library, found, inputs, weights=self._weights, width=width)

    def _checked(self, card: Card) -> Card:
        from tensorprep.tasks.models.loading import corrections_for

        corrections = corrections_for(keyed(card, card.digest, self._index))
        inputs = corrections.get("inputs", card.inputs)
        return replace(card, inputs=inputs, corrections=corrections, is_checked=not self._weights)

    def _library(self, folder: Path) -> str:
        if is_timm(read_config(folder)):
            return self._require_kind("timm")
        if _sampling_rate(folder):
            return self._require_kind("transformers", "sound")
        # Beside a tokenizer, as CLIP has it, an image processor leaves the choice to the source.
        is_nested = "image_processor" in read_json(folder / "processor_config.json")
        takes_images = (folder / "preprocessor_config.json").exists() or (
            is_nested and not self._text
        )
        if takes_images:
            return self._require_kind("transformers")
        return self._require_kind(TEXT_LIBRARY, "text")

    def _require_kind(self, library: str, takes: str = "image") -> str:
        if takes != self._takes:
            kind = "an image" if self._takes == "image" else f"a {self._takes}"
            raise WrongKindError(
                f"{self._name} is not {kind} model. Try {DEFAULT_MODELS[self._takes]}."
            )
        return library

    def _files(self, folder: Path) -> list[str]:
        return model_files(folder, weights=not self._weights, text=self._text)

    def _place(self, request: str) -> str:
        return digest([request, self._takes if self._takes == "sound" else self._text])

    def _recall(self, request: str) -> Card | None:
        known = self._index.get("cards", self._place(request))
        # What a check found holds for the library that it was made with.
        if known and known["version"] == _version(known["card"]["library"]):
            return replace(Card(**known["card"]), weights=self._weights)
        return None

    def _remember(self, request: str, card: Card) -> Card:
        known = {"card": asdict(card), "version": _version(card.library)}
        self._index.put("cards", {self._place(request): known})
        return card


def _sampling_rate(folder: Path) -> int | None:
    nested = read_json(folder / "processor_config.json").get("feature_extractor")
    rate: int | None = (nested or read_json(folder / "preprocessor_config.json")).get(
        "sampling_rate"
    )
    return rate


def _version(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None
