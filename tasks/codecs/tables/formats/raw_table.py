"""A table as it was read from a file, before its columns have any meaning."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError
from tensorprep.storage.backend.scratch import spans
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.meta.table import Cells as Cells
from tensorprep.tasks.codecs.tables.formats.amounts import spelled_out
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.remarks import Remarks

GROUPS = ("columns", "written", "records", "keyed")  # a table's attributes with a cell for each row
# Cells of this type only tell which rows have a record, which is kept apart as JSON.
RECORDS = pa.struct([("record", pa.null())])
MAX_COLUMNS = 1_000_000
_ROWS_PER_CHUNK = 20_000
_MOST_SLICES = 16


@dataclass
class RawTable(Remarks):
    """The cells of one file. Its remarks tell of the lines that gave no row."""

    name: str
    columns: dict[str, Cells]  # by `column_name`; text is trimmed, and an empty cell is null
    lines: Positions | Cells  # of each row in its file
    written: dict[str, Cells] = field(default_factory=dict)  # columns of texts, untrimmed
    records: dict[str, Cells] = field(default_factory=dict)  # as JSON; "" is an empty cell
    keyed: dict[str, Cells] = field(default_factory=dict)  # keys, for samples that stay in the file
    delimiter: str | None = None
    class_names: dict[str, list[str]] = field(default_factory=dict)  # by column
    embedded: dict[str, str | None] = field(default_factory=dict)  # columns of files, and kinds
    entered: list[str] = field(default_factory=list)  # the columns that dotted names reach into
    vectors: dict[str, Cells] = field(default_factory=dict)  # columns that have been spread out
    content: Array | None = None  # the bytes that its columns lie in, if it has been packed

    def __len__(self) -> int:
        return len(self.lines)

    def remove(self, rows: Array) -> None:
        """Take out the rows at which a mask is true."""
        if not rows.any():
            return
        edges = np.flatnonzero(np.diff(rows, prepend=True, append=True)).reshape(-1, 2).tolist()

        def kept(cells: Cells) -> Cells:
            cells = spelled_out(cells)
            if len(edges) > _MOST_SLICES:
                return cells.filter(~rows)
            whole = cells if hasattr(cells, "chunks") else pa.chunked_array([cells])
            parts = [chunk for start, end in edges for chunk in whole[start:end].chunks]
            return pa.chunked_array(parts, cells.type)  # no copy of what may lie in a file

        for group in GROUPS:
            setattr(self, group, {name: kept(c) for name, c in getattr(self, group).items()})
        self.lines, self.content = np.asarray(self.lines)[~rows], None


def too_wide(place: str) -> UsageError:
    return UsageError(
        f"{place} has over {MAX_COLUMNS:,} columns. Put each row on a line of its own, or save "
        "so wide a matrix as .npy."
    )


def make_table(
    name: str,
    titles: Sequence[str],
    columns: Iterable[Cells],
    lines: Positions,
    *,
    drop_blank: bool,
    texts: Sequence[str] = (),
) -> RawTable:
    """Name and trim some columns. Those that `texts` names are also kept as they are written."""
    table, repeats, exact = RawTable(name, {}, lines), Counter[str](), {*map(column_name, texts)}
    for number, (title, given) in enumerate(zip(map(column_name, titles), columns, strict=True), 1):
        cells = _trimmed(given := _plain(given))
        repeats[first := title] += 1
        if title in table.columns:
            while (title := f"{first}.{repeats[first] - 1}") in table.columns:  # as pandas does
                repeats[first] += 1
            table.notes.append(
                f"{name} has the column '{first}' again as column {number}, which is called "
                f"'{title}' here. `columns: {{{title}: ignore}}` leaves it out."
            )
        if title and not title.startswith(("unnamed: ", "__index_level_")):  # pandas' row numbers
            table.columns[title] = cells
            if title in exact and is_text(given):
                table.written[title] = given
        elif cells.null_count < len(cells):
            table.notes.append(f"Column {number} of {name} has no name, and is not used.")
    if drop_blank and table.columns:
        is_blank, is_header = np.ones((2, len(lines)), bool)
        for title, cells in table.columns.items():
            is_blank &= is_null(cells) if cells.null_count else False
            if is_header.any():  # files that were joined end to end repeat it
                is_header &= is_text(cells) and as_mask(pc.equal(pc.utf8_lower(cells), title))
        is_header &= len(table.columns) > 1
        table.skip("repeated headers", int(is_header.sum()))
        table.remove(is_blank | is_header)
    return table


class Grid:
    """Collects rows of text into columns, without holding them all as Python objects."""

    def __init__(self, width: int) -> None:
        self.lines: list[int] = []
        self._rows: list[Sequence[str]] = []
        self._chunks: list[list[Cells]] = [[] for _ in range(width)]

    def add(self, line: int, cells: Sequence[str]) -> None:
        self.lines.append(line)
        self._rows.append(cells)
        if len(self._rows) == _ROWS_PER_CHUNK:
            self._flush()

    def columns(self) -> list[Cells]:
        self._flush()
        return [pa.chunked_array(chunks, pa.string()) for chunks in self._chunks]

    def _flush(self) -> None:
        for chunks, cells in zip(self._chunks, zip(*self._rows, strict=False), strict=False):
            chunks.append(pa.array(cells, pa.string()))
        self._rows = []


def is_text(cells: Cells) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def is_list(cells: Cells) -> bool:
    return hasattr(cells.type, "value_field") and not pa.types.is_map(cells.type)


def is_binary(kind: Any) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def as_text(cells: Cells) -> Cells:
    if is_text(cells := spelled_out(cells)):
        return cells
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    try:
        return cells.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise UsageError(
            f"A column of {str(cells.type)[:80]} cannot be read as words. Name another, or set it "
            "to ignore in `columns:`."
        ) from None


def as_mask(truths: Cells) -> Array:
    return np.asarray(truths.fill_null(False), bool)


def is_null(cells: Cells) -> Array:
    return as_mask(cells.is_null())


def distinct(cells: Cells) -> tuple[Cells, Array]:
    """Return a column's distinct cells, null among them, and the position of each cell."""
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    if not (chunks := getattr(encoded, "chunks", [encoded])):
        return pa.array([], cells.type), np.empty(0, np.int32)
    return chunks[-1].dictionary, np.concatenate([np.asarray(chunk.indices) for chunk in chunks])


