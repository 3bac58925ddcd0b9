"""Free the space that no kept version needs.

Merging only adds files, and takes no lock. Removal then decides afresh, under the store's lock,
from the top down: records, manifests, artifacts. So gc can be killed at any moment.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tensorprep.storage.artifact import MAX_BYTES
from tensorprep.storage.catalog import Entry
from tensorprep.storage.files import TEMPORARY_NAME, Place, Stamp, listing, remove, stamp_of
from tensorprep.storage.keys import KEY, Positions, as_keys, find
from tensorprep.storage.leases import if_unclaimed, leased_keys
from tensorprep.storage.retention import Live, Retention
from tensorprep.storage.store import Store

DEFAULT_KEEP = 5
DEFAULT_GRACE = "1h"
_SMALL = MAX_BYTES // 4
_LEAST_LIVE_SHARE = 0.9


@dataclass
class Cleanup:
    store: str
    dry_run: bool
    versions_removed: list[str] = field(default_factory=list)
    versions_kept: int = 0
    versions_open: int = 0  # kept only because a process uses them
    files_removed: int = 0
    files_merged: int = 0
    files_written: int = 0
    bytes_freed: int = 0
    recent_files: int = 0  # not needed, but younger than the grace period
    steps_in_use: int = 0


def collect(store: Store, *, keep: int, grace: float, dry_run: bool) -> Cleanup:
    """`keep` counts each dataset's newest versions. Files stay for `grace` seconds at least."""
    return _Collector(store, keep, grace, dry_run).run()


