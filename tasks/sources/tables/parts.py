"""Read each of a source's tables: for a scan, and again for a worker that loads rows of it."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError
from tensorprep.storage.backend.scratch import Pile, block_bytes, by_page, counting, joined
from tensorprep.storage.format.ids import Counted
from tensorprep.storage.joins import are_equal
from tensorprep.storage.keys import KEY, Array, Keys, Positions, offsets_of
from tensorprep.tasks.codecs.tables.features import read_features
from tensorprep.tasks.codecs.tables.formats.combined import Combined, records_of, texts_of
from tensorprep.tasks.codecs.tables.formats.formats import read_table
from tensorprep.tasks.codecs.tables.formats.packed import packed, unpacked
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    RECORDS,
    Cells,
    RawTable,
    chunks_of,
    is_text,
)
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.codecs.tables.lists import are_records, spread_vectors
from tensorprep.tasks.codecs.tables.numbers import NumberReader
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.walk import text_of
from tensorprep.tasks.core.samples import Read, sample_keys
from tensorprep.tasks.sources.base.cache import Bulk, PartCache
from tensorprep.tasks.sources.base.part_rows import PartRows
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.columns.totals import remove_totals
from tensorprep.tasks.sources.tables.blockwise import read_blockwise
from tensorprep.tasks.sources.tables.conversations import chat_layout
from tensorprep.tasks.sources.tables.embedded import embedded_kind
from tensorprep.tasks.sources.texts import scan_texts, with_plain_keys

_KEYED = np.dtype([("key", KEY), ("plain_key", KEY), ("typical_bytes", "<i8")])
_TELLING_CHARACTERS = 80  # enough to tell a number, or the caption of a total
_MOST_MAPPED = 128

Reader: TypeAlias = Callable[[RawTable], Read]  # of a field's samples, by their rows in one table


def read_tables(files: list[File], source: TableSpec, cache: PartCache) -> list[RawTable]:
    """Return each file's table. Only the files, or a lone file's blocks, that are new are read."""
    if len(files) == 1 and not source.url:
        table = read_blockwise(_named(source, files[0].path), source, cache.index)
        return [_read(source, files[0].path) if table is None else table]
    # In one file: thousands of small tables would fill the memory, or use up the open files.
    pile, edges, abouts, mapped = Pile(np.empty(0, np.uint8)), [0], list[Any](), dict[int, Array]()
    for about, arrays in cache.read_bulk(partial(_packed_table, source), files):
        if (content := arrays["content"]).nbytes > block_bytes() and len(mapped) < _MOST_MAPPED:
            mapped[len(abouts)] = content  # it lies in a file already
        else:
            pile.add(content)
        edges.append(len(pile))
        abouts.append(about)
    whole, places = pile.array(), enumerate(zip(abouts, pairwise(edges), strict=True))
    return [unpacked(about, mapped.get(n, whole[start:end])) for n, (about, (start, end)) in places]


def tidy(table: RawTable, source: TableSpec, *, keeps_lines: bool = False) -> None:
    """Prepare a table for giving features: take out its totals, and spread its vectors."""
    if source.text or source.image or chat_layout(table, source):
        return
    kinds = {spec.kind for spec in source.fields.values()} - {"features"}
    whole = {"label", *table.entered, *source.field_columns(*kinds)}
    whole |= {*map(column_name, [*source.named_columns(), *source.columns])}
    has_features = not source.fields or source.field_columns(None, "features")
    if has_features and not (keeps_lines or table.embedded):  # those go by the rows' places
        remove_totals(table, source)
    spread_vectors(table, whole)


def scan_column(rows: Combined, name: str, source: TableSpec, *, is_record: bool) -> Scan:
    """Return a row for each text or record in a column."""
    cells_of, ids = records_of if is_record else texts_of, Counted([""], [len(rows)])
    is_left, are_keyed = source.leaves_in_file(name), all(name in t.keyed for t in rows.tables)
    if is_left or are_keyed:
        columns = (t.keyed.get(name) or _keyed(cells_of(t, name)) for t in rows.tables)
        chunks = (b"".join(chunk.to_pylist()) for cells in columns for chunk in chunks_of(cells))
        keyed = joined(np.frombuffer(chunk, _KEYED) for chunk in chunks)
        keys, plain_keys = (by_page(np.copy, keyed[part]) for part in ("key", "plain_key"))
        if is_left:
            read: Read = _part_rows(partial(_column_reader, cells_of, name), rows, keys, source)
        else:
            read = _cells_reader([table.written[name] for table in rows.tables])
        scan = with_plain_keys(Scan("text", ids, keys, read), plain_keys)
        scan.typical_bytes = int(keyed["typical_bytes"].mean())
    else:
        scan = scan_texts(text for table in rows.tables for text in cells_of(table, name))
    return replace(scan, modality="records" if is_record else "text", ids_are_positions=True)


def left_in_parts(scan: Scan, reader: Reader, rows: Combined, source: TableSpec) -> Scan:
    """Have workers read a scan's samples from their tables, if those lie behind a URL."""
    return replace(scan, read=_part_rows(reader, rows, scan.keys, source)) if source.url else scan


