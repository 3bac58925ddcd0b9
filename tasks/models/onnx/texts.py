"""Text models. An export holds its tokenizer, so later runs import no sentence-transformers."""

from collections.abc import Iterator
from functools import lru_cache
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tensorprep.storage.keys import Positions, groups_of
from tensorprep.tasks.models.card import Card
from tensorprep.tasks.models.loading import build_model
from tensorprep.tasks.models.onnx.exports import (
    ExportError,
    cached_export,
    exporting,
    require_agreement,
    traced,
)
from tensorprep.tasks.models.onnx.graph import Graph

_LIBRARIES = ("sentence-transformers", "transformers", "tokenizers")
_MOST_TOKENS = 512  # models that read more often change their attention with a text's length
_MOST_BYTES = 2**30  # an export takes several times that in memory
_BATCH_TOKENS = 512
_PROBES = [
    "a cat",
    "a dog",
    "a red",
    " Padded,  UPPER-case\tand\nbroken: 12.5% (e.g. https://example.com)! ",
    "\u00c9cole, cafe\u0301, Stra\u00dfe, \u0130, \u4e2d\u6587, \ufb01 \U0001f642",
    "",
]


class TextGraph:
    def __init__(self, graph: Graph) -> None:
        from tokenizers import Tokenizer

        self._graph, own = graph, graph.session(1).get_modelmeta().custom_metadata_map
        self._tokenizer = Tokenizer.from_str(own["tokenizer"])
        self.max_tokens = int(own["max_tokens"])

    def tokenise(self, texts: list[str]) -> tuple[list[list[int]], int]:
        """With the number of texts that were cut."""
        found = self._tokenizer.encode_batch(texts)
        return [each.ids for each in found], sum(bool(each.overflowing) for each in found)

    def embed(
        self, tokens: list[list[int]], most: int | None
    ) -> Iterator[tuple[Positions, Tensor]]:
        """Only texts of one length share a batch, so that there is no padding to depend on."""
        for alike in groups_of(np.array([*map(len, tokens)])):
            size = most or max(_BATCH_TOKENS // len(tokens[alike[0]]), 1)
            for rows in np.array_split(alike, -(-len(alike) // size)):
                yield rows, self._graph(torch.tensor([tokens[row] for row in rows]))


def exported(card: Card) -> TextGraph:
    versions = [*map(metadata.version, _LIBRARIES)]
    return _opened(cached_export([card.digest, versions], lambda: _export(card), tries_again=False))


_opened = lru_cache(maxsize=2)(TextGraph)


class _Unpadded(nn.Module):
    """`example` is what the model's own preprocessing gives."""

    def __init__(self, model: nn.Module, example: dict[str, Any]) -> None:
        super().__init__()
        self.model, self._example = model, example

    def forward(self, tokens: Tensor) -> Any:
        features = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if "token_type_ids" in self._example:
            features["token_type_ids"] = torch.zeros_like(tokens)
        return self.model(self._example | features)["sentence_embedding"]


def _export(card: Card) -> Graph:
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
        _require_same(_opened(graph), whole, [*_PROBES, specials, "a dog and a cat " * limit])
    return graph


def _with_tokenizer(own: Any, limit: int) -> bytes:
    """To be appended: two protocol buffers in a row read as one."""
    import onnx
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(own.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit, direction=own.truncation_side)
    addition = onnx.ModelProto()
    onnx.helper.set_model_props(
        addition, {"tokenizer": tokenizer.to_str(), "max_tokens": str(limit)}
    )
    return bytes(addition.SerializeToString())


def _require_same(graph: TextGraph, whole: Any, probes: list[str]) -> None:
    tokens = graph.tokenise(probes)[0]
    theirs = [whole.model.preprocess([probe])["input_ids"][0].tolist() for probe in probes]
    if tokens != theirs or not all(tokens):
        raise ExportError("its tokenizer does not work alone")
    for rows, embeddings in graph.embed(tokens, None):
        require_agreement(embeddings, whole([probes[row] for row in rows]))
