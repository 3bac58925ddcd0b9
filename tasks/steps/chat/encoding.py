"""Tokenise texts, and find the tokens that some spans of their characters have become.

Most tokenizers treat each word alone, and spend their time on finding the words. So such a one is
given each distinct word only once, which is several times faster and gives the same tokens.
"""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, product
from typing import Any, NamedTuple, cast

from tokenizers import Encoding, Tokenizer
from tokenizers.normalizers import NFC

from tensorprep.tasks.steps.chat.turns import Span

_GAP = re.compile(r" (?=[!-~])(?<=[!-~] )")  # one space between two printable characters
_AT_A_GAP = re.compile("[!-~] ")
_PRINTABLE = [*map(chr, range(ord("!"), ord("~") + 1))]
_LONGEST_KEPT, _MOST_KEPT = 24, 2**18


class Marked(NamedTuple):
    """A text, with the spans of its characters that are learnt."""

    text: str
    learnt: list[Span]


class Encoded(NamedTuple):
    """A text's tokens, with the spans of those that have any character of a learnt span."""

    tokens: list[int]
    learnt: list[Span]


class _Words(dict[str, tuple[int, ...]]):
    """The tokens of each word that has come so far, when it follows a space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, word: str) -> tuple[int, ...]:
        tokens = tuple(self._tokenizer.encode(f" {word}", add_special_tokens=False).ids)
        if len(word) <= _LONGEST_KEPT and len(self) < _MOST_KEPT:
            self[word] = tokens
        return tokens


class Encoder:
    """Gives the tokens that its tokenizer gives a whole text, without any added special ones."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._words = tokenizer, _Words(tokenizer)
        self.goes_by_words = _treats_words_alone(tokenizer)

    def __call__(self, texts: Sequence[Marked]) -> list[Encoded]:
        stretches = [*map(self._stretches, texts)]
        pieces = [t.text[a:b] for t, own in zip(texts, stretches, strict=True) for a, b in own]
        encodings = iter(self._tokenizer.encode_batch(pieces, add_special_tokens=False))
        return [self._joined(*each, encodings) for each in zip(texts, stretches, strict=True)]

    def _stretches(self, marked: Marked) -> list[Span]:
        """Return the parts of a text that go to the tokenizer: the words at its spans' edges."""
        text, found = marked.text, list[Span]()
        if not self.goes_by_words:
            return [Span(0, len(text))]
        for edge in (0, *_edges(marked)):
            if not found or edge >= found[-1].end:
                gap, start = _GAP.search(text, edge + 1), edge
                while start and not _GAP.match(text, start):
                    start = text.rfind(" ", 0, start)
                found.append(Span(start, gap.start() if gap else len(text)))
        return found

    def _joined(
        self, marked: Marked, stretches: list[Span], encodings: Iterator[Encoding]
    ) -> Encoded:
        tokens, places, edges = list[int](), list[int](), deque(_edges(marked))
        followers = [*(stretch.start for stretch in stretches[1:]), len(marked.text)]
        for (start, end), following in zip(stretches, followers, strict=True):
            encoding = next(encodings)
            while edges and edges[0] < end:
                count = _tokens_begun_by if len(places) % 2 else _tokens_ended_by
                places.append(len(tokens) + count(encoding, edges.popleft() - start))
            tokens += encoding.ids
            if end < following:
                words = _GAP.split(marked.text[end + 1 : following])
                tokens += chain.from_iterable(map(self._words.__getitem__, words))
        return Encoded(tokens, [*map(Span, places[::2], places[1::2])])


@lru_cache(maxsize=4)
def encoder_of(tokenizer: Tokenizer) -> Encoder:
    """Return the encoder that all tasks in this process share, with the words that it knows."""
    return Encoder(tokenizer)


def _edges(marked: Marked) -> list[int]:
    """Return the places of the first and the last character of each learnt span."""
    return [edge for start, end in marked.learnt for edge in (start, end - 1)]


def _tokens_ended_by(encoding: Encoding, character: int) -> int:
    """Return how many tokens lie wholly before a character."""
    edges_of = cast(Any, encoding.token_to_chars)
    return character and bisect_right(range(len(encoding)), character, key=lambda n: edges_of(n)[1])


def _tokens_begun_by(encoding: Encoding, character: int) -> int:
    """Return how many tokens start at a character or before it."""
    edges_of = cast(Any, encoding.token_to_chars)
    return bisect_right(range(len(encoding)), character, key=lambda n: edges_of(n)[0])


def _treats_words_alone(tokenizer: Tokenizer) -> bool:
    """Return whether no token can cross a gap, or depend on what lies beyond one."""
    added = tokenizer.get_added_tokens_decoder().values()
    if any(token.rstrip or token.single_word or _AT_A_GAP.search(token.content) for token in added):
        return False
    if tokenizer.pre_tokenizer is None or not isinstance(tokenizer.normalizer, NFC | None):
        return False
    probe = " ".join(f"{one} {other}" for one, other in product(_PRINTABLE, repeat=2))
    split = tokenizer.pre_tokenizer.pre_tokenize_str
    first, *others = _GAP.split(probe)
    by_words = [piece for word in (first, *(f" {w}" for w in others)) for piece, _ in split(word)]
    return by_words == [piece for piece, _ in split(probe)]
