"""Hold texts and tables of any size. Large ones lie in mapped files, and are used there."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.scratch import Pile
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.formats.raw_table import GROUPS, RawTable

_LINES = "lines"


def stacked(parts: Iterable[RawTable]) -> RawTable:
    """Join at least one table, all with the same columns. They need not fit in memory together."""
    first, second = next(parts := iter(parts)), next(parts, None)
    if second is None:
        return first
    whole = replace(first, columns={}, rejected=[], notes=[], skipped={})

    def noted(part: RawTable) -> RawTable:
        whole.absorb(replace(part, notes=[note for note in part.notes if note not in whole.notes]))
        return part

    content = _content(map(noted, chain([first, second], parts)))
    return unpacked(_about(whole), content)


def packed(table: RawTable) -> tuple[dict[str, Any], Array]:
    """Return a table as plain values, and as bytes in Arrow's own format."""
    return _about(table), _content([table]) if table.content is None else table.content


def unpacked(about: dict[str, Any], content: Array) -> RawTable:
    arrow = pa.ipc.open_stream(pa.py_buffer(content)).read_all()
    groups: dict[str, Any] = {group: {} for group in GROUPS}
    for title, cells in zip(arrow.column_names[1:], arrow.columns[1:], strict=True):
        group, _, name = title.partition(" ")
        groups[group][name] = cells
    return RawTable(lines=arrow[_LINES], content=content, **groups, **about)


def _about(table: RawTable) -> dict[str, Any]:
    names = {each.name for each in fields(table)} - {*GROUPS, "lines", "content"}
    return {name: getattr(table, name) for name in names}


def _content(parts: Iterable[RawTable]) -> Array:
    sink, writer = scratch.Sink(), None
    for part in parts:
        columns = {f"{g} {name}": cells for g in GROUPS for name, cells in getattr(part, g).items()}
        arrow = pa.table({_LINES: np.asarray(part.lines, np.int64)} | columns)
        writer = writer or pa.ipc.new_stream(sink, arrow.schema)
        writer.write_table(arrow)
    assert writer
    writer.close()
    return sink.pile.array()


class Blocks:
    """A text in blocks of whole lines, which can be gone through again and again."""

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
        """Return its size in bytes."""
        return self._edges[-1]

    def __iter__(self) -> Iterator[str]:
        return (str(block, "utf-8") for block in self.encoded())

    def encoded(self) -> Iterator[memoryview]:
        return (self._content[start:end].data for start, end in pairwise(self._edges))

    def start(self, characters: int) -> str:
        return str(self._content[: 4 * characters].data, "utf-8", "ignore")[:characters]
