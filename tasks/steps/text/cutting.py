"""Cut a text at places that its own words choose, so that an edit moves only the cuts near it.

Each gap has a rank: that of its kind, and then a hash of the words before it. A piece that is too
long is cut at its highest gap, and so are its halves.
"""

import re
import zlib
from typing import Any

import numpy as np
import regex
from tokenizers import Tokenizer

from tensorprep.storage.keys import Positions
from tensorprep.tasks.core.operation import require_few_children
from tensorprep.tasks.steps.text.long_texts import tokens_of

_CLOSING = r"""(?:(?!\})[\p{Pe}\p{Pf}"'])*"""  # a brace closes code
# Unicode's full stops are in numbers and abbreviations too. Its other marks need no space.
SENTENCE_END = regex.compile(
    rf"[\p{{SB=ATerm}}!?…]{_CLOSING}\s+(?!\p{{SB=Lower}})|(?![!?])\p{{SB=STerm}}+{_CLOSING}\s*"
)
_PARAGRAPH_END, _LINE_END = re.compile(r"\n[^\S\n]*\n\s*"), re.compile(r"\n\s*")
_WORD_END = re.compile(r"\s+")
_HASHED = 32  # characters
_LEAST_SHARE = 4  # a piece has a quarter of the room at least, where a gap allows


class Cutter:
    def __init__(self, step: str, tokenizer: Tokenizer, tokens: int, overlap: int) -> None:
        self._step, self._tokenizer, self._tokens, self._overlap = step, tokenizer, tokens, overlap
        self._room = max(tokens - overlap - tokenizer.num_special_tokens_to_add(False), 1)

    def __call__(self, text: str, sentence_end: Any = SENTENCE_END) -> list[str]:
        whole = _Text(text, self._token_ends(text), sentence_end)
        pieces, waiting = [], [(0, len(text))]
        while waiting:
            start, end = waiting.pop()
            piece = ""
            if whole.tokens_in(start, end) <= self._room:
                piece = text[whole.start_before(start, self._overlap) : end].strip()
            # A piece alone may have more tokens than it has within the text.
            if (not piece or self._count(piece) > self._tokens) and (
                cut := whole.best_cut(start, end, self._room // _LEAST_SHARE)
            ):
                waiting += [(cut, end), (start, cut)]
            elif text[start:end].strip():
                pieces.append(piece or text[start:end].strip())
        require_few_children(self._step, len(pieces))
        return pieces

    def _token_ends(self, text: str) -> Positions:
        parts, count = [], 0
        for _, ends in tokens_of(self._tokenizer, text):
            parts.append(ends.copy())  # a view would keep all of its window
            require_few_children(self._step, (count := count + len(ends)) // self._room)
        return np.concatenate(parts)

    def _count(self, piece: str) -> int:
        return len(self._tokenizer.encode(piece))


class _Text:
    def __init__(self, text: str, token_ends: Positions, sentence_end: Any) -> None:
        self._text, self._ends = text, token_ends
        # Each ends where the next piece would start, and the best come first.
        self._kinds = [_PARAGRAPH_END, sentence_end, _LINE_END, _WORD_END]
        self._ranked: dict[int, tuple[Positions, Positions, Positions]] = {}

    def tokens_in(self, start: int, end: int) -> int:
        return int(np.diff(self._ends.searchsorted([start, end], "right"))[0])

    def start_before(self, start: int, tokens: int) -> int:
        """Return where the first whole word starts within so many `tokens` before `start`."""
        if not tokens:
            return start
        if (first := self._ends.searchsorted(start, "right") - tokens) <= 0:
            return 0
        earliest = int(self._ends[first - 1])
        word = _WORD_END.search(self._text, earliest, start)
        return word.end() if word else earliest

    def best_cut(self, start: int, end: int, margin: int) -> int | None:
        """Return the best place to cut between `start` and `end`, or None if there is none.

        It leaves `margin` tokens on either side, unless that would cut a sentence in two.
        """
        first, last = self._ends.searchsorted([start, end], "right").tolist()
        choices = [(0, margin), (1, margin), (0, 1), (1, 1), (2, margin), (3, margin), (4, margin)]
        for kind, least in [*choices, (4, 1)]:
            places, tokens, hashes = self._gaps(kind)
            low, high = tokens.searchsorted([first + max(least, 1), last - max(least, 1) + 1])
            if low < high:
                best = low + np.flatnonzero(hashes[low:high] == hashes[low:high].max())
                return int(places[best[len(best) // 2]])
        return None

    def _gaps(self, kind: int) -> tuple[Positions, Positions, Positions]:
        """Return the places of one kind of gap, the tokens before each, and their hashes."""
        if kind not in self._ranked:
            text = self._text
            if kind < len(self._kinds):
                gaps = self._kinds[kind].finditer(text)
                places = np.fromiter((gap.end() for gap in gaps), np.int64)
            else:  # the last kind is between tokens
                places = np.unique(self._ends)
            before = (text[max(at - _HASHED, 0) : at].encode() for at in map(int, places))
            hashes = np.fromiter(map(zlib.crc32, before), np.int64)
            self._ranked[kind] = places, self._ends.searchsorted(places, "right"), hashes
        return self._ranked[kind]
