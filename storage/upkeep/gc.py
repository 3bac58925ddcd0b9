"""Free the space that no kept version needs.

A sweep decides while new claims wait, and removes from the top down: records, manifests, pages,
artifacts. Merging only adds files, and holds up nothing. So gc can be killed at any moment. It
sweeps before it merges too, since the disk may be full.
"""

import math
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import numpy as np

from tensorprep.errors import NoSpaceError
from tensorprep.storage.backend.files import TEMPORARY_NAME, Place, Stamp, listing, remove, stamp_of
from tensorprep.storage.backend.notices import Notice
from tensorprep.storage.backend.scratch import joined, picked
from tensorprep.storage.format.artifact import ANSWERS, MAX_BYTES, STATE
from tensorprep.storage.index.arrays import unused_files
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import KEY
from tensorprep.storage.leases import if_unclaimed, leased_keys, sweeping
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.frozen import set_aside, set_aside_records
from tensorprep.storage.upkeep.parts import Part, cover, is_worth_merging, smallest_within
from tensorprep.storage.upkeep.retention import Live, Retention

DEFAULT_KEEP = 5
_UNTOLD_RUNS_KEPT = 1000  # for a Prefect server that may never come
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
    answers_unused: int = 0  # recorded for steps that no kept version has
    answers_dropped: int = 0


def collect(
    store: Store, *, keep: int, grace: float, dry_run: bool, drop_answers: bool = False
) -> Cleanup:
    """Delete what no kept version needs, merge small files, and return what was done.

    Each dataset keeps its `keep` newest versions, and every file stays for `grace` seconds. The
    answers of external steps stay, unless `drop_answers` is set.
    """
    return _Collector(store, keep, grace, dry_run, drop_answers).run()


