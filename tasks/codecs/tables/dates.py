"""Read dates as people write them, and never guess which of day and month comes first."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, encode, is_text
from tensorprep.tasks.codecs.tables.numbers import Numbers

_DATE_NAME = re.compile(
    r"(?!.*(candi|up|man|vali|to.)date$)(.*date|.*datum|(date|fecha)([\W_].*)?)"
    r"|day|dob|when|created(.at|.on)?"
)
_DAY_NUMBERS = (10_000, 80_000), (1900_01_01, 2100_01_01)  # a spreadsheet's, and such as 20240131

_MONTH_NAMES = (
    "january", "february", "march", "april", "may", "june", "july", "august", "september",
    "october", "november", "december",
)  # fmt: skip
_MONTHS = [name[:3] for name in _MONTH_NAMES]
_ZONES = {
    **dict.fromkeys(("z", "ut", "utc", "gmt"), 0),
    "edt": -4,
    "est": -5,
    "cdt": -5,
    "cst": -6,
    "mdt": -6,
    "mst": -7,
    "pdt": -7,
    "pst": -8,
    "cet": 1,
    "cest": 2,
    "eet": 2,
    "eest": 3,
    "jst": 9,
    "kst": 9,
}
_SIMPLER = (
    (r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|(?<=\d)(st|nd|rd|th)\b| of\b| at\b| \(.*\)$", ""),
    (r" (\d\d)\.(\d\d)\.(\d\d)(?=[. ]|$)", r" \1:\2:\3"),  # Oracle
    (r"^(\d{4})(\d\d)(\d\d)[t_ -]?(\d\d)(\d\d)(\d\d)(z?)$", r"\1-\2-\3 \4:\5:\6\7"),
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)(?=$|[t ])", r"\1-\2-\3"),
    (r"[年月년월]|(?<=^\d{4})m(?=\d)", "-"),
    (r"[日일]", ""),
)
_REPLACEMENTS = [(re.compile(pattern), replacement) for pattern, replacement in _SIMPLER]
_WITH_TIME = re.compile(
    r"(?P<date>.*?)(^|[t_,: ])(?P<hour>\d\d?):(?P<minute>\d\d)(:(?P<second>\d\d([.,]\d+)?))?"
    rf" ?((?P<half>[ap])\.?m\.?)? ?(?P<zone>{'|'.join(_ZONES)})?"
    r" ?((?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?( (?P<year>\d{4}))?"
)
_PART = re.compile(rf"\d+|(?:{'|'.join(_MONTHS)})[a-z]*|q[1-4]")
_GAPS = re.compile(r"[-/.,: ]*")
_DAY, _SERIAL_OF_1970 = 86400, 25569
_LONGEST = 100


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


def moment(word: str, *, day_first: bool, whole: bool = False) -> float:
    """Raises ValueError for what is none. A `whole` one has a day, a month and a year."""
    if len(word) > _LONGEST:
        raise ValueError(word)
    for pattern, replacement in _REPLACEMENTS:
        word = pattern.sub(replacement, word)
    if not whole and re.fullmatch(r"\d+(\.\d+)?", word):
        return _of_number(float(word))
    time = _WITH_TIME.fullmatch(word)
    date = f"{time['date']} {time['year'] or ''}" if time else word
    parts = _PART.findall(date)
    is_plain = _GAPS.fullmatch(_PART.sub("", date)) and not re.search(r"\d{5}", date)
    if not is_plain or (whole and len(parts) != 3):
        raise ValueError(word)
    if time and not parts:
        return _clock(time)
    year, month, day = _day(parts, date, day_first) if len(parts) == 3 else _month(parts, date)
    full_year = datetime.strptime(year, "%y").year if len(year) == 2 else int(year)
    number = int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1
    midnight = datetime(full_year, number, int(day), tzinfo=UTC).timestamp()
    return midnight + (_clock(time) if time else 0)


def _day(parts: list[str], date: str, day_first: bool) -> tuple[str, str, str]:
    first, second, third = parts
    if first.isdigit() and len(first) == 4:
        year, month, day = first, second, third
    elif not second.isdigit() or (first.isdigit() and day_first):
        day, month, year = first, second, third
    else:
        month, day, year = first, second, third
    if len(year) != 4 and (len(year) != 2 or ("." in date and len(day + month) < 4)):
        raise ValueError(date)  # more likely a version number, such as 1.2.10
    return year, month, day


def _month(parts: list[str], date: str) -> tuple[str, str, str]:
    """The first day of a month or a quarter. A spreadsheet writes Jan-60."""
    month, year = sorted(parts, key=lambda part: part.isdigit() and len(part) == 4)
    is_short = re.fullmatch(r"[a-z]{3}-\d\d", date)
    if not is_short and not (len(year) == 4 and 1700 < int(year) < 2200):
        raise ValueError(date)
    if month.isalpha() and not any(name.startswith(month) for name in _MONTH_NAMES):
        raise ValueError(date)
    return year, str(3 * int(month[1]) - 2) if month[0] == "q" else month, "1"


def _clock(time: re.Match[str]) -> float:
    hour, minute = int(time["hour"]), int(time["minute"])
    second = float((time["second"] or "0").replace(",", "."))
    hour = hour % 12 + 12 * (time["half"] == "p") if time["half"] else hour
    if hour > 23 or minute > 59 or second >= 61:
        raise ValueError(time[0])
    ahead = 60 * _ZONES.get(time["zone"], 0)
    if time["sign"]:
        ahead = int(f"{time['sign']}1") * (60 * int(time["hours"]) + int(time["minutes"] or 0))
    return 60 * (60 * hour + minute - ahead) + second


def _of_number(number: float) -> float:
    """A spreadsheet's count of days, or Unix time in any of its units."""
    if 10_000 <= number < 80_000:
        return round((number - _SERIAL_OF_1970) * _DAY)
    for unit in (1, 1e3, 1e6, 1e9):
        if 1e8 <= number / unit < 1e10:
            return number / unit
    raise ValueError(number)
