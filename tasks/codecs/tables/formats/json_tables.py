"""Read a table from JSON Lines, or from JSON as people and pandas write it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.tasks.codecs.tables.formats.packed import Blocks
from tensorprep.tasks.codecs.tables.formats.raw_table import MAX_COLUMNS, RawTable, too_wide
from tensorprep.tasks.codecs.tables.formats.settings import Dialect
from tensorprep.tasks.codecs.tables.formats.values import (
    TableMaker,
    table_of_blocks,
    table_of_values,
)
from tensorprep.tasks.core.files.listing import File, uncompressed_name
from tensorprep.tasks.core.files.text import guess_note, read_blocks, read_text


def read_json(file: File, source: Dialect) -> RawTable:
    """Return the table in a file. JSON Lines are read in blocks, and one document whole."""
    blocks, guessed = read_blocks(file.path, source.encoding)
    start, values = "", None
    for block in blocks:  # up to the second line that is filled
        if "\n" in (start := start + block).strip():
            break
    if not start.strip():
        raise UsageError(f"{file.id} is empty. Give it one JSON object on each line.")
    is_named = uncompressed_name(file.id).lower().endswith(".json")
    # One line of JSON Lines is a row, even if it has only lists.
    if (is_named or start.lstrip().startswith("[")) and not _starts_with_a_line(start):
        with suppress(ValueError, RecursionError):
            values = _table_in(json.loads(read_text(file.path, source.encoding)[0]), file.id)
    if values is None:
        table = _lines(Blocks(chain([start], blocks)), file.id, source)
    else:
        table = table_of_values(file.id, values, source)
    if guessed:
        table.notes.append(guess_note(file.id, guessed))
    return table


def _starts_with_a_line(text: str) -> bool:
    """Return whether the first line is whole JSON and more follows, so it is not one document."""
    first, _, rest = text.lstrip().partition("\n")
    return bool(rest.strip()) and _parsed(first) is not None


def _parsed(line: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(line)
    return None


def _table_in(document: Any, name: str) -> Any:
    """Return the rows or the columns that a document holds."""
    if _is_list_of(dict, document):
        if max(map(len, document)) > MAX_COLUMNS:
            raise too_wide(name)
        return document
    if _is_list_of(list, document):
        return _table_in([dict(enumerate(row, 1)) for row in document], name)
    if isinstance(document, dict) and len(document) <= MAX_COLUMNS:
        parts = list(document.values())
        if _is_list_of(list, rows := document.get("data", [])) and "columns" in document:
            return [dict(zip(document["columns"], row, strict=True)) for row in rows]
        if len(records := [part for part in parts if _is_list_of(dict, part)]) == 1:
            return _table_in(records[0], name)
        if not records and _is_list_of(list, parts):
            return document
        if _is_list_of(dict, parts) and all(map(str.isdigit, document)):  # rows by their number
            return _table_in(parts, name)
        if _is_list_of(dict, parts) and (
            all(map(str.isdigit, parts[0])) or len(parts[0]) > len(parts)
        ):
            return {title: [*map(cells.get, parts[0])] for title, cells in document.items()}
        if not any(isinstance(part, list | dict) for part in parts):
            return [document]
    raise UsageError(
        f"{name} is JSON, but not one table. Save one list of objects, or one object on each line."
    )


def _is_list_of(item: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, item) for one in value)


def _lines(text: Blocks, name: str, source: Dialect) -> RawTable:
    """Return a row for each line."""

    def parts(maker: TableMaker) -> Iterator[RawTable]:
        for block, first_line in zip(text, text.first_lines, strict=False):
            yield _block(block, first_line, name, maker)

    table = table_of_blocks(name, source, parts)
    if not len(table):
        raise UsageError(
            f"{name} is neither whole JSON nor JSON Lines. Save one list of objects, or one "
            "object on each line."
        )
    return table


def _block(text: str, first_line: int, name: str, maker: TableMaker) -> RawTable:
    rows, lines, rejected = [], [], []
    for number, line in enumerate(text.split("\n"), first_line):
        if isinstance(row := _parsed(line), dict):
            if len(row) > MAX_COLUMNS:
                raise too_wide(f"{name}, line {number},")
            rows.append(row)
            lines.append(number)
        elif line.strip():
            rejected.append((f"{name}, line {number}", "it is not one JSON object"))
    return replace(maker.of_rows(rows, lines), rejected=rejected)
