"""Which versions and run records gc keeps, and which rows those need."""

from collections import defaultdict
from dataclasses import dataclass, field

from tensorprep.errors import DamageError
from tensorprep.storage.backend.scratch import Pile, picked
from tensorprep.storage.format.artifact import held_keys, rejections_key
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.joins import firsts
from tensorprep.storage.keys import Keys
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.frozen import FrozenFit, frozen_fits
from tensorprep.storage.upkeep.needs import Need, needs_of


@dataclass
class Retention:
    """The versions, run records, previews and frozen fits that gc keeps."""

    records: dict[str, list[RunRecord]] = field(default_factory=dict)  # by dataset, newest first
    versions: dict[str, set[str]] = field(default_factory=dict)  # those that each one keeps
    pointed_at: set[str] = field(default_factory=set)  # run ids
    frozen: list[FrozenFit] = field(default_factory=list)
    previews: dict[str, RunRecord] = field(default_factory=dict)  # their work is for the full run

    @classmethod
    def of(cls, store: Store, keep: int) -> "Retention":
        """Work out what stays. A damaged ref is an error, since it may point to any version."""
        found = cls()
        for name in store.all_names():
            refs, records = store.refs(name).values(), store.runs(name)
            newest = list(dict.fromkeys(record.version for record in records))[:keep]
            found.records[name] = records
            found.versions[name] = {*newest, *(ref.version for ref in refs)}
            if preview := store.preview(name):
                found.previews[name] = preview
                found.versions[name].add(preview.version)
            found.pointed_at |= {ref.run for ref in refs}
            found.frozen += [fit for fit in frozen_fits(store, name, records) if fit.lasts]
        return found

    def spare_runs(self, store: Store, name: str, in_use: set[str]) -> list[str]:
        """Return the ids of the records that may go.

        A kept version keeps its first and its last.
        """
        kept = [run for run in self.records[name] if run.version in self.versions[name] | in_use]
        ends = ({run.version: run.id for run in order}.values() for order in (kept, kept[::-1]))
        return sorted(set(store.run_ids(name)).difference(self.pointed_at, *ends))

    def attachments(self, name: str, spare_runs: list[str]) -> set[str]:
        """Return the names of the files that are attached to the records that stay."""
        runs, spare = [*self.records[name], self.previews.get(name)], set(spare_runs)
        return {f for run in runs if run and run.id not in spare for f in run.attached.values()}


@dataclass
class Live:
    """The rows, states and pages that the kept versions need."""

    rows: dict[str, Keys] = field(default_factory=dict)  # by step key
    steps: set[str] = field(default_factory=set)  # the keys of all, whether they store or not
    states: set[str] = field(default_factory=set)
    frozen: set[str] = field(default_factory=set)  # states that stay, needed or not
    whole: set[str] = field(default_factory=set)  # steps of which every file stays
    rejections: set[str] = field(default_factory=set)  # those of all these steps stay too
    answers: set[str] = field(default_factory=set)  # the keys of those that their steps use
    pages: set[str] | None = field(default_factory=set)  # None if they cannot be told
    is_known: bool = True  # false if even those steps cannot be told

    @classmethod
    def of(cls, store: Store, versions: set[str], retention: Retention) -> "Live":
        live = cls(frozen={fit.step.key for fit in retention.frozen})
        rows: dict[str, Pile] = defaultdict(Pile)
        seen: dict[str, set[str]] = defaultdict(set)  # pages, by the columns that they were under
        records = [run for runs in retention.records.values() for run in runs]
        kept = [run for run in (*records, *retention.previews.values()) if run.version in versions]
        live.answers = {
            step.details.get("answers", "") for run in kept for step in run.steps.values()
        }
        for version_id in sorted(versions):
            try:
                manifest = store.manifest(version_id)
                known = seen[manifest.keying]
                version = manifest.version(without=known)
            except DamageError:
                its_runs = [run for run in records if run.version == version_id]
                steps = {step.key for run in its_runs for step in run.steps.values()}
                live.whole |= {held for key in steps for held in held_keys(key)}
                live.is_known, live.pages = live.is_known and bool(its_runs), None
                continue
            known.update(manifest.row_pages)
            if live.pages is not None:
                live.pages.update(manifest.pages)
            live.steps |= {column.key for column in version.columns.values()}
            live.rejections |= {rejections_key(c.key) for c in version.columns.values()}
            for need in needs_of(version):
                if need.keys is None:
                    live.states.add(need.step_key)
                else:
                    rows[need.step_key].add(need.keys)
        live.rows = {key: picked(keys := pile.array(), firsts(keys)) for key, pile in rows.items()}
        return live

    def is_met(self, catalog: Catalog, step_key: str, entries: list[Entry]) -> bool:
        """Whether these artifacts have all that is needed of a step."""
        wanted: list[Keys | None] = [None] if step_key in self.states else []
        wanted += [self.rows[step_key]] if step_key in self.rows else []
        return all(Need("", "", step_key, keys).is_met(catalog, entries) for keys in wanted)
