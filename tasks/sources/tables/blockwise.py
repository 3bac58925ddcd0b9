"""Read a large delimited file by its blocks of lines, and parse only those that are new."""

import codecs
import csv
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from tensorprep.errors import UsageError, explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Array, Positions, digest, offsets_of
from tensorprep.tasks.codecs.tables.formats.amounts import Amounts
from tensorprep.tasks.codecs.tables.formats.formats import is_delimited
from tensorprep.tasks.codecs.tables.formats.packed import packed, stacked, unpacked
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, RawTable
from tensorprep.tasks.codecs.tables.plain_lines import LONGEST_LINE, PlainLines, read_start
from tensorprep.tasks.core.files.line_blocks import LineBlock, line_blocks
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import encoding_of
from tensorprep.tasks.core.runtime.machine import usable_cores
from tensorprep.tasks.sources.base.blocks import BlockMemo, Made
from tensorprep.tasks.sources.base.cache import READERS
from tensorprep.tasks.sources.columns.spec import TableSpec

_STRETCHES_KEPT = 3  # the start, the end and the whole, which are asked for column by column
_BLOCKS_AHEAD = 16
_CUTS, _UTF_8 = "blocks of lines", ("utf-8", "utf-8-sig")
_BLOCKS_IN_MEMORY, _COLUMNS_IN_A_BLOCK = 8, 100  # wide rows get larger blocks, up to all of that


def read_blockwise(file: File, source: TableSpec, index: Index) -> RawTable | None:
    """Return the table of a large file of features, or None if that has to be read whole."""
    is_usual = not (source.text or source.image or source.fields or source.missing)
    is_large = os.path.isfile(file.path) and os.path.getsize(file.path) > scratch.block_bytes()
    if is_usual and is_large and source.decimal != "," and is_delimited(file):
        with suppress(ValueError, UsageError, csv.Error):  # the other reader says what is wrong
            return _read(file, source, index)
    return None


