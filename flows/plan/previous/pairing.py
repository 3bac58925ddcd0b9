"""Tell which rows of a source are those of the previous version, even if they were edited."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensorprep.errors import DamageError
from tensorprep.flows.spec.job import Job
from tensorprep.storage.backend.scratch import by_page, counting, where
from tensorprep.storage.format.ids import Counted, Ids
from tensorprep.storage.format.table import Table
from tensorprep.storage.format.version import Version
from tensorprep.storage.joins import find, firsts, repeats
from tensorprep.storage.keys import Array, Keys, Positions, mix, row_keys
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.steps.registry import restored

_MOST = 0.75  # the share of rows that settles whether a column is as it was, or tells rows apart
_MOST_CORRECTED = 16  # columns that are tried as the one in which cells were corrected


@dataclass(frozen=True)
class Pairing:
    old: Table
    before: Positions  # where each of the source's rows stood in `old`, or -1
    old_columns: list[str]  # the features of a table
    new_columns: list[str]

    @cached_property
    def rows(self) -> Positions:
        """The source's rows that the previous version has too."""
        return where(self.before >= 0)


def paired(job: Job, scan: Scan, new: Table) -> Pairing | None:
    """Pair rows with the previous version's, by id, content, unchanged columns or position."""
    if not job.previous or (version := job.previous_version(frozenset())) is None:
        return None
    old, field = version.rows, next(iter(scan.by_basis.values()))
    load = next(name for name, step in job.previous.steps.items() if not step.input)
    old_columns = [name for name, _ in restored(load, job.previous.steps).form.columns or ()]
    new_columns = [name for name, _ in field.schema.get("columns", ())]
    by_id, before = find_ids(new.ids, old.ids), find_in_turn(new.keys, old.keys)
    if scan.draw_keys is not None and len(scan.draw_keys) == len(new):  # as an older release had it
        before = _either(before, find_in_turn(scan.draw_keys, old.keys))
    if not (scan.ids_are_positions or job.previous.ids_are_positions):
        return Pairing(old, _either(by_id, before), old_columns, new_columns)
    is_unedited = (before >= 0).sum() == min(len(old), len(new))
    if not is_unedited or old_columns != new_columns:
        found = before if _covers(before, old) else np.full(len(new), -1)
        if old_columns and new_columns and (was := _stored_cells(job, version, load)) is not None:
            now = np.asarray(field.read(np.arange(len(new))))
            at = _same_columns(old_columns, new_columns)
            found = _either(_by_cells(was[:, at[0]], now[:, at[1]], by_id, old), found)
        # Unrelated arrays in memory often have one length, and share the default name.
        by_length = bool(new_columns) or job.source.data is None
        if _is_in_place(found, by_id, old, new, by_length=by_length):
            found = _either(found, by_id)
        before = _either(found, before)
    return Pairing(old, before, old_columns, new_columns)


def _either(first: Positions, second: Positions) -> Positions:
    return np.where(first >= 0, first, second)


def _covers(before: Positions, old: Table) -> bool:
    return bool((before >= 0).sum() > _MOST * min(len(old), len(before)))


def find_ids(wanted: Ids, held: Ids) -> Positions:
    """Return the position of each wanted id in `held`, or -1. Line numbers need no hashing."""
    if all(
        isinstance(ids, Counted) and ids.prefixes == [""] and ids.chosen is None
        for ids in (wanted, held)
    ):
        return by_page(lambda rows: np.where(rows < len(held), rows, -1), counting(len(wanted)))
    return find(wanted.keys(), held.keys())


def find_in_turn(wanted: Keys, held: Keys) -> Positions:
    """Like `find`, but the second of some equal keys finds the second of those held, and so on."""

    def numbered(keys: Keys) -> Keys:
        later, first = repeats(keys)
        if not len(later):
            return keys
        order, keys = np.argsort(first, kind="stable"), keys.copy()
        turns = np.arange(len(order)) - np.searchsorted(first[order], first[order])
        keys[later[order]] = mix(keys[later[order]], "turn", turns)
        return keys

    return find(numbered(wanted), numbered(held))


def _same_columns(old: list[str], new: list[str]) -> tuple[list[int], list[int]]:
    """Return the places of matching columns in both lists: equal names first, then renamed ones."""
    names = [(name, name) for name in old if name in new]
    names += zip((n for n in old if n not in new), (n for n in new if n not in old), strict=False)
    return [old.index(was) for was, _ in names], [new.index(now) for _, now in names]


def _by_cells(was: Array, now: Array, by_id: Positions, old: Table) -> Positions:
    """Pair rows by the columns that are unchanged, if those tell the rows apart."""

    def keys(cells: Array, columns: Array) -> Keys:
        return row_keys(np.ascontiguousarray(cells[:, columns]), "cells")

    was, now, rows = was.view(np.uint64), now.view(np.uint64), where(by_id >= 0)  # NaN equals NaN
    is_in_place = (was[by_id[rows]] == now[rows]).all(0) & (was != was[0]).any(0) & (len(rows) > 0)
    if is_in_place.any() and firsts(keys(was, is_in_place)).mean() > _MOST:
        return by_id
    fewer, more = sorted((was.T, now.T), key=np.size)
    likeness = np.array([np.isin(a, b).mean() for a, b in zip(fewer, more, strict=True)])
    is_alike = likeness > _MOST
    is_telling = is_alike.any() and firsts(keys(was, is_alike)).mean() > _MOST
    if is_telling and _covers(
        before := find_in_turn(keys(now, is_alike), keys(was, is_alike)), old
    ):
        # A row with a corrected cell is known by its other cells. The likeliest columns go first.
        for column in [at for at in np.argsort(likeness) if is_alike[at]][:_MOST_CORRECTED]:
            rest = is_alike & (np.arange(len(is_alike)) != column)
            left, free = where(before < 0), np.setdiff1d(np.arange(len(was)), before)
            if rest.any() and len(left) and len(free) and firsts(keys(was, rest)).mean() > _MOST:
                at = find_in_turn(keys(now[left], rest), keys(was[free], rest))
                before[left[at >= 0]] = free[at[at >= 0]]
        return before
    return by_id if is_in_place.any() and len(was) == len(now) else np.full(len(now), -1)


def _is_in_place(
    before: Positions, by_id: Positions, old: Table, new: Table, *, by_length: bool
) -> bool:
    """Whether rows stand where they stood, judging by known rows, else labels, else length."""
    if (is_known := before >= 0).any():
        return bool((before == by_id)[is_known].all())
    rows = where(by_id >= 0)
    was, now = old.label_keys()[by_id[rows]], new.label_keys()[rows]
    if firsts(now).sum() > 1:
        return bool((was == now).all())
    return by_length and len(rows) == len(old) == len(new)


def _stored_cells(job: Job, version: Version, load: str) -> Array | None:
    from tensorprep.storage.reader import StoredRows  # it imports torch

    column = version.columns[load]
    with suppress(DamageError):
        rows = StoredRows(job.store, column.kind, column.key, version.keys(column))
        return np.asarray(rows.take(np.arange(len(rows))).values)
    return None
