"""Read dates as people write them, and never guess which of day and month comes first."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array
from tensorprep.tasks.sources.tables.table import Cells, encode, is_text

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_PART = rf"(\d{{1,4}}|(?:{'|'.join(_MONTHS)})[a-z]*)"
_DATE = re.compile(
    rf"{_PART}[-/., ]+{_PART}[-/., ]+(\d{{1,4}})\.?"
    r"(?:[t, ]+(\d\d?):(\d\d)(?::(\d\d))? ?([ap]m)?)?",
)


def read_dates(name: str, cells: Cells, day_first: bool | None) -> Array | None:
    """Seconds since 1970 with NaN for empty cells, or None if the cells are not all dates."""
    if (seconds := _standard(cells)) is not None or not is_text(cells):
        return seconds
    if not any(_DATE.match(word.lower()) for word in cells.drop_null()[:20].to_pylist()):
        return None
    words, positions = encode(cells)
    readings = []
    for order in (True, False) if day_first is None else (day_first,):
        with suppress(ValueError):
            readings.append([_moment(word.lower(), day_first=order) for word in words])
    if not readings:
        strays = [word for word in words if not _is_date(word.lower())]
        if strays and 2 * len(strays) < len(words):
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
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            kind = pa.timestamp("us", zone)
            moments = cells.cast(kind, safe=is_text(cells))
            micros = moments.cast(pa.int64()).cast(pa.float64(), safe=False)
            return np.asarray(pc.divide(micros, 1e6).fill_null(np.nan))
    return None


def _is_date(word: str) -> bool:
    for day_first in (True, False):
        with suppress(ValueError):
            _moment(word, day_first=day_first)
            return True
    return False


def _moment(word: str, *, day_first: bool) -> float:
    if not (found := _DATE.fullmatch(word)):
        raise ValueError(word)
    first, second, third, hour, minute, seconds, half = found.groups()
    if first.isdigit() and len(first) == 4:
        year, month, day = first, second, third
    elif not second.isdigit() or (first.isdigit() and day_first):
        day, month, year = first, second, third
    else:
        month, day, year = first, second, third
    if len(year) != 4 and (len(year) != 2 or ("." in word and len(day + month) < 4)):
        raise ValueError(word)  # more likely a version number, such as 1.2.10
    full_year = datetime.strptime(year, "%y").year if len(year) == 2 else int(year)
    number = int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour or 0)
    clock = hours, int(minute or 0), int(seconds or 0)
    return datetime(full_year, number, int(day), *clock, tzinfo=UTC).timestamp()
