"""What is known of a model before it is loaded: its key, and the input that it expects."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import digest
from tensorprep.tasks.models.files import has_averaged_weights, weights_digest

DEFAULT_IMAGE_MODEL = "timm/resnet18.a1_in1k"
DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_SOUND_MODEL = "facebook/wav2vec2-base-960h"
DEFAULT_MODELS = {
    "image": DEFAULT_IMAGE_MODEL,
    "text": DEFAULT_TEXT_MODEL,
    "sound": DEFAULT_SOUND_MODEL,
}
TEXT_LIBRARY = "sentence-transformers"


@dataclass(frozen=True)
class Card:
    name: str  # of a folder, a Hub repository, or a model in timm or torchvision
    library: str
    digest: str
    inputs: dict[str, Any] = field(default_factory=dict)  # see inputs.py
    commit: str | None = None  # on the Hub
    weights: str | None = None  # a file whose weights replace the model's own
    width: int = 0  # of an embedding, if its config says
    files: list[str] | None = None  # those of that commit that the digest covers
    corrections: dict[str, Any] = field(default_factory=dict)  # where it is unlike most models
    is_checked: bool = False  # else it is checked as it is loaded

    def keyed(self, found: str, index: Index) -> Self:
        """With the digest for files that hash to `found`. A usual model has no more in its key."""
        if self.corrections:
            found = digest([found, self.corrections])
        if self.weights:
            path = Path(self.weights)
            is_averaged = self.library == "timm" and has_averaged_weights(path, index)
            found = digest([found, weights_digest(path, index), *["averaged"] * is_averaged])
        return replace(self, digest=found)
