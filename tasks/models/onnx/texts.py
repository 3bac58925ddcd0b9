"""Text models. An export holds its tokenizer, so later runs import no sentence-transformers."""

from collections.abc import Iterator
from functools import lru_cache
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tensorprep.storage.keys import Positions, groups_of
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.models.loading import build_model
from tensorprep.tasks.models.onnx.graph import (
    ExportError,
    Graph,
    cached_export,
    exporting,
    require_agreement,
    traced,
)
from tensorprep.tasks.models.pieces import Window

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
    """An exported text model with its tokenizer. Nothing in it changes, so threads may share it."""

    def __init__(self, graph: Graph, prompt: str) -> None:
        from tokenizers import Tokenizer

        stored = graph.session(1).get_modelmeta().custom_metadata_map
        self._graph, self._prompt = graph, prompt
        self._truncating, self._whole = (Tokenizer.from_str(stored["tokenizer"]) for _ in range(2))
        self._whole.no_truncation()
        self.window = Window(int(stored["max_tokens"]), self._count)

    def tokenise(self, texts: list[str]) -> list[list[int]]:
        found = self._truncating.encode_batch_fast([self._prompt + text for text in texts])
        return [each.ids for each in found]

    def _count(self, texts: list[str]) -> list[int]:
        return [*map(len, self._whole.encode_batch_fast([self._prompt + text for text in texts]))]

    def embed(
        self, tokens: list[list[int]], most: int | None
    ) -> Iterator[tuple[Positions, Tensor]]:
        """Yield the positions and the embeddings of each batch of up to `most` texts.

        Only texts of one length share a batch, so that no result depends on padding.
        """
        for alike in groups_of(np.array([*map(len, tokens)])):
            size = most or max(_BATCH_TOKENS // len(tokens[alike[0]]), 1)
            for rows in np.array_split(alike, -(-len(alike) // size)):
                yield rows, self._graph(torch.tensor([tokens[row] for row in rows]))


def exported(card: Card, role: dict[str, str]) -> TextGraph:
    """Return a text model's export, checked against the model as it is called with `role`."""
    what = [card.digest, [*map(metadata.version, _LIBRARIES)], *filter(None, [role])]
    graph = cached_export(what, lambda: _export(card, role), tries_again=False)
    return _opened(graph, role.get("prompt", ""))


_opened = lru_cache(maxsize=2)(TextGraph)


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


def _export(card: Card, role: dict[str, str]) -> Graph:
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
        _require_same(_opened(graph, role.get("prompt", "")), whole, role, probes)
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
