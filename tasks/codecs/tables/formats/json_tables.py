"""Read a table from JSON Lines, or from JSON as people and pandas write it."""

import json
from contextlib import suppress
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.tasks.codecs.tables.formats.raw_table import MAX_COLUMNS, RawTable, too_wide
from tensorprep.tasks.codecs.tables.formats.settings import Dialect
from tensorprep.tasks.codecs.tables.formats.values import table_of_values
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import guess_note, read_text


def read_json(file: File, source: Dialect) -> RawTable:
    text, guessed = read_text(file.path, source.encoding)
    values = None
    # One line of JSON Lines is a row, even if it has only lists.
    if text.lstrip().startswith("[") or file.id.lower().removesuffix(".gz").endswith(".json"):
        with suppress(ValueError, RecursionError):
            values = _table_in(json.loads(text), file.id)
    if values is None:
        table = _lines(text, file.id, source.text_columns())
    else:
        table = table_of_values(file.id, values, texts=source.text_columns())
    if guessed:
        table.notes.append(guess_note(file.id, guessed))
    return table


def _table_in(document: Any, name: str) -> Any:
    """Records or columns."""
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


def _lines(text: str, name: str, texts: list[str]) -> RawTable:
    rows, lines, rejected = [], [], []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            row = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError):
            row = line
        if isinstance(row, dict):
            if len(row) > MAX_COLUMNS:
                raise too_wide(f"{name}, line {number},")
            rows.append(row)
            lines.append(number)
        elif line.strip():
            rejected.append((f"{name}, line {number}", "it is not one JSON object"))
    if not rows:
        raise UsageError(
            f"{name} is neither whole JSON nor JSON Lines. Save one list of objects, or one "
            "object on each line."
        )
    table = table_of_values(name, rows, lines, texts)
    table.rejected = rejected
    return table
