"""The default models, and the key in a model's card."""

from dataclasses import replace
from pathlib import Path

from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.card import Card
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


def keyed(card: Card, found: str, index: Index) -> Card:
    """Return the card with its digest, given that the model's files hash to `found`."""
    if card.corrections:
        found = digest([found, card.corrections])
    if card.weights:
        path = Path(card.weights)
        is_averaged = card.library == "timm" and has_averaged_weights(path, index)
        found = digest([found, weights_digest(path, index), *["averaged"] * is_averaged])
    return replace(card, digest=found)
