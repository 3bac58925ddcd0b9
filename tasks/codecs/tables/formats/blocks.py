"""A text of any size, which can be gone through again and again."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from tensorprep.storage.backend.scratch import Pile


class Blocks:
    """Each has whole lines."""

    def __init__(self, blocks: Iterable[str]) -> None:
        pile, self._edges, self.first_lines = Pile(np.empty(0, np.uint8)), [0], [1]
        self.has_quotes = self.has_padded_quotes = False
        for block in filter(None, blocks):
            pile.add(np.frombuffer(block.encode(), np.uint8))
            self._edges.append(len(pile))
            self.first_lines.append(self.first_lines[-1] + block.count("\n"))
            self.has_quotes |= '"' in block
            self.has_padded_quotes |= self.has_quotes and '" ' in block
        self._content = pile.array()

    def __len__(self) -> int:
        """In bytes."""
        return self._edges[-1]

    def __iter__(self) -> Iterator[str]:
        return (str(block, "utf-8") for block in self.encoded())

    def encoded(self) -> Iterator[memoryview]:
        return (self._content[start:end].data for start, end in pairwise(self._edges))

    def start(self, characters: int) -> str:
        return str(self._content[: 4 * characters].data, "utf-8", "ignore")[:characters]
