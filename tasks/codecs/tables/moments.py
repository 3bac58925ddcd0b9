"""Read one date or time, in lower case, as seconds since 1970."""

import re
from datetime import UTC, datetime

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
