"""Embed a text among the images of a model that has both sides, such as CLIP."""

import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.models.hf.base import quietly, transformers
from tensorprep.tasks.models.pieces import Pieces, Window


def described(model: torch.nn.Module, card: Card, text: str) -> Tensor | None:
    """None if the model has no text side."""
    if not hasattr(whole := getattr(model, "model", None), "get_text_features") or whole is None:
        return None
    try:
        with quietly():
            tokenizer = transformers.AutoTokenizer.from_pretrained(card.name, revision=card.commit)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise UsageError(f"Cannot load the tokenizer of {card.name}: {cause}.") from None
    # transformers makes an empty tokenizer for a folder that has none.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{card.name} has no tokenizer. Save it there with save_pretrained().")
    # SigLIP was trained on padded texts, and CLIP does not look past a text's end.
    length = whole.config.text_config.max_position_embeddings
    pieces = Pieces(
        [text], Window(length, lambda texts: [*map(len, tokenizer(texts, verbose=False).input_ids)])
    )
    tokens = tokenizer(
        pieces.texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    with torch.no_grad():
        output = whole.get_text_features(**tokens)
    vectors: Tensor = output if isinstance(output, Tensor) else output.pooler_output
    return pieces.averaged(vectors.float())[0]
