"""Text models. An export holds its tokenizer, so later runs import no sentence-transformers."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib import metadata

import numpy as np

from tensorprep.storage.keys import Array, Positions, groups_of
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.models.onnx.graph import (
    Graph,
    cached_export,
)
from tensorprep.tasks.models.pieces import Window

_LIBRARIES = ("sentence-transformers", "transformers", "tokenizers")
_BATCH_TOKENS = 512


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

    def embed(self, tokens: list[list[int]], most: int | None) -> Iterator[tuple[Positions, Array]]:
        """Yield the positions and the embeddings of each batch of up to `most` texts.

        Only texts of one length share a batch, so that no result depends on padding.
        """
        for alike in groups_of(np.array([*map(len, tokens)])):
            size = most or max(_BATCH_TOKENS // len(tokens[alike[0]]), 1)
            for rows in np.array_split(alike, -(-len(alike) // size)):
                yield rows, self._graph(np.array([tokens[row] for row in rows], np.int64))


def exported(card: Card, role: dict[str, str], export: Callable[[], Graph]) -> TextGraph:
    """Return the cached export of a text model that is called with `role`, or else `export` it."""
    what = [card.digest, [*map(metadata.version, _LIBRARIES)], *filter(None, [role])]
    graph = cached_export(what, export, tries_again=False)
    return opened(graph, role.get("prompt", ""))


opened = lru_cache(maxsize=2)(TextGraph)
