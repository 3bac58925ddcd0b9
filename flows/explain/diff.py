"""What changed between two versions of a dataset."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.flows.explain.causes import step_change
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.table import SPLITS, Table
from tensorprep.storage.format.version import ColumnInfo, Version
from tensorprep.storage.keys import find
from tensorprep.storage.store import Store


def diff(store: Store, name: str, old: str | None, new: str | None) -> dict[str, Any]:
    """`new` defaults to the latest version, and `old` to the one before `new`."""
    after = store.find_run(name, new)
    before = store.find_run(name, old) if old else previous_run(store, name, after)
    if before is None:
        raise UsageError(f"'{name}' has no version before {after.version} to compare it with.")
    return {"name": name} | compare(store, before, after)


def previous_run(store: Store, name: str, run: RunRecord) -> RunRecord | None:
    earlier = (other for other in store.runs(name) if other.id < run.id)
    return next((other for other in earlier if other.version != run.version), None)


def compare(store: Store, before: RunRecord, after: RunRecord) -> dict[str, Any]:
    versions = store.version(before.version), store.version(after.version)
    old, new = (version.rows for version in versions)
    pairs = _Pairs(len(old), len(new))
    contents = [rows.keys.tolist() for rows in (old, new)]
    pairs.match(
        *(list(zip(r.ids, c, strict=True)) for r, c in zip((old, new), contents, strict=True))
    )
    moved, edited = pairs.match(*contents), pairs.match(old.ids, new.ids)
    labels = _label_names(old), _label_names(new)
    splits = [[SPLITS[split] for split in rows.splits.tolist()] for rows in (old, new)]

    def changes(was: Sequence[Any], now: Sequence[Any]) -> list[dict[str, Any]]:
        changed = ((a, b) for a, b in sorted(pairs.found, key=lambda p: p[1]) if was[a] != now[b])
        return [{"id": new.ids[b], "from": was[a], "to": now[b]} for a, b in changed]

    renamed = [] if after.ids_are_positions else moved  # a line's number is no name
    return {
        "old": before.version,
        "new": after.version,
        "added": [new.ids[row] for row in pairs.new],
        "removed": [old.ids[row] for row in pairs.old],
        "edited": [new.ids[row] for _, row in edited],
        "renamed": [{"from": old.ids[a], "to": new.ids[b]} for a, b in renamed],
        "relabelled": changes(*labels),
        "resplit": changes(*splits),
        "fields": _edited_fields(*versions, edited),
        "tables": _changed_children(*versions),
        "steps": _step_changes(before, after, *(version.columns for version in versions)),
    }


def _edited_fields(old: Version, new: Version, edited: list[tuple[int, int]]) -> dict[str, Any]:
    """For each of several fields, the edited rows in which it has changed."""
    fields = [c.basis for c in new.columns.values() if c.basis and not c.input]
    was, now = old.rows.bases, new.rows.bases
    found = {
        name.removeprefix("+"): [new.rows.ids[b] for a, b in edited if was[name][a] != now[name][b]]
        for name in fields
        if name in was
    }
    return {name: ids for name, ids in found.items() if ids}


def _changed_children(old: Version, new: Version) -> dict[str, dict[str, int]]:
    """By their content, since their ids are positions."""
    changes = {}
    for name in (name for name in new.children if name in old.children):
        was, now = old.children[name].keys, new.children[name].keys
        added, removed = (int((find(a, b) < 0).sum()) for a, b in ((now, was), (was, now)))
        if added or removed:
            changes[name] = {"added": added, "removed": removed}
    return changes


class _Pairs:
    """Pairs old rows with new ones, by one trait after another."""

    def __init__(self, old: int, new: int) -> None:
        self.old, self.new = list(range(old)), list(range(new))  # those without a partner
        self.found: list[tuple[int, int]] = []

    def match(self, was: Sequence[Hashable], now: Sequence[Hashable]) -> list[tuple[int, int]]:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for row in self.old:
            waiting[was[row]].append(row)
        pairs = [(waiting[now[row]].popleft(), row) for row in self.new if waiting.get(now[row])]
        self.old = sorted(set(self.old) - {row for row, _ in pairs})
        self.new = sorted(set(self.new) - {row for _, row in pairs})
        self.found += pairs
        return pairs


def _label_names(rows: Table) -> list[Any]:
    """By name, so that a shift of the class numbers relabels nothing."""
    if not rows.classes:
        return list(np.where(np.isnan(rows.labels), None, rows.labels).tolist())  # type: ignore[call-overload]
    if rows.labels.ndim == 2:
        return [sorted(rows.classes[n] for n in np.flatnonzero(hot > 0)) for hot in rows.labels]
    names = [*rows.classes, None]
    return [names[label] for label in rows.labels.tolist()]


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
