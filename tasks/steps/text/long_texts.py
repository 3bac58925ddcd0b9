"""Tokenise a text of any length in windows, with the tokens that it would have as a whole.

A tokenizer holds some 200 bytes for each character. So windows overlap, and one takes over from the
other where both have given the same words. A window that finds no such place is made longer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import Metaspace

from tensorprep.storage.keys import Array, Positions

WINDOW = 2**16  # characters
_OVERLAPS_IN_A_WINDOW = 16
_AGREEING = 8  # so many words, or tokens of one long word


@dataclass(frozen=True)
class _Window:
    start: int
    stop: int
    tokens: Array  # three lines: each token's id, its end in the text, and whether it starts a word

    @classmethod
    def of(cls, tokenizer: Tokenizer, text: str, start: int, length: int) -> Self:
        found = tokenizer.encode(text[start : start + length], add_special_tokens=False)
        ends = [start + end for _, end in found.offsets]
        starts_word = np.diff(np.array(found.word_ids, float), prepend=-1) != 0
        return cls(start, start + length, np.array([found.ids, ends, starts_word], np.int64))

    @property
    def is_one_word(self) -> bool:
        return not self.tokens[2, 1:].any()

    def between(self, low: int, high: int) -> Positions:
        """Return the positions of the tokens that end between two places of the text."""
        return np.flatnonzero((low < self.tokens[1]) & (self.tokens[1] <= high))

    def next_start(self, overlap: int) -> int:
        """Return where the next window starts: at a word if possible, or else at a token."""
        near = self.between(self.stop - overlap - overlap // 2, self.stop - overlap)
        before_words = near[:-1][self.tokens[2, near[1:]] > 0]
        ends = self.tokens[1, before_words if len(before_words) else near]
        return int(ends[-1]) if len(ends) else self.stop - overlap


def tokens_of(tokenizer: Tokenizer, text: str) -> Iterator[tuple[Positions, Positions]]:
    """Yield, in parts, the ids of a text's tokens and the places where they end. None is added."""
    window, first = _Window.of(tokenizer, text, 0, WINDOW), 0
    while window.stop < len(text):
        start = window.next_start(WINDOW // _OVERLAPS_IN_A_WINDOW)
        following = _Window.of(tokenizer, text, start, WINDOW)
        if joint := _joint(tokenizer, window, following):
            yield window.tokens[0, first : joint[0]], window.tokens[1, first : joint[0]]
            window, first = following, joint[1]
        else:
            window = _Window.of(tokenizer, text, window.start, 2 * (window.stop - window.start))
    yield window.tokens[0, first:], window.tokens[1, first:]


def _joint(tokenizer: Tokenizer, left: _Window, right: _Window) -> tuple[int, int] | None:
    """Return the position in each window of a token from which the right one can take over."""
    margin = (left.stop - right.start) // 4  # a window's edge may change the tokens near it
    ours, theirs = (w.between(right.start + margin, left.stop - margin) for w in (left, right))
    if not np.array_equal(left.tokens[:, ours], right.tokens[:, theirs]):
        return None
    # A model sees one word at a time. Only BPE is sure to give the rest of a word the same tokens.
    is_any_token_fit = isinstance(tokenizer.model, BPE) and (
        (left.is_one_word and right.is_one_word) or _knows_no_words(tokenizer)
    )
    fit = np.flatnonzero(left.tokens[2, ours] | is_any_token_fit)
    if len(fit) < _AGREEING:
        return None
    middle = fit[len(fit) // 2]
    return int(ours[middle]), int(theirs[middle])


def _knows_no_words(tokenizer: Tokenizer) -> bool:
    """Whether it splits a text only at its special tokens, as Llama 2's does."""
    splitter = tokenizer.pre_tokenizer
    return splitter is None or (isinstance(splitter, Metaspace) and not splitter.split)
