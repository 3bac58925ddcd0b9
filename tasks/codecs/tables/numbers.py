"""Read numbers as people write them, with their units, and never guess between two readings."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError, some
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    as_mask,
    bytes_of,
    chunks_of,
    distinct,
    is_null,
    is_text,
)
from tensorprep.tasks.codecs.tables.formats.settings import Dialect
from tensorprep.tasks.core.remarks import UnclearError

MISSING_WORDS = (
    "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n", "-", "--", "\u2013",
    "\u2014", "?", ".", "inf", "-inf", "+inf", "infinity", "-infinity",
)  # fmt: skip
_UNITS = "[$€£¥₩₹]|%$"
_SPACES = "[ '\u2019\u00a0\u202f\u2009]"
_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_SAMPLE = 1000

_CURRENCIES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|RUB|PLN|SEK|Rs\\.?"
_SYMBOLS = (
    r"[nµμumck]?m[23²³]?|[µμmk]?g|[mdc]?[lL]|[nµμm]?s|sec|min|h|hrs?|ft|mi|lbs?|oz|°[CF]?|mph|kmh"
    r"|[kMG]?Hz|[kKMGT]i?B|[kM]?Wh?|m?V|mAh?|[hk]?Pa|bar|psi|[kM]?cal|k?J|dB|ppm|px|cc|b?hp|rpm"
)
_KNOWN = rf"^({_SYMBOLS}|{_CURRENCIES}|(second|minute|hour|day|week|month|year|mile)s?)(/.+)?$"
_NUMBER = r"[-+−]?[\d.,]*\d"  # noqa: RUF001
_UNIT = r"[\pL°][\pL°²³/%.]{0,11}[23]?"
_WITH_UNIT = (
    rf"^(?:(?P<before>{_CURRENCIES})\pZ?)?(?P<number>{_NUMBER}(?:\pZ\d{{3}}[\d.,]*)*)"
    rf"(?P<gap>\pZ?)(?P<after>{_UNIT})?$"
)
_EXPONENT = r"\d[eE]\d$"
_SIGNS = "[$€£¥₩₹]"
# A word for what is counted, as in "3 rooms", but not in "3 pm" or "3 Broadway".
_COUNTED = re.compile(r"(?![ap]\.?m\.?$)[^A-Z]+")
_FEW_VALUES = 16  # so few, as in "1 week", "6 months" and "never", make good categories


def _pattern(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}((\{thousands}\d{{2,3}})*\{thousands}\d{{3}}|({_SPACES}\d{{3}})+)"
    return rf"^[-+]?(({grouped}|\d+)(\{decimal}\d*)?|\{decimal}\d+)([eE][-+]?\d+)?$"


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


@dataclass
class Numbers:
    values: Array  # float64, with NaN for what is missing or is no number
    strays: Array  # true for the cells that are neither numbers nor missing
    unit: str | None = None  # that the cells have after or before their numbers

    @property
    def found(self) -> int:
        return int((~np.isnan(self.values)).sum())


class NumberReader:
    """Reads the numbers in some rows, and remembers how each column is written."""

    def __init__(self, rows: Combined, source: Dialect) -> None:
        self._rows, self._decimal = rows, source.decimal
        self._missing = pa.array(
            [*MISSING_WORDS, *(word.strip().lower() for word in source.missing)]
        )
        self.day_first = source.day_first
        self.marks: dict[str, str] = {}  # each column's decimal mark
        self.orders: dict[str, bool] = {}  # for each column of dates, whether the day comes first
        self.is_settled = False  # `marks` come from all parts, and this one's cells have no say
        self.sentinels = [float(word) for word in source.missing if re.match(_PLAIN, word.strip())]

    def read(self, name: str, cells: Cells) -> Numbers:
        numbers = self._parse(name, cells)
        if self.sentinels:  # by value, since -999 may be written -999.0, or be no text at all
            is_narrow = pa.types.is_float32(cells.type)
            sentinels = np.array(self.sentinels, np.float32 if is_narrow else np.float64)
            numbers.values[np.isin(numbers.values, sentinels)] = np.nan
        return numbers

    def without_missing(self, words: Cells) -> Cells:
        """Return the cells with null for each word that stands for a missing value."""
        return pc.if_else(pc.is_in(pc.utf8_lower(words), self._missing), None, words)

    def require_no_strays(self, name: str, cells: Cells, numbers: Numbers, remedy: str) -> None:
        if numbers.strays.any():
            row = int(numbers.strays.argmax())
            word = cells[row].as_py()[:40]
            raise UsageError(
                f"The column '{name}' holds numbers, but {self._rows.place(row)} has {word!r}. "
                f"Correct it, or set the source's `missing: [{word!r}]` or `{remedy}`."
            )

    def _parse(self, name: str, cells: Cells) -> Numbers:
        if not is_text(cells):
            return _numbers(cells.cast(pa.float64(), safe=False), np.zeros(len(cells), bool))
        if _starts_plain(cells) and self._mark(name, cells, plain=True) == ".":
            with suppress(pa.ArrowInvalid):  # a later cell is not
                return _numbers(cells.cast(pa.float64()), np.zeros(len(cells), bool))
        words, positions = distinct(cells)
        bare, unit = _without_unit(name, self._bare(words))
        mark = self.marks[name] = self._mark(name, bare)
        is_number = pc.match_substring_regex(bare, _PATTERNS[mark])
        if 2 * as_mask(is_number).sum() > len(words):
            _require_one_currency(name, words.filter(is_number))
        digits = pc.replace_substring_regex(bare, f"{_SPACES}|\\{',' if mark == '.' else '.'}", "")
        values = pc.if_else(is_number, pc.replace_substring(digits, ",", "."), None).cast(
            pa.float64()
        )
        values = pc.if_else(pc.ends_with(words, "%"), pc.divide(values, 100), values)
        of_words = _numbers(values, ~as_mask(is_number) & ~is_null(bare))
        return Numbers(of_words.values[positions], of_words.strays[positions], unit)

    def _bare(self, words: Cells) -> Cells:
        """Return words without $ or %, with a plain minus, and null for missing numbers."""
        words = self.without_missing(words)
        bare = pc.replace_substring_regex(pc.replace_substring(words, "\u2212", "-"), _UNITS, "")
        return pc.replace_substring_regex(pc.utf8_trim_whitespace(bare), r"^\((.*\d)\)$", r"-\1")

    def _mark(self, name: str, words: Cells, *, plain: bool = False) -> str:
        """Return the decimal mark: as set, else as this column shows it, else as others do."""
        if self._decimal or self.is_settled:
            return self._decimal or self.marks.get(name, ".")
        if plain and not self._may_group_with_dots:
            return "."
        fits = _fits(words)
        shown = {mark: int((fits[mark] & ~fits[other]).sum()) for mark, other in (".,", ",.")}
        if any(shown.values()):
            return max(shown, key=shown.__getitem__)
        unclear = fits["."] & as_mask(pc.match_substring_regex(words, "[.,]"))
        if not unclear.any() or 2 * fits["."].sum() <= len(words) - words.null_count:
            return "."
        word = words[int(unclear.argmax())].as_py()
        if len(self._marks_elsewhere) == 1:
            return next(iter(self._marks_elsewhere))
        if "." in word and not self._may_group_with_dots:
            return "."
        raise UsageError(
            f"{word!r} in the column '{name}' of {self._rows.tables[0].name} may have a decimal "
            'mark or a thousands separator. Set the source\'s `decimal: "."` or `decimal: ","`.'
        )

    @cached_property
    def _may_group_with_dots(self) -> bool:
        tables = self._rows.tables
        return any(table.delimiter == ";" for table in tables) or "," in self._marks_in_texts

    @cached_property
    def _marks_elsewhere(self) -> set[str]:
        # Amounts may show a point, but never a comma.
        return self._marks_in_texts | self._marks_in(self._rows.amounts.values())

    @cached_property
    def _marks_in_texts(self) -> set[str]:
        columns = (cells for table in self._rows.tables for cells in table.columns.values())
        return self._marks_in(filter(is_text, columns))

    def _marks_in(self, columns: Iterable[Cells]) -> set[str]:
        marks = set()
        for cells in columns:
            words = self._bare(cells[:_SAMPLE]).drop_null()
            fits = _fits(words)
            for mark, other in (".,", ",."):
                if fits[mark].sum() > max(fits[other].sum(), len(words) / 2):
                    marks.add(mark)
        return marks


def has_leading_zeros(cells: Cells) -> bool:
    """Return whether any cell is like 007 or a postcode, and so a name and not an amount."""
    chunks = filter(_may_have_leading_zeros, chunks_of(cells)) if is_text(cells) else ()
    return any(as_mask(pc.match_substring_regex(chunk, r"^0\d+$")).any() for chunk in chunks)


def shows_a_point(words: Cells) -> bool:
    """Return whether any word is a number only if the decimal mark is a point."""
    fits = _fits(words)
    return bool((fits["."] & ~fits[","]).any())


def _may_have_leading_zeros(chunk: Cells) -> bool:
    edges, content = bytes_of(chunk)
    if len(content) < 2:
        return False
    first, second = (part.take(edges[:-1], mode="clip") for part in (content, content[1:]))
    return bool(((first == ord("0")) & (second != ord(".")) & (np.diff(edges) > 1)).any())


def _fits(words: Cells) -> dict[str, Array]:
    return {mark: as_mask(pc.match_substring_regex(words, p)) for mark, p in _PATTERNS.items()}


def _starts_plain(cells: Cells) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells[:_SAMPLE], _PLAIN), min_count=0).as_py())


def _numbers(values: Cells, strays: Array) -> Numbers:
    found = np.asarray(values.fill_null(np.nan), np.float64)
    # One bit pattern for each value, since rows are keyed by their bytes; -0.0 + 0.0 is 0.0.
    return Numbers(np.where(np.isfinite(found), found + 0.0, np.nan), strays)


def _without_unit(name: str, words: Cells) -> tuple[Cells, str | None]:
    """Return a column's distinct words without the unit that most of them have, and that unit."""
    parts = pc.extract_regex(words, _WITH_UNIT)
    is_amount = as_mask(parts.is_valid()) & ~as_mask(pc.match_substring_regex(words, _EXPONENT))
    has_unit = is_amount & as_mask(pc.match_substring_regex(words, r"[\pL°]"))
    if 2 * has_unit.sum() <= len(words) - words.null_count:
        return words, None
    before, numbers, gaps, after = (
        np.array(pc.struct_field(parts, at).fill_null("").to_pylist(), object) for at in range(4)
    )
    units = np.where(before == "", after, before)
    spellings = sorted({*units[has_unit]})
    are_known = as_mask(pc.match_substring_regex(pa.array(spellings), _KNOWN)).all()
    if len({_singular(unit) for unit in spellings}) > 1:
        if are_known and has_unit.sum() > _FEW_VALUES:
            raise _several(name, spellings)
        return words, None
    has_fractions = any("." in number or "," in number for number in numbers[has_unit])
    is_word = (gaps[has_unit] != "").all() and _COUNTED.fullmatch(spellings[0])
    has_others = (~has_unit & ~is_null(words) & (numbers != "0")).any()
    if not has_fractions and (
        not (are_known or is_word) or (has_others and len(words) <= _FEW_VALUES)
    ):
        return words, None
    # Beside "1.2k", a bare 900 may well be in another unit, and so becomes a stray.
    is_bare = is_amount & ~has_unit & (numbers != "0") & (not are_known)
    bare = pc.if_else(is_amount & ~is_bare, pa.array(numbers, words.type), words)
    return pc.if_else(is_bare, pa.scalar("?", words.type), bare), _singular(spellings[0])


def _require_one_currency(name: str, words: Cells) -> None:
    """Stop if a column's amounts have different currency signs."""
    signs = pc.struct_field(pc.extract_regex(words, f"(?P<sign>{_SIGNS})"), 0)
    if len(found := pc.unique(signs).drop_null()) > 1:
        raise _several(name, sorted(found.to_pylist()))


def _singular(unit: str) -> str:
    """Return one spelling of a unit. Case tells mW from MW, but not kg from KG."""
    unit = unit.removesuffix(".")
    unit = unit if unit[:1] == "M" and len(unit) < 4 and unit != "MM" else unit.lower()
    return re.sub("(?<=[a-z][a-oq-z])s$", "", unit)


def _several(name: str, units: list[str]) -> UnclearError:
    evidence = f"The column '{name}' has amounts in several units: {some(units)}."
    readings = {
        "Leave it out.": {"columns": {name: "ignore"}},
        "Each value is a category.": {"columns": {name: "category"}},
    }
    return UnclearError((f"{evidence} Convert them to one.", readings))
