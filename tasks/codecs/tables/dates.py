"""Read dates as people write them, and never guess which of day and month comes first."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import parser, parserinfo

from tensorprep.errors import UsageError
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, encode, is_text
from tensorprep.tasks.codecs.tables.numbers import NumberReader, Numbers

DATE_NAME = re.compile(
    r"(?!.*(candi|up|man|vali|to.)date$)(.*date|.*datum|(date|fecha)([\W_].*)?)"
    r"|day|dob|when|created(.at|.on)?"
)
_DAY_NUMBERS = (10_000, 80_000), (1900_01_01, 2100_01_01)  # a spreadsheet's, and such as 20240131

_ZONES = {
    "z": 0, "ut": 0, "utc": 0, "gmt": 0, "edt": -4, "est": -5, "cdt": -5, "cst": -6, "mdt": -6,
    "mst": -7, "pdt": -7, "pst": -8, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9, "kst": 9,
}  # fmt: skip
_MONTHS = [names[-1].lower() for names in parserinfo.MONTHS]
_SIMPLER = (
    (r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|(?<=\d)(st|nd|rd|th)\b| of\b| at\b| \(.*\)$", ""),
    (r" (\d\d)\.(\d\d)\.(\d\d)(?=[. ]|$)", r" \1:\2:\3"),  # Oracle
    (r"^(\d{4})(\d\d)(\d\d)[t_ -]?(\d\d)(\d\d)(\d\d)(z?)$", r"\1-\2-\3 \4:\5:\6\7"),
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)(?=$|[t ])", r"\1-\2-\3"),
    (r"[年月년월]|(?<=^\d{4})m(?=\d)", "-"),
    (r"[日일]", ""),
)
_REPLACEMENTS = [(re.compile(pattern), replacement) for pattern, replacement in _SIMPLER]
# dateutil reads nearly anything, so it only gets what has the shape of a date or a time.
_WITH_TIME = re.compile(
    r"(?P<date>.*?)(^|[t_,: ])(?P<clock>\d\d?:\d\d)(:(?P<second>\d\d([.,]\d+)?))?"
    rf" ?((?P<half>[ap])\.?m\.?)? ?(?P<zone>{'|'.join(_ZONES)})?"
    r" ?((?P<hours>[-+]\d\d?):?(?P<minutes>\d\d)?)?( (?P<year>\d{4}))?"
)
_PART = re.compile(rf"\d+|(?:{'|'.join(name[:3] for name in _MONTHS)})[a-z]*|q[1-4]")
_GAPS = re.compile(r"[-/.,: ]*")
_DAY, _SERIAL_OF_1970 = 86400, 25569
_LONGEST, _REMEMBERED = 100, 2**16


def has_dates(cells: Cells) -> bool:
    return is_text(cells) and any(_is_date(word.lower()) for word in cells[:20].to_pylist())


def is_whole_date(word: str) -> bool:
    """Return whether a word has a year, a month and a day."""
    return bool(readings_of(word))


def readings_of(word: str) -> set[float]:
    """Return the seconds since 1970 that a whole date may stand for: none, one or two."""
    readings = set()
    for day_first in (True, False):
        with suppress(ValueError):
            readings.add(_moment(word.lower(), day_first=day_first, whole=True))
    return readings


def has_day_numbers(name: str, numbers: Numbers) -> bool:
    """Return whether numbers stand for days. Only the column's name tells them from amounts."""
    if not DATE_NAME.fullmatch(name) or not numbers.found or numbers.strays.any():
        return False
    least, most = np.nanmin(numbers.values), np.nanmax(numbers.values)
    return any(start <= least and most < end for start, end in _DAY_NUMBERS)


def read_dates(name: str, cells: Cells, reader: NumberReader) -> Array | None:
    """Return seconds since 1970 with NaN for empty cells, or None unless all cells are dates."""
    if (seconds := _standard(cells)) is not None:
        return seconds
    words, positions = encode(cells)
    if words and all(map(_is_season_or_ratio, words)):
        return None
    readings, day_first = [], reader.orders.get(name, reader.day_first)
    for order in (True, False) if day_first is None else (day_first,):
        with suppress(ValueError):
            readings.append([_moment(word.lower(), day_first=order) for word in words])
            reader.orders[name] = order
    if not readings:
        strays = [word for word in words if not _is_date(word.lower())]
        if strays and 2 * sum(map(is_whole_date, words)) > len(words):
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
    """Return the seconds of ISO 8601 text or of Arrow's own dates, and None for other cells."""
    for zone in (None, "UTC") if is_text(cells) or pa.types.is_temporal(cells.type) else ():
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            kind = pa.timestamp("us", zone)
            moments = cells.cast(kind, safe=is_text(cells))
            micros = moments.cast(pa.int64()).cast(pa.float64(), safe=False)
            return np.asarray(pc.divide(micros, 1e6).fill_null(np.nan))
    return None