def _read(file: File, source: TableSpec, index: Index) -> RawTable:
    with explained(f"read {file.path}"), open(file.path, "rb") as content:
        parser, header, start = read_start(content, file.id, source)
        content.seek(0)
        is_ascii = content.read(start).isascii()
    if not parser.amounts:
        raise ValueError("it would be remembered whole")
    shares = min(len(parser.titles) // _COLUMNS_IN_A_BLOCK + 1, _BLOCKS_IN_MEMORY)
    size = scratch.block_bytes() * shares // _BLOCKS_IN_MEMORY
    name, known = ascii(source.place), index.get(_CUTS, ascii(source.place)) or ()
    found = [*line_blocks(file.path, start, size, LONGEST_LINE, known)]
    index.put(_CUTS, {name: [(block.size, block.digest) for block in found]})
    memo = BlockMemo(index, f"cells of {name}", np.uint8)
    table, are_ascii = _Blocks(parser, found).table(memo, header.records_above_data)
    is_sure = is_ascii and are_ascii and not source.encoding
    if not (is_sure or codecs.lookup(encoding_of(file.path, source.encoding)).name in _UTF_8):
        raise ValueError("it is in another encoding")
    table.absorb(header.remarks)
    return table


class _Blocks:
    """A file's blocks. Their amounts are parsed when first needed, and then kept for this run."""

    edges: Positions

    def __init__(self, parser: PlainLines, blocks: list[LineBlock]) -> None:
        self._parser, self._blocks, context = parser, blocks, digest([READERS, astuple(parser)])
        self.digests = [digest([context, block.digest]) for block in blocks]
        self._values, self._starts = scratch.Pile(), dict[int, int]()
        self._lock = threading.Lock()
        self._cells = lru_cache(_STRETCHES_KEPT)(self._stacked)

    def table(self, memo: BlockMemo, lines_above: int) -> tuple[RawTable, bool]:
        """Return all rows, with `Amounts` for those columns, and whether the text is ASCII."""
        try:
            places, facts = zip(*self._added_to(memo), strict=True)
        finally:  # if a block is not plain, those before it are not parsed in vain again
            content = memo.finish()
        abouts, names, lines, empties, are_ascii = zip(*facts, strict=True)
        parts = [
            unpacked(about, content[place]) for about, place in zip(abouts, places, strict=True)
        ]
        self.edges = offsets_of([*map(len, parts)])
        table = _joined(parts, (lines_above + offsets_of(lines)).tolist())
        counts = zip(self._parser.amounts, np.sum(empties, 0).tolist(), strict=True)
        amounts = {n: Amounts(self, n, at, empty) for at, (n, empty) in enumerate(counts)}
        columns = table.columns | amounts
        table.columns, table.delimiter = {n: columns[n] for n in names[0]}, self._parser.delimiter
        return table, all(are_ascii)

    def values(self, rows: Positions) -> Array:
        numbers, shifts = np.searchsorted(self.edges, rows, "right") - 1, -self.edges
        with self._lock:
            for number in np.flatnonzero(np.bincount(numbers)).tolist():
                if number not in self._starts:
                    self._keep(number, self._parser.values(self._stacked(number, number)))
                shifts[number] += self._starts[number]
            held = self._values.array() if len(rows) else np.empty((0, len(self._parser.amounts)))
        return scratch.picked(held, rows + shifts[numbers])

    def texts(self, name: str, rows: slice) -> Cells:
        first, last = np.searchsorted(self.edges[:-1], [rows.start, rows.stop - 1], "right") - 1
        above = self.edges[first]
        return self._cells(first, last).columns[name][rows.start - above : rows.stop - above]

    def _stacked(self, first: int, last: int) -> RawTable:
        return stacked(self._parser.table(block.read()) for block in self._blocks[first : last + 1])

    def _added_to(self, memo: BlockMemo) -> Iterator[tuple[slice, Any]]:
        """Yield each block's place and facts. The new ones are parsed several at a time."""
        numbered = [*enumerate(self.digests)]
        with ThreadPoolExecutor(min(usable_cores(), _BLOCKS_IN_MEMORY)) as pool:
            for some in scratch.spans(len(numbered), _BLOCKS_AHEAD):
                new = {
                    at: pool.submit(self._parse, at)
                    for at, key in numbered[some]
                    if key not in memo
                }
                for at, key in numbered[some]:
                    yield memo.add(key, new[at].result() if at in new else None)

    def _parse(self, number: int) -> Made:
        table = self._parser.table(text := self._blocks[number].read())
        values = self._parser.values(table)
        with self._lock:
            self._keep(number, values)
        names = [*table.columns]
        empties = [table.columns.pop(name).null_count for name in self._parser.amounts]
        about, content = packed(replace(table, content=None))
        lines = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
        return Made(content, (about, names, lines, empties, text.isascii()))

    def _keep(self, number: int, values: Array) -> None:
        start = len(self._values)
        self._values.add(values)
        self._starts[number] = start


def _joined(parts: list[RawTable], lines_above: list[int]) -> RawTable:
    """Join the blocks' tables, in each of which the lines are counted from 1."""
    pairs = [*zip(parts, lines_above, strict=False)]
    columns = {name: _chunked([part.columns[name] for part in parts]) for name in parts[0].columns}
    lines = scratch.joined(np.asarray(part.lines) + above for part, above in pairs)
    whole = RawTable(parts[0].name, columns, lines)
    for part, above in pairs:
        places = ((*place.rsplit(" ", 1), reason) for place, reason in part.rejected)
        rejected = [(f"{start} {int(line) + above}", reason) for start, line, reason in places]
        notes = [note for note in part.notes if note not in whole.notes]
        whole.absorb(replace(part, rejected=rejected, notes=notes))
    return whole


def _chunked(parts: list[Any]) -> Cells:
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.string())