@dataclass(frozen=True)
class FeatureReader:
    """Reads the features of one table, as all of a source's tables together have settled it."""

    source: TableSpec
    kinds: dict[str, str]
    marks: dict[str, str]
    orders: dict[str, bool]

    def __call__(self, table: RawTable) -> Read:
        numbers = NumberReader(rows := Combined([table]), self.source)
        numbers.marks, numbers.orders, numbers.is_settled = {**self.marks}, {**self.orders}, True
        return read_features(rows, [*self.kinds], self.kinds, numbers).matrix.rows

    def gives(self, rows: Combined, keys: Keys) -> bool:
        """Return whether each table alone gives the rows that it gave among the others."""

        def keys_alone(table: RawTable) -> Keys:
            read = self(table)
            return by_page(lambda at: sample_keys(read(at)), counting(len(table)))

        with suppress(UsageError):
            return all(map(are_equal, map(keys_alone, rows.tables), rows.by_table(keys)))
        return False


def _part_rows(reader: Reader, rows: Combined, keys: Keys, source: TableSpec) -> PartRows:
    """Return a way to the rows' samples that holds only their files and their lines."""
    parts = [(partial(_open, source, reader), file.path) for file in rows.parts]
    return PartRows(parts, rows.files, joined(np.asarray(t.lines) for t in rows.tables), keys)


def _column_reader(
    cells_of: Callable[[RawTable, str], Iterator[str]], name: str, table: RawTable
) -> Read:
    return scan_texts(cells_of(table, name)).read


def _cells_reader(columns: list[Cells]) -> Read:
    """Return a way to the texts in some columns, end to end, that copies none of the others."""
    chunks = [chunk for cells in columns for chunk in chunks_of(cells)]
    edges = offsets_of([*map(len, chunks)])

    def read(rows: Positions) -> list[str]:
        numbers = edges.searchsorted(rows, "right") - 1
        places = zip(numbers.tolist(), (rows - edges[numbers]).tolist(), strict=True)
        return [chunks[number][at].as_py() or "" for number, at in places]

    return read


def _open(source: TableSpec, reader: Reader, path: str) -> Read:
    tidy(table := _read(source, path), source)
    read, lines = reader(table), np.asarray(table.lines)
    return lambda wanted: read(np.searchsorted(lines, wanted))


def _named(source: TableSpec, path: str) -> File:
    name = path.removeprefix(source.place).lstrip("/") or os.path.basename(path)
    return File(text_of(name), path, None)


def _read(source: TableSpec, path: str) -> RawTable:
    table = read_table(_named(source, path), source)
    table.embedded = {column: embedded_kind(path, column) for column in table.embedded}
    return table


def _packed_table(source: TableSpec, path: str) -> Bulk:
    table = _read(source, path)
    _key_samples(table, source)
    about, content = packed(table)
    return about, {"content": content}


def _key_samples(table: RawTable, source: TableSpec) -> None:
    """Give texts their keys, so that a later scan need not read an unchanged file's.

    Behind a URL, texts and records are replaced by those, so that a corpus stays where it is.
    """
    uses = Counter(map(column_name, source.all_columns()))
    texts = [column_name(source.text)] if source.text else source.field_columns("text")
    for name, cells in table.columns.items():
        is_record = name in source.field_columns("record") or (
            name in source.field_columns(None) and are_records(cells)
        )
        if (
            uses[name] != 1
            or not source.needs_only_keys(name)
            or not (is_record or (name in texts and is_text(cells)))
            or (is_record and not source.url)
        ):
            continue
        table.keyed[name] = _keyed((records_of if is_record else texts_of)(table, name))
        written = table.written.pop(name, cells)
        table.written |= {} if source.url else {name: written}
        table.records.pop(name, None)
        if is_text(cells):
            table.columns[name] = pc.utf8_slice_codeunits(cells, 0, _TELLING_CHARACTERS)
        elif cells.type.num_fields:
            table.columns[name] = pa.nulls(len(table), RECORDS)
        table.content = None


def _keyed(texts: Iterator[str]) -> Cells:
    scan = scan_texts(texts)
    keyed = np.rec.fromarrays(
        [scan.keys, scan.drawn_by, np.full(len(scan.keys), scan.typical_bytes)], dtype=_KEYED
    )
    return pa.Array.from_buffers(
        pa.binary(_KEYED.itemsize), len(keyed), [None, pa.py_buffer(keyed.tobytes())]
    )