class _Collector:
    def __init__(self, store: Store, keep: int, grace: float, dry_run: bool) -> None:
        self._store, self._keep, self._dry_run = store, keep, dry_run
        self._old_enough = time.time_ns() - int(grace * 1e9)
        self._done = Cleanup(str(store.root), dry_run)
        self._retired: set[str] = set()  # artifacts whose live rows were copied
        self._written: set[str] = set()

    def run(self) -> Cleanup:
        self._merge(self._live(drop=False))
        if self._dry_run:
            self._sweep()
        else:
            with self._store.lock():
                self._sweep()
            self._store.index.shrink()
        return self._done

    def _live(self, *, drop: bool) -> Live:
        store = self._store
        leased = leased_keys(store, tidy=drop and not self._dry_run)
        retention = Retention.of(store, self._keep)
        kept = set().union(*retention.versions.values())
        spare = [v for v in store.version_ids() if v not in kept]
        in_use = {v for v in spare if v in leased or _is_claimed(store.version_path(v))}
        if drop:
            in_use |= self._drop_versions(retention, [v for v in spare if v not in in_use], in_use)
            self._done.versions_kept, self._done.versions_open = len(kept | in_use), len(in_use)
        # A version that a run has claimed may have no manifest yet, but its steps are claimed too.
        live = Live.of(store, kept | in_use, retention)
        live.whole |= leased
        return live

    def _drop_versions(self, retention: Retention, spare: list[str], in_use: set[str]) -> set[str]:
        """Returns those that a reader opened at the last moment."""
        store, opened = self._store, set()
        for name, records in retention.records.items():
            gone = {run.version for run in records} - retention.versions[name] - in_use
            self._done.versions_removed += sorted(f"{name}@{version}" for version in gone)
            for run_id in retention.spare_runs(store, name, in_use):
                self._remove(store.run_path(name, run_id))
            for path, version_id in store.reports(name).items():
                if version_id not in retention.versions[name] | in_use:
                    self._remove(path)
        for version_id in spare:
            with if_unclaimed(path := store.version_path(version_id)) as is_free:
                if is_free:
                    self._remove(path)
                else:
                    opened.add(version_id)
        return opened

    def _merge(self, live: Live) -> None:
        for step_key, entries in self._by_step():
            if step_key not in live.rows or step_key in live.whole:
                continue
            parts = [
                (entry, rows)
                for entry, rows in self._cover(entries, live, step_key)
                if len(rows) and self._is_old(entry.stamp)
                if entry.size < _SMALL or _live_share(entry, rows) < _LEAST_LIVE_SHARE
            ]
            if len(parts) > 1 or any(_live_share(*part) < _LEAST_LIVE_SHARE for part in parts):
                self._done.files_merged += len(parts)
                self._retired |= {entry.name for entry, _ in parts}
                self._copy(parts)

    def _copy(self, parts: list[tuple[Entry, Positions]]) -> None:
        if self._dry_run:
            size = int(sum(entry.size * _live_share(entry, rows) for entry, rows in parts))
            self._done.files_written += -(-size // MAX_BYTES)
            self._done.bytes_freed -= size
            return
        from tensorprep.storage.merge import merge  # imports torch

        kind = parts[0][0].name.partition("/")[0]
        for key in merge(self._store, parts):
            self._written.add(f"{kind}/{key}.pt")
            self._done.files_written += 1
            self._done.bytes_freed -= _size(self._store.catalog.path(kind, key))

    def _sweep(self) -> None:
        live = self._live(drop=True)
        for step_key, entries in self._by_step() if live.is_known else ():
            if step_key in live.whole:
                self._done.steps_in_use += 1
                continue
            needed = {e.name for e, rows in self._cover(entries, live, step_key) if len(rows)}
            needed -= self._retired if self._dry_run else set()
            for entry in entries:
                is_live_params = entry.holds == "params" and step_key in live.params
                if entry.name not in needed and (entry.problem or not is_live_params):
                    self._remove_artifact(entry)
        for folder in self._store.folders():
            for name, seen in listing(folder, TEMPORARY_NAME).items():
                with if_unclaimed(folder / name) as is_abandoned:
                    if is_abandoned and self._is_old(seen):
                        self._remove(folder / name)

    def _by_step(self) -> Iterator[tuple[str, list[Entry]]]:
        for kind in self._store.catalog.kinds():
            steps = defaultdict(list)
            for entry in self._store.catalog.entries(kind):
                steps[entry.step_key].append(entry)
            yield from steps.items()

    def _cover(self, entries: list[Entry], live: Live, key: str) -> list[tuple[Entry, Positions]]:
        """Give each live row to one artifact: a merged one before any other, then the largest."""
        sound = [entry for entry in entries if entry.holds == "rows" and not entry.problem]
        sound.sort(key=lambda e: (e.name not in self._written, -len(e.key_bytes), e.name))
        held = as_keys(entry.key_bytes for entry in sound)
        is_chosen = np.zeros(len(held) + 1, bool)
        is_chosen[find(live.rows.get(key, np.empty(0, KEY)), held)] = True  # -1 marks the spare
        chosen = np.split(is_chosen, np.cumsum([len(entry.keys) for entry in sound], dtype=int))
        return [(entry, np.flatnonzero(own)) for entry, own in zip(sound, chosen, strict=False)]

    def _remove_artifact(self, entry: Entry) -> None:
        if entry.stamp and not self._is_old(entry.stamp):
            self._done.recent_files += 1
            return
        self._done.files_removed += bool(entry.stamp)
        self._done.bytes_freed += entry.size
        if not self._dry_run:
            self._store.catalog.remove(entry)

    def _remove(self, path: Place) -> None:
        self._done.files_removed += 1
        self._done.bytes_freed += _size(path)
        if not self._dry_run:
            remove(path)

    def _is_old(self, seen: Stamp | None) -> bool:
        return seen is not None and seen[1] <= self._old_enough


def _is_claimed(path: Place) -> bool:
    with if_unclaimed(path) as is_free:
        return not is_free


def _live_share(entry: Entry, rows: Positions) -> float:
    return len(rows) / len(entry.keys)


def _size(path: Place) -> int:
    return (stamp_of(path) or (0,))[0]
