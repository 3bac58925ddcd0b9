"""Cut a file into blocks of lines that end where their content says, so an edit moves no end."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from tensorprep.errors import SourceChangedError, explained
from tensorprep.storage.keys import Positions, scramble

_PIECE_BYTES = 2**20
_LEAST_SHARE, _MOST_TIMES = 4, 4  # the bounds are for lines that repeat
_WORD_BYTES = 8


class LineBlock(NamedTuple):
    """Some whole lines of a file on disk."""

    path: str
    start: int
    size: int
    digest: str

    def read(self) -> bytes:
        """Return the block's bytes, or fail if the file no longer has them there."""
        with explained(f"read {self.path}"), suppress(FileNotFoundError):
            with open(self.path, "rb") as file:
                file.seek(self.start)
                content = file.read(self.size)
            if blake3(content).hexdigest() == self.digest:
                return content
        raise SourceChangedError(f"{self.path} was changed during the run.")


def line_blocks(
    path: str, start: int, size: int, longest_line: int, known: Sequence[tuple[int, str]] = ()
) -> Iterator[LineBlock]:
    """Yield the blocks from `start` on, of about `size` bytes. A longer line raises ValueError.

    `known` has the size and the digest of the blocks that the file had before.
    """
    with explained(f"read {path}"), open(path, "rb") as file:
        file.seek(start)
        for length, digest in known[:-1]:  # the last ended only because the file did
            if blake3(content := file.read(length)).hexdigest() != digest or content[-1:] != b"\n":
                break
            yield LineBlock(path, start, length, digest)
            start += length
        hasher, place = blake3(), file.seek(start)
        while piece := file.read(min(size, _PIECE_BYTES)):
            piece += file.readline(longest_line)
            edges, done = _line_edges(piece), 0
            if np.diff(edges).max() >= longest_line:
                raise ValueError("a line is too long")
            ends = _marked_ends(piece, edges, size).tolist()
            for end in ends + [len(piece)] * (place - start >= _MOST_TIMES * size):
                if place + end - start > size // _LEAST_SHARE:
                    hasher.update(memoryview(piece)[done:end])
                    yield LineBlock(path, start, place + end - start, hasher.hexdigest())
                    hasher, start, done = blake3(), place + end, end
            hasher.update(memoryview(piece)[done:])
            place += len(piece)
            if not piece.endswith(b"\n"):  # what is written meanwhile goes on with that line
                break
    if place > start:
        yield LineBlock(path, start, place - start, hasher.hexdigest())


def _line_edges(piece: bytes) -> Positions:
    breaks = np.flatnonzero(np.frombuffer(piece, np.uint8)[:-1] == ord("\n"))
    return np.concatenate([[0], breaks + 1, [len(piece)]])


def _marked_ends(piece: bytes, edges: Positions, size: int) -> Positions:
    """Return the ends of about one line in `size` bytes, chosen by its first and middle bytes."""
    rows = np.flatnonzero((lengths := np.diff(edges)) >= _WORD_BYTES)
    starts, lengths = edges[rows], lengths[rows]
    words = np.ndarray(max(len(piece) - _WORD_BYTES + 1, 0), "<u8", piece, strides=1)
    marks = scramble(scramble(words[starts]) + words[starts + (lengths - _WORD_BYTES) // 2])
    return edges[rows[marks // np.uint64((2**64 - 1) // size) < lengths] + 1]
