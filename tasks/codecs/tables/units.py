"""Tell a number with a unit, such as 39.1 mm, from a name that has digits, such as 12B."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import some
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, as_mask, is_null
from tensorprep.tasks.core.remarks import UnclearError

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


def without_unit(name: str, words: Cells) -> tuple[Cells, str | None]:
    """A column's distinct words without the unit that most of them have, and that unit."""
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


def require_one_currency(name: str, words: Cells) -> None:
    """Stop if a column's amounts have different currency signs."""
    signs = pc.struct_field(pc.extract_regex(words, f"(?P<sign>{_SIGNS})"), 0)
    if len(found := pc.unique(signs).drop_null()) > 1:
        raise _several(name, sorted(found.to_pylist()))


def _singular(unit: str) -> str:
    """Case tells mW from MW, but not kg from KG."""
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