def encode(cells: Cells) -> tuple[list[str], Positions]:
    """Return the distinct words of a column, and each cell's position among them, or -1."""
    found, positions = distinct(as_text(cells))
    composed = [
        word and unicodedata.normalize("NFC", word.replace("\xa0", " "))
        for word in found.to_pylist()
    ]
    words = [word for word in dict.fromkeys(composed) if word is not None]
    numbers = {word: number for number, word in enumerate(words)} | {None: -1}
    return words, np.array([*map(numbers.get, composed)], np.int64)[positions]


def chunks_of(cells: Cells) -> Iterator[Cells]:
    """Yield a column in parts that are small enough to become Python objects."""
    for chunk in getattr(cells, "chunks", [cells]):
        yield from (chunk[rows] for rows in spans(len(chunk)) if len(chunk))


def words_of(cells: Cells) -> Iterator[str]:
    """Yield each cell's word as `encode` spells it, and "" for an empty cell."""
    for chunk in chunks_of(cells):
        words, positions = encode(chunk)
        yield from map([*words, ""].__getitem__, positions.tolist())


def bytes_of(chunk: Cells) -> tuple[Array, Array]:
    """Return the bytes of an array of texts, and first the edges of its cells among them."""
    _, offsets, content = chunk.buffers()
    kind = np.dtype(np.int32 if pa.types.is_string(chunk.type) else np.int64)
    edges = np.frombuffer(offsets, kind, len(chunk) + 1, chunk.offset * kind.itemsize)
    return edges - edges[0], np.frombuffer(content or b"", np.int8)[edges[0] : edges[-1]]


def _is_filled_and_bare(chunk: Cells) -> bool:
    """Return whether each cell has some ASCII, and no white space."""
    edges, content = bytes_of(chunk)
    return bool(np.diff(edges).all() and content.min() > ord(" "))


def _plain(cells: Cells) -> Cells:
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_null(cells.type) or pa.types.is_string_view(cells.type):
        cells = cells.cast(pa.string())
    return cells


def _trimmed(cells: Cells) -> Cells:
    if not is_text(cells):
        return cells
    if all(map(_is_filled_and_bare, chunks_of(cells))):
        return cells
    cells = pc.utf8_trim_whitespace(cells)
    is_empty = pc.equal(cells, "")
    return pc.if_else(is_empty, None, cells) if pc.any(is_empty).as_py() else cells