def _is_season_or_ratio(word: str) -> bool:
    """Return whether a word is like 2010-11 or 1:20."""
    season = re.fullmatch(r"\d\d(\d\d)[-/](\d\d)", word)
    return int(season[1]) + 1 == int(season[2]) if season else bool(re.fullmatch(r"\d:\d\d", word))


def _is_date(word: str) -> bool:
    for day_first in (True, False):
        with suppress(ValueError):
            _moment(word, day_first=day_first)
            return True
    return False


class _Calendar(parserinfo):
    """Takes 69 to 99 for the last century, where dateutil would go by today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if century_specified or year > 99 else 1969 + (year - 69) % 100


_parse = partial(parser(_Calendar()).parse, default=datetime(1970, 1, 1, tzinfo=UTC))


def _moment(word: str, *, day_first: bool, whole: bool = False) -> float:
    """Return the seconds since 1970, or raise ValueError. A `whole` date has all three parts."""
    if len(word) > _LONGEST:
        raise ValueError(word)
    for pattern, replacement in _REPLACEMENTS:
        word = pattern.sub(replacement, word)
    if not whole and re.fullmatch(r"\d+(\.\d+)?", word):
        return _of_number(float(word))
    if not (time := _WITH_TIME.fullmatch(word)):
        return _midnight(word, day_first, whole)
    # A float keeps the nanoseconds and the leap seconds that a datetime would lose.
    if (second := float((time["second"] or "0").replace(",", "."))) >= 61:
        raise ValueError(word)
    offset = time["hours"] and f"{time['hours']}:{time['minutes'] or '00'}"
    seconds = _clock(time["clock"], time["half"], offset or f"{_ZONES.get(time['zone'], 0):+}")
    date = f"{time['date']} {time['year'] or ''}"
    is_undated = not whole and _GAPS.fullmatch(date)
    return (0 if is_undated else _midnight(date, day_first, whole)) + (seconds + second)


@lru_cache(_REMEMBERED)
def _clock(clock: str, half: str | None, offset: str) -> float:
    """Return the seconds from midnight in UTC to a time such as 9:30."""
    if half:  # some exporters write 13:00 PM
        clock = f"{int(clock[:-3]) % 12}{clock[-3:]} {half}m"
    return _parse(f"{clock} {offset}").timestamp()


@lru_cache(_REMEMBERED)
def _midnight(date: str, day_first: bool, whole: bool) -> float:
    """Return the start of a day, a month or a quarter."""
    parts = _PART.findall(date)
    is_plain = _GAPS.fullmatch(_PART.sub("", date)) and not re.search(r"\d{5}", date)
    if not is_plain or (whole and len(parts) != 3):
        raise ValueError(date)
    first, second, third = parts if len(parts) == 3 else _first_day(parts, date)
    year_first = first.isdigit() and len(first) == 4
    day_first = not year_first and (not second.isdigit() or (first.isdigit() and day_first))
    year, day = (first, third) if year_first else (third, first if day_first else second)
    is_version = "." in date and len(first + second) < 4  # such as 1.2.10
    if not year.isdigit() or (len(year) != 4 and (len(year) != 2 or is_version)):
        raise ValueError(date)
    others = (second, third) if year_first else (first, second)
    text = "-".join(str(int(part)) if part.isdigit() else part[:3] for part in others)
    found = _parse(f"{text}-{year}", dayfirst=day_first)
    if (found.day, found.year % 100) != (int(day), int(year) % 100):  # it swaps what does not fit
        raise ValueError(date)
    return found.timestamp()


def _first_day(parts: list[str], date: str) -> tuple[str, str, str]:
    """Return the parts of the first day of a month or a quarter. A spreadsheet writes Jan-60."""
    month, year = sorted(parts, key=lambda part: part.isdigit() and len(part) == 4)
    is_short = re.fullmatch(r"[a-z]{3}-\d\d", date)
    if not is_short and not (len(year) == 4 and 1700 < int(year) < 2200):
        raise ValueError(date)
    if month.isalpha() and not any(name.startswith(month) for name in _MONTHS):
        raise ValueError(date)
    month = str(3 * int(month[1]) - 2) if month[0] == "q" else month
    return ("1", month, year) if is_short else (year, month, "1")


def _of_number(number: float) -> float:
    """Return the seconds for a spreadsheet's count of days, or for Unix time in any unit."""
    if 10_000 <= number < 80_000:
        return round((number - _SERIAL_OF_1970) * _DAY)
    for unit in (1, 1e3, 1e6, 1e9):
        if 1e8 <= number / unit < 1e10:
            return number / unit
    raise ValueError(number)
