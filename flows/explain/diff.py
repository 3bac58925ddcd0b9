"""What changed between two versions of a dataset."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.flows.explain.causes import step_change
from tensorprep.flows.plan.previous.pairing import find_in_turn
from tensorprep.storage.backend.scratch import by_page, picked, spans, where
from tensorprep.storage.format.labels import tags_of
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.table import SPLITS, Table
from tensorprep.storage.format.version import ColumnInfo, Version
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import Keys, Positions, combined
from tensorprep.storage.store import Store

_Rows: TypeAlias = tuple[Positions, Positions]  # old ones, and their new partners


def diff(store: Store, name: str, old: str | None, new: str | None) -> dict[str, Any]:
    """Compare two versions. `new` defaults to the latest, and `old` to the one before `new`."""
    after = store.find_run(name, new)
    before = store.find_run(name, old) if old else previous_run(store, name, after)
    if before is None:
        raise UsageError(f"'{name}' has no version before {after.version} to compare it with.")
    return {"name": name} | compare(store, name, before, after)


def previous_run(store: Store, name: str, run: RunRecord) -> RunRecord | None:
    earlier = (other for other in store.runs(name) if other.id < run.id)
    return next((other for other in earlier if other.version != run.version), None)


def compare(store: Store, name: str, before: RunRecord, after: RunRecord) -> dict[str, Any]:
    """Compare the versions of two runs, reading only the pages in which they differ."""
    manifests = store.manifest(before.version), store.manifest(after.version)
    has_other_meta = before.has_other_meta(after.meta)
    shared = set() if has_other_meta else manifests[0].shared_with(manifests[1].row_pages)
    versions = manifests[0].version(shared), manifests[1].version(shared)
    old, new = (version.rows for version in versions)
    pairs, old_ids, new_ids = _Pairs(len(old), len(new)), old.ids.keys(), new.ids.keys()
    pairs.match(by_page(_both, old_ids, old.keys), by_page(_both, new_ids, new.keys))
    moved, edited = pairs.match(old.keys, new.keys), pairs.match(old_ids, new_ids)
    if (children := _changed_children(*versions)) and shared:  # a shared page may have a copy
        children = _changed_children(manifests[0].version(), manifests[1].version())
    named = slice(0 if after.ids_are_positions else None)  # a line's number is no name
    renamed = zip(old.ids.at(moved[0][named]), new.ids.at(moved[1][named]), strict=True)
    metadata = {}
    if has_other_meta:
        from tensorprep.flows.explain.meta_diff import changed_metadata  # it imports pyarrow

        metadata = changed_metadata(store, name, before, after, new.ids, pairs.partners)
    return {
        "old": before.version,
        "new": after.version,
        "added": new.ids.at(where(pairs.partners < 0)),
        "removed": old.ids.at(where(~pairs.is_taken)),
        "edited": new.ids.at(edited[1]),
        "renamed": [{"from": was, "to": now} for was, now in renamed],
        "relabelled": [*_changes(old, new, pairs.partners, _label_names)],
        "resplit": [*_changes(old, new, pairs.partners, _split_names)],
        "fields": _edited_fields(*versions, edited),
        "metadata": metadata,
        "tables": children,
        "steps": _step_changes(before, after, *(version.columns for version in versions)),
    }


def _edited_fields(old: Version, new: Version, edited: _Rows) -> dict[str, Any]:
    """Return, for each of several fields, the ids of the edited rows in which it has changed."""
    fields = [c.basis for c in new.columns.values() if c.basis and not c.input]
    was, now = old.rows.bases, new.rows.bases
    found = {
        name.removeprefix("+"): new.rows.ids.at(
            edited[1][was[name][edited[0]] != now[name][edited[1]]]
        )
        for name in fields
        if name in was
    }
    return {name: ids for name, ids in found.items() if ids}


def _changed_children(old: Version, new: Version) -> dict[str, dict[str, int]]:
    """Count each table's added and removed children, by content, since their ids are positions."""
    changes = {}
    for name in (name for name in new.children if name in old.children):
        was, now = old.children[name].keys, new.children[name].keys
        added, removed = (int((~contains(b, a)).sum()) for a, b in ((now, was), (was, now)))
        if added or removed:
            changes[name] = {"added": added, "removed": removed}
    return changes


class _Pairs:
    """Pairs old rows with new ones, by one trait after another."""

    def __init__(self, old: int, new: int) -> None:
        self.is_taken, self.partners = np.zeros(old, bool), np.full(new, -1)

    def match(self, was: Keys, now: Keys) -> _Rows:
        """Pair the rows that are still single and have equal keys, and return those pairs."""
        old, new = where(~self.is_taken), where(self.partners < 0)
        found = find_in_turn(picked(now, new), picked(was, old))
        old, new = old[found[found >= 0]], new[found >= 0]
        self.is_taken[old], self.partners[new] = True, old
        return old, new


def _both(ids: Keys, contents: Keys) -> Keys:
    return combined([ids, contents])


def _changes(
    old: Table, new: Table, partners: Positions, trait: Callable[[Table, Positions], list[Any]]
) -> Iterator[dict[str, Any]]:
    for page in spans(len(new)):
        rows = np.flatnonzero(partners[page] >= 0) + page.start
        for row, was, now in zip(rows, trait(old, partners[rows]), trait(new, rows), strict=True):
            if was != now:
                yield {"id": new.ids[row], "from": was, "to": now}


def _split_names(table: Table, rows: Positions) -> list[str]:
    return [SPLITS[split] for split in table.splits[rows].tolist()]


def _label_names(table: Table, rows: Positions) -> list[Any]:
    """Return the rows' labels by name, so that a shift of the class numbers relabels nothing."""
    if table.classes and table.labels.ndim == 2:
        return tags_of(table.labels[rows]).names(table.classes)
    labels = np.asarray(table.labels[rows])
    if not table.classes:
        return list(np.where(np.isnan(labels), None, labels).tolist())  # type: ignore[call-overload]
    names = [*table.classes, None]
    return [names[label] for label in labels.tolist()]


def _step_changes(
    before: RunRecord, after: RunRecord, old: dict[str, ColumnInfo], new: dict[str, ColumnInfo]
) -> dict[str, str]:
    changes = dict.fromkeys((name for name in old if name not in new), "removed")
    for name, column in new.items():
        if name not in old or old[name].key != column.key:
            changes[name] = step_change(name, after.steps, before.steps)
            continue
        was, now = (
            {"epochs": c.epochs, "kept": c.kept, "field": "" if c.input else c.basis}
            | (c.rule or {})
            for c in (old[name], column)
        )
        if changed := [f"{s}: {was[s]} -> {now[s]}" for s in now if was[s] != now[s]]:
            changes[name] = ", ".join(changed)
    return changes
