"""Match the categories of new samples with those that a fit has seen."""

import inspect
import warnings
from contextlib import suppress
from traceback import walk_stack

import pyarrow as pa

from tensorprep.errors import UsageError, some
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, encode, is_null, is_text

_INSIDE = ("tensorprep.", "contextlib")
# pandas reads each of these as NaN.
_NOTHING = {
    "", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN",
    "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null",
}  # fmt: skip


def as_in_training(name: str, cells: Cells, known: list[str] | None, *, are_values: bool) -> Cells:
    """A data frame has NaN, 7 and True where its file had NA, 007 and TRUE. "" is an empty cell."""
    if pa.types.is_nested(cells.type):
        return cells
    if known is None:
        if are_values and (cells.null_count or not is_text(cells)):
            _warn(
                f"The column '{name}' has values that a file may have spelled otherwise, such as "
                "NaN for NA, and no fit tells how. Give the file's path, or its cells as text."
            )
        return cells
    words, positions = encode(cells)
    spellings: dict[object, list[str]] = {}
    for word in sorted(known):
        spellings.setdefault(_value(word), []).append(word)
    given, unseen = [*words, ""] if is_null(cells).any() else words, []
    for at, word in enumerate(given):
        is_truth = word.lower() in ("true", "false") and word not in known
        was_parsed = is_truth or (are_values and not (word and is_text(cells)))
        same = spellings.get(_value(word), []) if was_parsed else {word}.intersection(known)
        if not same:
            unseen.append(repr(word))
            continue
        given[at] = word if word in same else min(same)
        if len(same) > 1:
            raise UsageError(
                f"The column '{name}' has a value that may stand for any of "
                f"{some(map(repr, same))}. Give the file's path, or its cells as text, with "
                "'' for an empty one."
            )
    if unseen:
        _warn(
            f"The column '{name}' has categories that the fit has not seen: {some(unseen)}. "
            "Its features are all zero there."
        )
    return pa.array([word or None for word in given], pa.string()).take(
        positions % max(len(given), 1)
    )


def _value(word: str) -> object:
    if word in _NOTHING:
        return None
    with suppress(ValueError):
        return float(word) if "." in word or "e" in word.lower() else int(word)
    return word.lower() if word.lower() in ("true", "false") else word


def _warn(message: str) -> None:
    """In the name of whoever called into tensorprep."""
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe())
    ]
    depth = next(at for at, name in enumerate(modules) if not name.startswith(_INSIDE))
    warnings.warn(message, stacklevel=depth + 1)
