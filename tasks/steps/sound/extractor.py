"""A speech model's own feature extractor, described so that a plan needs no transformers."""

import json
import os
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np

from tensorprep.errors import UsageError, missing_extra
from tensorprep.storage.index.memo import file_digest
from tensorprep.storage.keys import Array, digest
from tensorprep.tasks.core.form import VARIES
from tensorprep.tasks.core.step import Scope
from tensorprep.tasks.models.files import require_named_folder

_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
_FRAMES_A_SECOND = 100  # of the extractors that state their length in frames


@dataclass(frozen=True)
class Extractor:
    """All that decides a model's features: the class of transformers', and its settings."""

    kind: str
    config: dict[str, Any]
    argument: str  # of the model, which takes the features
    shape: list[int]

    @classmethod
    def of(cls, model: str | Path, revision: str | None, scope: Scope) -> Self:
        """Find one in a folder or on the Hub, where it stays at the first commit seen."""
        name, folder = os.fspath(model), scope.folder / Path(model).expanduser()
        require_named_folder(name, folder)
        files = {n: file_digest(scope.index, folder / n) for n in _FILES if (folder / n).is_file()}
        request = digest(files if folder.is_dir() else [name, revision])
        if known := scope.index.get("extractors", request):
            return cls(**known)
        if not folder.is_dir():
            from tensorprep.tasks.models.hub import hub_folder

            folder = hub_folder(name, revision, weights=False)
        scope.index.put("extractors", {request: asdict(found := cls._in(folder, name))})
        return found

    @property
    def rate(self) -> int:
        return int(self.config["sampling_rate"])

    @property
    def longest(self) -> int | None:
        """The most values of a sound that it hears, if it would cut off the rest."""
        frames = self.config.get("max_length") or 0
        stated = self.config.get("n_samples") or self.config.get("nb_max_samples")
        most: int = stated or frames * self.rate // _FRAMES_A_SECOND
        return most if most and VARIES not in self.shape else None

    def open(self) -> Any:
        """Return the extractor as transformers has it."""
        return getattr(_transformers(), self.kind).from_dict(dict(self.config))

    @classmethod
    def _in(cls, folder: Path, name: str) -> Self:
        transformers = _transformers()
        try:
            loaded = transformers.AutoFeatureExtractor.from_pretrained(
                folder, trust_remote_code=False
            )
            sounds = (np.ones(seconds * loaded.sampling_rate, np.float32) for seconds in (1, 2))
            short, long = (features_of(loaded, sound).shape for sound in sounds)
        except Exception as error:  # each kind of model fails in its own way
            raise UsageError(
                f"{name} has no features of sound ({str(error).strip().splitlines()[0][:200]}). "
                "Choose a speech model, such as openai/whisper-tiny."
            ) from error
        shape = [side if side == other else VARIES for side, other in zip(short, long, strict=True)]
        config = json.loads(loaded.to_json_string())
        return cls(type(loaded).__name__, config, loaded.model_input_names[0], shape)


def features_of(loaded: Any, sound: Array) -> Array:
    """Return the features of one sound, from an extractor that is open."""
    made = loaded(sound, sampling_rate=loaded.sampling_rate, return_tensors="np")
    return np.asarray(made[loaded.model_input_names[0]][0], np.float32)


def _transformers() -> Any:
    if not find_spec("transformers"):
        raise missing_extra("A model's own features", "transformers", "hf")
    import transformers

    return transformers
