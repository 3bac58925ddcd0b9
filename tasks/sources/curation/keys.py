"""Find each row's line in a joined table, by keys as people type them.

Exact keys are paired first. What is left is paired without folders and suffixes, if the keys name
files, and then once more without case, spaces and leading zeros.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.meta.rows import TEXT
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, as_mask, as_text, is_null
from tensorprep.tasks.sources.curation.engine import closed_engine
from tensorprep.tasks.sources.fields.kinds import KINDS

_BETWEEN = "\x1f"  # the columns of a key that has several
_SUFFIXES = sorted({suffix[1:] for kind in KINDS.values() for suffix in kind.suffixes})
_SUFFIX = rf"(?i)\.({'|'.join(_SUFFIXES)})$"
_SAMPLE, _ROWS_IN_A_TASK = 200, 2**16
_OF_CODES = r"^[\w-]+$", r"[a-z]\d*[A-Z]", r"\d.*[A-Za-z]"
_LOOSER = (
    (r" 00:00:00(\.0+)?z?($|\x1f)", r"\2"),  # a date that a spreadsheet has made a time
    (r"\s+", ""),
    (r"(^|[/\\\x1f])0+(\d)", r"\1\2"),
    (r"(^|\x1f)(-?\d+)\.0+($|\x1f)", r"\1\2\3"),
)


@dataclass
class Ambiguity(Exception):
    """Two lines fit one row, or one line fits two rows that it cannot both be for."""

    rows: list[int]
    lines: list[int]


class Matches(NamedTuple):
    lines: Positions  # for each row, or -1
    is_loose: Array  # for each row, whether it took another spelling to find its line


def as_key(columns: list[Cells]) -> Cells:
    """Return one text for each row, which is null if any of its cells is."""
    texts = [as_text(cells).cast(TEXT) for cells in columns]
    key = pc.binary_join_element_wise(*texts, pa.scalar(_BETWEEN, TEXT)) if texts[1:] else texts[0]
    return key.combine_chunks() if hasattr(key, "chunks") else key


def shown(key: Cells, at: int) -> str:
    return repr(str(key[at].as_py() or "").replace(_BETWEEN, ", ")[:80])


def match(wanted: Cells, keys: Cells, *, are_ids: bool) -> Matches:
    """Pair the rows' `wanted` keys with the lines' `keys`.

    If they `are_ids`, or name files, a line is for one row, and so not for 7 and 007 both.
    """
    are_files = any(_have_suffixes(cells[:_SAMPLE]).any() for cells in (wanted, keys))
    with closed_engine(keeps_order=False) as engine:
        pairs = _Pairs(wanted, keys, engine, is_exclusive=are_ids or are_files)
        return _matched(pairs, wanted, keys, are_files=are_files)


def _matched(pairs: "_Pairs", wanted: Cells, keys: Cells, *, are_files: bool) -> Matches:
    rows, lines = pairs.left()
    pairs.match(rows, lines, _at(wanted, rows), _at(keys, lines))
    is_loose = np.zeros(len(wanted), bool)
    has_case = not are_files and all(map(_are_codes, (wanted, keys)))
    for spelling in (None, _loosely) if are_files else (partial(_loosely, keeps_case=has_case),):
        rows, lines = pairs.left()
        if not (len(rows) and len(lines)):
            break
        ours, theirs = _at(wanted, rows), _at(keys, lines)
        if spelling:
            is_loose[rows], ours, theirs = True, spelling(ours), spelling(theirs)
        if not are_files:
            pairs.match(rows, lines, ours, theirs)
            continue
        for some_rows, some_lines, *ends in _ends(_Paths.of(ours), _Paths.of(theirs)):
            pairs.match(rows[some_rows], lines[some_lines], *ends)
    return Matches(pairs.lines, is_loose & (pairs.lines >= 0))


class _Pairs:
    """The line that each row has so far."""

    def __init__(self, wanted: Cells, keys: Cells, engine: Any, *, is_exclusive: bool) -> None:
        self.lines, self._wanted = np.full(len(wanted), -1), wanted
        self._is_open, self._is_free = ~is_null(wanted), ~is_null(keys)
        self._engine, self._is_exclusive = engine, is_exclusive

    def left(self) -> tuple[Positions, Positions]:
        return np.flatnonzero(self._is_open), np.flatnonzero(self._is_free)

    def match(self, rows: Positions, lines: Positions, ours: Cells, theirs: Cells) -> None:
        """Pair those of some rows and lines that are left, and are spelled alike."""
        is_open, is_free = self._is_open[rows], self._is_free[lines]
        sides = {"ours": ([ours, rows], is_open), "theirs": ([theirs, lines], is_free)}
        for name, (columns, is_left) in sides.items():
            table = pa.table(columns, ["key", name])
            table = table if is_left.all() else table.filter(is_left)
            self._engine.register(
                name, pa.Table.from_batches(table.to_batches(_ROWS_IN_A_TASK), table.schema)
            )
        # With one pair more than there are rows, some row has two, which is all that is needed.
        pairs = self._engine.sql(
            "SELECT ours.ours, theirs.theirs FROM ours JOIN theirs USING (key)"
        )
        rows, lines = map(np.asarray, pairs.limit(len(rows) + 1).to_arrow_table().columns)
        for row in np.flatnonzero(np.bincount(rows) > 1)[:1].tolist():
            raise Ambiguity([row], np.sort(lines[rows == row])[:2].tolist())
        self.lines[rows], self._is_open[rows] = lines, False
        if self._is_exclusive:
            self._require_one_key_each(rows, lines)
            self._is_free[lines] = False

    def _require_one_key_each(self, rows: Positions, lines: Positions) -> None:
        (last := np.empty(len(self._is_free), np.int64))[lines] = rows
        rows, lines = rows[is_shared := last[lines] != rows], lines[is_shared]
        differs = as_mask(pc.not_equal(self._wanted.take(rows), self._wanted.take(last[lines])))
        for at in np.flatnonzero(differs)[:1]:
            raise Ambiguity(sorted([int(rows[at]), int(last[lines[at]])]), [int(lines[at])])


class _Paths(NamedTuple):
    texts: Cells
    depths: Array  # the number of folders in each
    have_suffixes: Array

    @classmethod
    def of(cls, texts: Cells) -> "_Paths":
        texts = pc.replace_substring(texts, "\\", "/")
        return cls(texts, np.asarray(pc.count_substring(texts, "/")), _have_suffixes(texts))

    def ends(self, chosen: Positions, depth: int, *, with_suffix: bool) -> Cells:
        """Return the chosen paths with only their last so many folders."""
        texts = _at(self.texts, chosen)
        if self.depths[chosen].max() > depth:
            parts = pc.split_pattern(texts, "/", max_splits=depth + 1, reverse=True)
            first = pa.array(np.asarray(parts.offsets)[1:] - depth - 1)
            ends = [parts.values.take(pc.add(first, at)) for at in range(depth + 1)]
            texts = pc.binary_join_element_wise(*ends, pa.scalar("/", TEXT))
        if self.have_suffixes[chosen[0]] and not with_suffix:
            return pc.replace_substring_regex(texts, r"(?i)\.(nii\.gz|[^.]*)$", "")
        return texts


def _ends(ours: _Paths, theirs: _Paths) -> Iterator[tuple[Positions, Positions, Cells, Cells]]:
    """Yield some paths of each side, with as much of them as both have, from the most to the least.

    So dog/1.jpg is paired with 1.jpg and with pets/dog/1, but not with cat/1.jpg or with 1.png.
    """
    for depth in np.union1d(ours.depths, theirs.depths)[::-1].tolist():
        sides = (ours.depths >= depth, theirs.depths == depth)
        others = (ours.depths == depth, theirs.depths > depth)
        for (here, there), *suffixes in product((sides, others), (True, False), (True, False)):
            rows = np.flatnonzero(here & (ours.have_suffixes == suffixes[0]))
            lines = np.flatnonzero(there & (theirs.have_suffixes == suffixes[1]))
            if len(rows) and len(lines):
                yield (
                    rows,
                    lines,
                    ours.ends(rows, depth, with_suffix=all(suffixes)),
                    theirs.ends(lines, depth, with_suffix=all(suffixes)),
                )


def _have_suffixes(texts: Cells) -> Array:
    return as_mask(pc.match_substring_regex(texts, _SUFFIX))


def _are_codes(keys: Cells) -> bool:
    """Return whether many keys are like aB3x, in which the case of a letter tells them apart."""
    fits = (as_mask(pc.match_substring_regex(keys[:_SAMPLE], pattern)) for pattern in _OF_CODES)
    return bool(4 * np.all([*fits], axis=0).sum() >= min(len(keys), _SAMPLE))


def _loosely(texts: Cells, *, keeps_case: bool = False) -> Cells:
    is_ascii = pc.all(pc.string_is_ascii(texts)).as_py()
    texts = texts if is_ascii else pc.utf8_normalize(texts, "NFKD")
    texts = texts if keeps_case else pc.utf8_lower(texts)
    for pattern, replacement in _LOOSER:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _at(cells: Cells, positions: Positions) -> Cells:
    return cells if len(positions) == len(cells) else cells.take(positions)