class _Collector:
    def __init__(
        self, store: Store, keep: int, grace: float, dry_run: bool, drop_answers: bool
    ) -> None:
        self._drop_answers = drop_answers
        self._store, self._keep, self._dry_run = store, keep, dry_run
        self._old_enough = time.time_ns() - int(grace * 1e9)
        self._done = Cleanup(str(store.root), dry_run)
        self._retired: set[str] = set()  # artifacts whose live rows were copied
        self._written: set[str] = set()
        self._notice: Notice | None = None
        self._catalog = store.catalog

    def run(self) -> Cleanup:
        if self._dry_run:
            self._merge()
            self._sweep()
            return self._done
        self._sweep_alone()
        self._merge()
        if self._written:
            self._sweep_alone()
        for path in unused_files(self._store.index):
            self._remove(path)
        self._store.index.shrink()
        return self._done

    def _sweep_alone(self) -> None:
        with sweeping(self._store) as self._notice:
            self._sweep()
        self._notice = None

    def _live(self, *, drop: bool) -> Live:
        store = self._store
        leased = leased_keys(store, self._notice, tidy=drop and not self._dry_run)
        retention = Retention.of(store, self._keep)
        if self._notice:  # a reader of what was the latest version until just now has not waited
            leased |= leased_keys(store, self._notice, tidy=False)
        kept = set().union(*retention.versions.values())
        spare = [v for v in store.version_ids() if v not in kept]
        in_use = {v for v in spare if v in leased or _is_claimed(store.version_path(v))}
        if drop:
            unused = [v for v in spare if v not in in_use]
            in_use |= self._drop_versions(retention, unused, in_use, leased)
            self._done.versions_kept, self._done.versions_open = len(kept | in_use), len(in_use)
        # A version that a run has claimed may have no manifest yet, but its steps are claimed too.
        live = Live.of(store, kept | in_use, retention)
        live.whole |= leased
        return live

    def _drop_versions(
        self, retention: Retention, spare: list[str], in_use: set[str], leased: set[str]
    ) -> set[str]:
        """Delete the spare versions and their records. Return any that a reader has just opened."""
        store, opened = self._store, set()
        name_a_fit = {fit.run_id for fit in retention.frozen}
        for name, records in retention.records.items():
            gone = {run.version for run in records} - retention.versions[name] - in_use
            self._done.versions_removed += sorted(f"{name}@{version}" for version in gone)
            for run_id in (spare_runs := retention.spare_runs(store, name, in_use)):
                if run_id not in name_a_fit:
                    self._remove(store.run_path(name, run_id))
                elif not self._dry_run:
                    set_aside(store, name, run_id)
            for path in store.untold(name)[:-_UNTOLD_RUNS_KEPT]:
                self._remove(path)
            attached = retention.attachments(name, spare_runs) | leased
            for path in (file for file in store.attachments(name) if file.name not in attached):
                self._remove(path)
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
        for key, entries in self._catalog.by_step().items():
            if (
                key not in live.rows
                or key in live.whole
                or not live.is_met(self._catalog, key, entries)
            ):
                continue
            parts = cover(self._catalog, entries, live.rows[key], self._written) or []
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
        """Return the bytes that merging may write. Half the free space is left to runs."""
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

        for entry in merge(self._store, parts):
            self._written.add(entry.name)
            self._done.files_written += 1
            self._done.bytes_freed -= entry.size

    def _sweep(self) -> None:
        live = self._live(drop=True)
        self._done.recent_files = 0
        self._sweep_pages(live)
        steps, done = self._catalog.by_step() if live.is_known else {}, self._done
        answers = {key: e for key, e in steps.items() if e[0].kind == ANSWERS}
        steps = {key: entries for key, entries in steps.items() if key not in answers}
        self._sweep_answers(
            [e for key in answers.keys() - live.answers - live.whole for e in answers[key]]
        )
        wanted = {*live.rows, *live.states} - live.whole if steps else set()
        incomplete = {
            key for key in wanted if not live.is_met(self._catalog, key, steps.get(key, []))
        }
        done.steps_in_use = len(steps.keys() & live.whole)
        done.steps_incomplete = len(incomplete)
        if incomplete:  # a file too damaged to name its step may be what they lack
            steps.pop("", None)
        for step_key in steps.keys() - live.whole - live.rejections - incomplete:
            self._sweep_step(step_key, steps[step_key], live)
        self._sweep_probes(live, steps)
        for folder in self._store.folders():
            for name, seen in listing(folder, TEMPORARY_NAME).items():
                with if_unclaimed(folder / name) as is_abandoned:
                    if is_abandoned and self._is_old(seen):
                        self._remove(folder / name)

    def _sweep_answers(self, unused: list[Entry]) -> None:
        self._done.answers_unused = 0
        for entry in (entry for entry in unused if entry.stamp):
            if self._drop_answers and self._is_old(entry.stamp):
                self._done.answers_dropped += entry.rows
                self._remove_artifact(entry)
            else:
                self._done.answers_unused += entry.rows

    def _sweep_pages(self, live: Live) -> None:
        pages = self._store.pages
        for name, seen in pages.stamps().items() if live.pages is not None else ():
            if name in (live.pages or ()) or name in live.whole:
                continue
            if not self._is_old(seen):
                self._done.recent_files += 1
                continue
            self._remove(pages.path(name))
            pages.forget([name])

    def _sweep_probes(self, live: Live, steps: dict[str, list[Entry]]) -> None:
        """Delete unused probes, except those that lead to a step's next generation."""
        probes, in_use = self._store.probes, live.steps | live.whole | live.frozen
        for key, seen in probes.stamps().items() if live.is_known else ():
            stamps = [seen, *(entry.stamp for entry in steps.get(key, ()) if entry.stamp)]
            if key not in in_use and all(map(self._is_old, stamps)):
                probe = probes.get(key)
                if not (probe and (probe.differing or probe.is_outdated)):
                    self._remove(probes.path(key))

    def _sweep_step(self, step_key: str, entries: list[Entry], live: Live) -> None:
        catalog, live_rows = self._catalog, live.rows.get(step_key, np.empty(0, KEY))
        if (parts := cover(catalog, entries, live_rows, self._written)) is None:
            return
        holders = [part.entry for part in parts]
        needed = {entry.name for entry in holders} - self._retired
        if step_key in live.states or step_key in live.frozen:
            needed |= {e.name for e in entries if e.holds == STATE and not e.problem}
        spare = [entry for entry in entries if entry.name not in needed]
        # A second copy of live rows goes only once the first has been read in full.
        old = (entry for entry in spare if holders and self._is_old(entry.stamp))
        doubles = joined(chain([live_rows[:0]], map(catalog.keys, old)))
        heirs = catalog.locate_in(holders, picked(doubles, contains(live_rows, doubles))).used
        if self._dry_run or all(map(catalog.is_still_sound, heirs)):
            for entry in spare:
                self._remove_artifact(entry)
            if spare and not self._dry_run:
                catalog.tidy(spare[0].kind, step_key)

    def _remove_artifact(self, entry: Entry) -> None:
        if entry.stamp and not self._is_old(entry.stamp):
            self._done.recent_files += 1
            return
        self._done.files_removed += bool(entry.stamp)
        self._done.bytes_freed += entry.size
        if self._may_remove():
            self._catalog.remove(entry)

    def _remove(self, path: Place) -> None:
        self._done.files_removed += 1
        self._done.bytes_freed += _size(path)
        if self._may_remove():
            remove(path)

    def _may_remove(self) -> bool:
        if self._notice:
            self._notice.require_unbroken("gc")
        return not self._dry_run

    def _is_old(self, seen: Stamp | None) -> bool:
        return seen is not None and seen[1] <= self._old_enough


def _is_claimed(path: Place) -> bool:
    with if_unclaimed(path) as is_free:
        return not is_free


def _size(path: Place) -> int:
    return (stamp_of(path) or (0,))[0]
