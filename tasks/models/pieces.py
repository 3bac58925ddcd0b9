"""Cut texts into pieces that a model reads whole, and average the pieces' embeddings."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array
from tensorprep.storage.tensors import Dense, to_numbers

_WORD_START = re.compile(r"(?<=\s)\S")
_UNIT_TOLERANCE = 0.02  # wide enough for bf16


class Window(NamedTuple):
    """How much a model reads at once. `measure` counts with the prompt and the special tokens."""

    tokens: float
    measure: Callable[[list[str]], list[int]]

    def cuts_any(self, texts: list[str]) -> bool:
        return bool(texts) and max(self.measure(texts)) > self.tokens


class Pieces:
    """Some texts, cut into pieces that fit a model's `window`.

    A text that is too long is halved between words, and so are its halves. Without a window, each
    text is one piece.
    """

    def __init__(self, texts: list[str], window: Window | None) -> None:
        self.texts = texts
        self._weights: list[list[int]] = []  # for each text, the tokens in each of its pieces
        if window is None or max(counts := window.measure(texts)) <= window.tokens:
            return
        if (added := window.measure([""])[0]) >= window.tokens:
            raise UsageError(
                f"The model reads {window.tokens} tokens, and its prompt leaves none for the text. "
                "Shorten the prompt in its config, or choose another model."
            )
        self.texts = []
        for text, count in zip(texts, counts, strict=True):
            pieces = _halved(text, count, window)
            self._weights.append([max(tokens - added, 1) for _, tokens in pieces])
            self.texts += [piece for piece, _ in pieces]

    def averaged(self, embeddings: Dense) -> Dense:
        """Return one vector for each text, given one for each piece."""
        if not self._weights:
            return embeddings
        by_text = np.split(to_numbers(embeddings), np.cumsum([*map(len, self._weights)])[:-1])
        return np.stack([*map(_mean, by_text, self._weights)])


def _halved(text: str, count: int, window: Window) -> list[tuple[str, int]]:
    if count <= window.tokens or len(text) < 2:
        return [(text, count)]
    middle = len(text) // 2
    word = _WORD_START.search(text, middle, middle + middle // 2)
    cut = word.start() if word else middle
    halves = [text[:cut].rstrip(), text[cut:]]
    counted = zip(halves, window.measure(halves), strict=True)
    return [piece for half, tokens in counted for piece in _halved(half, tokens, window)]


def _mean(vectors: Array, tokens: list[int]) -> Array:
    """Average vectors by their pieces' tokens. Unit vectors give a unit vector again."""
    if len(vectors) == 1:
        return np.asarray(vectors[0])
    mean = np.average(vectors, axis=0, weights=tokens)
    if (np.abs(np.linalg.norm(vectors, axis=1) - 1) < _UNIT_TOLERANCE).all():
        mean /= max(float(np.linalg.norm(mean)), 1e-12)
    return np.asarray(mean, vectors.dtype)
