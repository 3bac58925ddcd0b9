"""Give a column the type in which conditions compare it, and in which metadata keeps it."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array
from tensorprep.storage.meta.rows import TEXT
from tensorprep.tasks.codecs.tables.dates import is_whole_date, read_dates
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    as_mask,
    as_text,
    is_list,
    is_text,
)
from tensorprep.tasks.codecs.tables.numbers import NumberReader, has_leading_zeros

DATE = pa.timestamp("us")

_SAMPLE = 100
_LIKE_A_NUMBER = re.compile(r"\W{0,4}([A-Z]{3} ?)?\d[\d\W]*([eE][-+]?\d+|[^\W\d][\w/.]{0,11})?")
_WHOLE, _YEAR, _TRUTH = r"^-?\d+$", r"^[12]\d{3}$", "(?i)^(true|false)$"
_TOO_LONG = r"^\d{16,}$"  # for a float64 to hold exactly


def typed(
    name: str, cells: Cells, kind: str | None, reader: NumberReader, *, keeps_words: bool = False
) -> Cells:
    """Return numbers, dates or truth values if all cells are such, and otherwise texts.

    `kind` is what `columns:` says. With `keeps_words`, cells such as "True" and "3 stars" stay as
    they are. It raises a UsageError if the cells have two readings.
    """
    if kind == "date":
        return _required_dates(name, cells, reader)
    if kind == "category":
        return as_text(cells).cast(TEXT)
    if not is_text(cells):
        cells = plain(cells)
        if reader.sentinels and is_number(cells):
            is_missing = pc.is_in(cells.cast(pa.float64(), safe=False), pa.array(reader.sentinels))
            return pc.if_else(is_missing, None, cells)
        return cells
    sample = _sample(cells, reader)
    if kind == "number" or (sample and all(map(_LIKE_A_NUMBER.fullmatch, sample))):
        found = _numbers(name, cells, reader, is_asked=bool(kind), takes_units=not keeps_words)
        if found is not None:
            return found
    if sample and is_whole_date(sample[0]):
        with suppress(pa.ArrowInvalid):  # unless they are ISO 8601 without a zone
            cells[:_SAMPLE].cast(DATE)
            return cells.cast(DATE)
        seconds = read_dates(name, reader.without_missing(cells), reader)
        return cells.cast(TEXT) if seconds is None else as_dates(seconds)
    if not keeps_words and sample and re.match(_TRUTH, sample[0]):
        words = pc.utf8_lower(reader.without_missing(cells))
        if _all_match(words, _TRUTH):
            return pc.equal(words, "true")
    return cells.cast(TEXT)


def plain(cells: Cells) -> Cells:
    """Return cells of any simple type in one of the few types that metadata has."""
    kind = cells.type
    if is_list(cells):
        lists = cells.combine_chunks() if hasattr(cells, "chunks") else cells
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)
        edges = np.append(0, lengths.cumsum())
        return pa.LargeListArray.from_arrays(edges, plain(lists.flatten()), mask=lists.is_null())
    if pa.types.is_floating(kind):
        cells = cells.cast(pa.float32()) if kind == pa.float16() else cells
        is_nan = pc.is_nan(cells)  # SQL takes it for the greatest number
        return pc.if_else(is_nan, None, cells) if pc.any(is_nan).as_py() else cells
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return cells.cast(DATE, safe=False)
    if pa.types.is_decimal(kind) and kind.scale:
        return as_text(cells).cast(pa.float64())  # the direct cast is off by a bit
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64())
    return cells if pa.types.is_boolean(kind) else as_text(cells).cast(TEXT)


def is_number(cells: Cells) -> bool:
    return bool(pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type))


def as_dates(seconds: Array) -> Cells:
    micros = np.rint(np.nan_to_num(seconds) * 1e6).astype(np.int64)
    return pa.array(micros, DATE, mask=np.isnan(seconds))


def _sample(cells: Cells, reader: NumberReader) -> list[str]:
    """Return the first few words that do not stand for a missing value."""
    if not len(found := reader.without_missing(cells[:_SAMPLE]).drop_null()):
        found = reader.without_missing(cells).drop_null()
    return list(found[:_SAMPLE].to_pylist())


def _all_match(words: Cells, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(words, pattern)).as_py())


def _numbers(
    name: str, cells: Cells, reader: NumberReader, *, is_asked: bool, takes_units: bool
) -> Cells | None:
    if not is_asked and has_leading_zeros(cells):
        return None
    if not reader.sentinels and _all_match(cells[:_SAMPLE], _WHOLE):
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64())
    numbers = reader.read(name, cells)
    if is_asked:
        reader.require_no_strays(name, cells, numbers, f"columns: {{{name}: category}}")
    elif numbers.strays.any() or (numbers.unit and not takes_units):
        return None
    values, is_absent = numbers.values, np.isnan(numbers.values)
    present = values[~is_absent]
    if np.abs(present).max(initial=0) >= 2**53:
        if not is_asked and as_mask(pc.match_substring_regex(cells, _TOO_LONG)).any():
            return None
    elif (present == np.rint(present)).all():
        return pa.array(np.nan_to_num(values).astype(np.int64), mask=is_absent)
    return pa.array(values, mask=is_absent)


def _required_dates(name: str, cells: Cells, reader: NumberReader) -> Cells:
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        return plain(cells)
    words = reader.without_missing(as_text(cells))
    if _all_match(words, _YEAR):
        return pc.strptime(words, "%Y", "us")
    if (seconds := read_dates(name, words, reader)) is None:
        raise UsageError(
            f"The column '{name}' must hold dates such as 2024-01-31 or 2024-01-31 09:30, but "
            f"starts with {words.drop_null()[0].as_py()[:40]!r}. Rewrite it, or name another."
        )
    return as_dates(seconds)
