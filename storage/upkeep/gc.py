"""Free the space that no kept version needs.

A sweep decides under the store's lock, and removes from the top down: records, manifests,
artifacts. Merging only adds files, and takes no lock. So gc can be killed at any moment. It sweeps
before it merges too, since the disk may be full.
"""

import math
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tensorprep.errors import NoSpaceError
from tensorprep.storage.backend.files import TEMPORARY_NAME, Place, Stamp, listing, remove, stamp_of
from tensorprep.storage.format.artifact import MAX_BYTES, STATE
from tensorprep.storage.index.catalog import Entry, locate
from tensorprep.storage.keys import KEY, as_keys, find
from tensorprep.storage.leases import if_unclaimed, leased_keys
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.frozen import set_aside, set_aside_records
from tensorprep.storage.upkeep.parts import Part, cover, is_worth_merging, smallest_within
from tensorprep.storage.upkeep.retention import Live, Retention

DEFAULT_KEEP = 5
DEFAULT_GRACE = "1h"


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
    steps_incomplete: int = 0  # they lack rows that a kept version needs, so all their files stay
    files_unmerged: int = 0  # for lack of room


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
        if self._dry_run:
            self._merge()
            self._sweep()
            return self._done
        with self._store.lock():
            self._sweep()
        self._merge()
        if self._written:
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
        name_a_fit = {fit.run_id for fit in retention.frozen}
        for name, records in retention.records.items():
            gone = {run.version for run in records} - retention.versions[name] - in_use
            self._done.versions_removed += sorted(f"{name}@{version}" for version in gone)
            for run_id in retention.spare_runs(store, name, in_use):
                if run_id not in name_a_fit:
                    self._remove(store.run_path(name, run_id))
                elif not self._dry_run:
                    set_aside(store, name, run_id)
            for run_id, path in set_aside_records(store, name).items():
                if run_id not in name_a_fit:
                    self._remove(path)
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

    def _merge(self) -> None:
        live = self._live(drop=False)
        for key, entries in self._by_step().items():
            if key not in live.rows or key in live.whole or not live.is_met(key, entries):
                continue
            parts = cover(entries, live.rows[key], self._written)
            parts = [
                p for p in parts if (p.is_small or p.is_sparse) and self._is_old(p.entry.stamp)
            ]
            if not is_worth_merging(parts):
                continue
            self._done.files_unmerged += len(parts)
            if is_worth_merging(parts := smallest_within(parts, self._room())):
                # A quota shows only now. Importing torch fails if no temporary folder has room.
                with suppress(NoSpaceError, FileNotFoundError):
                    self._copy(parts)
                    self._done.files_merged += len(parts)
                    self._done.files_unmerged -= len(parts)

    def _room(self) -> float:
        """Half of the free space is left to the runs beside us."""
        if self._dry_run or not isinstance(root := self._store.root, Path):
            return math.inf
        return shutil.disk_usage(root).free / 2

    def _copy(self, parts: list[Part]) -> None:
        if self._dry_run:
            self._retired |= {entry.name for entry, _ in parts}
            size = int(sum(part.size for part in parts))
            self._done.files_written += -(-size // MAX_BYTES)
            self._done.bytes_freed -= size
            return
        from tensorprep.storage.upkeep.merge import merge  # imports torch

        kind = parts[0][0].name.partition("/")[0]
        for key in merge(self._store, parts):
            self._written.add(f"{kind}/{key}.pt")
            self._done.files_written += 1
            self._done.bytes_freed -= _size(self._store.catalog.path(kind, key))

    def _sweep(self) -> None:
        live = self._live(drop=True)
        steps, done = self._by_step() if live.is_known else {}, self._done
        wanted = {*live.rows, *live.states} - live.whole if steps else set()
        incomplete = {key for key in wanted if not live.is_met(key, steps.get(key, []))}
        done.recent_files, done.steps_in_use = 0, len(steps.keys() & live.whole)
        done.steps_incomplete = len(incomplete)
        if incomplete:  # a file too damaged to name its step may be what they lack
            steps.pop("", None)
        for step_key in steps.keys() - live.whole - live.rejections - incomplete:
            self._sweep_step(step_key, steps[step_key], live)
        for folder in self._store.folders():
            for name, seen in listing(folder, TEMPORARY_NAME).items():
                with if_unclaimed(folder / name) as is_abandoned:
                    if is_abandoned and self._is_old(seen):
                        self._remove(folder / name)

    def _sweep_step(self, step_key: str, entries: list[Entry], live: Live) -> None:
        live_rows = live.rows.get(step_key, np.empty(0, KEY))
        holders = [part.entry for part in cover(entries, live_rows, self._written)]
        needed = {entry.name for entry in holders} - self._retired
        if step_key in live.states or step_key in live.frozen:
            needed |= {e.name for e in entries if e.holds == STATE and not e.problem}
        spare = [entry for entry in entries if entry.name not in needed]
        # A second copy of live rows goes only once the first has been read in full.
        doubles = as_keys(entry.key_bytes for entry in spare if self._is_old(entry.stamp))
        kept = locate(holders, doubles[find(doubles, live_rows) >= 0])
        heirs = (kept.entries[file] for file in np.unique(kept.files).tolist())
        if self._dry_run or all(map(self._store.catalog.is_still_sound, heirs)):
            for entry in spare:
                self._remove_artifact(entry)

    def _by_step(self) -> dict[str, list[Entry]]:
        steps = defaultdict(list)
        for kind in self._store.catalog.kinds():
            for entry in self._store.catalog.entries(kind):
                steps[entry.step_key].append(entry)
        return steps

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


def _size(path: Place) -> int:
    return (stamp_of(path) or (0,))[0]
