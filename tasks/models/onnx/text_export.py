"""Export a text model with its tokenizer, and check that both work as the originals do."""

from typing import Any

import torch
from torch import Tensor, nn

from tensorprep.tasks.core.card import Card
from tensorprep.tasks.models.loading import build_model
from tensorprep.tasks.models.onnx.graph import (
    ExportError,
    Graph,
    exporting,
    require_agreement,
    traced,
)
from tensorprep.tasks.models.onnx.texts import TextGraph, opened

_MOST_TOKENS = 512  # models that read more often change their attention with a text's length
_MOST_BYTES = 2**30  # an export takes several times that in memory
_PROBES = [
    "a cat",
    "a dog",
    "a red",
    " Padded,  UPPER-case\tand\nbroken: 12.5% (e.g. https://example.com)! ",
    "\u00c9cole, cafe\u0301, Stra\u00dfe, \u0130, \u4e2d\u6587, \ufb01 \U0001f642",
    "",
]


class _Unpadded(nn.Module):
    """Wraps a model to take unpadded tokens alone. `example` is what its preprocessing gives."""

    def __init__(self, model: nn.Module, example: dict[str, Any]) -> None:
        super().__init__()
        self.model, self._example = model, example

    def forward(self, tokens: Tensor) -> Any:
        features = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if "token_type_ids" in self._example:
            features["token_type_ids"] = torch.zeros_like(tokens)
        return self.model(self._example | features)["sentence_embedding"]


def export(card: Card, role: dict[str, str]) -> Graph:
    whole: Any = build_model(card)
    model, limit = whole.model, whole.max_tokens
    if not 0 < limit <= _MOST_TOKENS or sum(p.nbytes for p in model.parameters()) > _MOST_BYTES:
        raise ExportError("it is too large")
    with exporting():
        example = dict(model.preprocess(_PROBES[2:4]))
        module, axes = _Unpadded(model, example).eval(), {0: "rows", 1: "tokens"}
        content = traced(module, example["input_ids"], "tokens", axes)
        graph = Graph(content + _with_tokenizer(model.tokenizer, limit))
        specials = " ".join(model.tokenizer.all_special_tokens)
        probes = [*_PROBES, specials, "a dog and a cat " * limit]
        _require_same(opened(graph, role.get("prompt", "")), whole, role, probes)
    return graph


def _with_tokenizer(original: Any, limit: int) -> bytes:
    """Return bytes that add the tokenizer to an ONNX file's metadata when they are appended.

    Two protocol buffers in a row read as one.
    """
    import onnx
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(original.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit, direction=original.truncation_side)
    addition = onnx.ModelProto()
    onnx.helper.set_model_props(
        addition, {"tokenizer": tokenizer.to_str(), "max_tokens": str(limit)}
    )
    return bytes(addition.SerializeToString())


def _require_same(graph: TextGraph, whole: Any, role: dict[str, str], probes: list[str]) -> None:
    tokens = graph.tokenise(probes)
    theirs = [whole.model.preprocess([probe], **role)["input_ids"][0].tolist() for probe in probes]
    if tokens != theirs or not all(tokens):
        raise ExportError("its tokenizer does not work alone")
    for rows, embeddings in graph.embed(tokens, None):
        require_agreement(embeddings, whole([probes[row] for row in rows], **role))
