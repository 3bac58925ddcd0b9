"""Read dates as people write them, and never guess which of day and month comes first."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, encode, is_text
from tensorprep.tasks.codecs.tables.moments import moment
from tensorprep.tasks.codecs.tables.numbers import Numbers

_DATE_NAME = re.compile(
    r"(?!.*(candi|up|man|vali|to.)date$)(.*date|.*datum|(date|fecha)([\W_].*)?)"
    r"|day|dob|when|created(.at|.on)?"
)
_DAY_NUMBERS = (10_000, 80_000), (1900_01_01, 2100_01_01)  # a spreadsheet's, and such as 20240131


def has_dates(cells: Cells) -> bool:
    return is_text(cells) and any(_is_date(word.lower()) for word in cells[:20].to_pylist())


def has_day_numbers(name: str, numbers: Numbers) -> bool:
    """Only its name tells such a column from one of amounts."""
    if not _DATE_NAME.fullmatch(name) or not numbers.found or numbers.strays.any():
        return False
    least, most = np.nanmin(numbers.values), np.nanmax(numbers.values)
    return any(start <= least and most < end for start, end in _DAY_NUMBERS)


def read_dates(name: str, cells: Cells, day_first: bool | None) -> Array | None:
    """Seconds since 1970 with NaN for empty cells, or None if the cells are not all dates."""
    if (seconds := _standard(cells)) is not None:
        return seconds
    words, positions = encode(cells)
    if words and all(map(_is_season_or_ratio, words)):
        return None
    readings = []
    for order in (True, False) if day_first is None else (day_first,):
        with suppress(ValueError):
            readings.append([moment(word.lower(), day_first=order) for word in words])
    if not readings:
        strays = [word for word in words if not _is_date(word.lower())]
        if strays and 2 * sum(_is_date(word.lower(), whole=True) for word in words) > len(words):
            raise UsageError(
                f"The column '{name}' holds dates, but also {strays[0][:40]!r}. Correct that, or "
                f"list it in the source's `missing:`, or set `columns: {{{name}: category}}`."
            )
        return None
    for word, one, other in zip(words, readings[0], readings[-1], strict=True):
        if one != other:
            raise UsageError(
                f"{word!r} in the column '{name}' may start with the day or with the month. "
                "Set the source's `day_first: true` or `day_first: false`."
            )
    return np.array([*readings[0], np.nan])[positions]


def _standard(cells: Cells) -> Array | None:
    """ISO 8601 text, or a column that holds dates as such."""
    for zone in (None, "UTC") if is_text(cells) or pa.types.is_temporal(cells.type) else ():
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            kind = pa.timestamp("us", zone)
            moments = cells.cast(kind, safe=is_text(cells))
            micros = moments.cast(pa.int64()).cast(pa.float64(), safe=False)
            return np.asarray(pc.divide(micros, 1e6).fill_null(np.nan))
    return None


def _is_season_or_ratio(word: str) -> bool:
    """Such as 2010-11 and 1:20."""
    season = re.fullmatch(r"\d\d(\d\d)[-/](\d\d)", word)
    return int(season[1]) + 1 == int(season[2]) if season else bool(re.fullmatch(r"\d:\d\d", word))


def _is_date(word: str, *, whole: bool = False) -> bool:
    for day_first in (True, False):
        with suppress(ValueError):
            moment(word, day_first=day_first, whole=whole)
            return True
    return False
