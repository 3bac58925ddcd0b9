"""Reread a whole store, and say what is damaged or missing and which versions that affects."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from tensorprep.errors import DamageError, counted
from tensorprep.storage.backend.files import Place
from tensorprep.storage.format.artifact import STATE
from tensorprep.storage.format.names import LATEST
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.index.catalog import MISSING
from tensorprep.storage.joins import contains, firsts
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.needs import Need, needs_of


def verify(store: Store) -> dict[str, Any]:
    return _Check(store).result()


class _Check:
    def __init__(self, store: Store) -> None:
        self._store, self._files = store, 0
        self._problems: dict[str, dict[str, Any]] = {}
        # Versions first: a run that ends meanwhile has then written all that they need.
        self._names: dict[str, set[str]] = defaultdict(set)  # of each version, as name@id
        for name in store.names():
            self._check_records(name)
        self._entries = store.catalog.by_step(recheck=True)

    def result(self) -> dict[str, Any]:
        present = [e for entries in self._entries.values() for e in entries if e.stamp]
        for entry in present:
            if entry.problem:
                self._note(self._store.catalog.folder / entry.name, entry.problem)
        pages = self._check_pages()
        versions = sorted({*self._names, *self._store.version_ids()})
        for version_id in versions:
            self._check_version(version_id)
        return {
            "store": str(self._store.root),
            "ok": not self._problems,
            "files": self._files + len(present) + len(versions) + pages,
            "bytes": sum(entry.size for entry in present),
            "problems": list(self._problems.values()),
        }

    def _check_records(self, name: str) -> None:
        store, runs = self._store, {}
        for tag in sorted({LATEST, *store.tags(name)}):
            try:
                if ref := store.ref(name, tag):
                    runs[ref.run] = f"{name}@{ref.version}"
                    self._names[ref.version].add(runs[ref.run])
                else:
                    self._note(store.ref_path(name, tag), MISSING, f"{name}@{tag}")
            except DamageError:
                self._note(store.ref_path(name, tag), "it is garbled", f"{name}@{tag}")
            self._files += 1
        for run_id in sorted({*runs, *store.run_ids(name)}):
            path = store.run_path(name, run_id)
            try:
                run = store.run(name, run_id)
                self._names[run.version].add(f"{name}@{run.version}")
                self._check_attachments(name, run)
            except DamageError:
                affected = [runs[run_id]] if run_id in runs else []
                if path.exists() or affected:
                    self._note(path, "it is garbled" if path.exists() else MISSING, *affected)
            self._files += 1

    def _check_attachments(self, name: str, run: RunRecord) -> None:
        record = self._store.run_path(name, run.id)
        for what, file in run.attached.items():
            try:
                self._store.attached(name, run, what)
            except DamageError:
                if record.exists():  # else gc has just dropped both
                    problem = "it is garbled" if (record.parent / file).exists() else MISSING
                    self._note(record.parent / file, problem, f"{name}@{run.version}")

    def _check_pages(self) -> int:
        """Check every page, and return their number.

        A damaged version's pages are checked again later, to say which versions they affect.
        """
        names = self._store.pages.stamps()
        for name in names:
            self._check_page(name, None)
        return len(names)

    def _check_page(self, name: str, version_id: str | None) -> None:
        try:
            list(self._store.pages.read([name]))
        except DamageError as error:
            self._note_unreadable(self._store.pages.path(name), error, version_id)

    def _note_unreadable(self, path: Place, error: DamageError, version_id: str | None) -> None:
        if path.exists() or (version_id and self._is_still_recorded(version_id)):
            self._note(path, str(error.__cause__ or MISSING), *self._names[version_id or ""])

    def _check_version(self, version_id: str) -> None:
        store, names = self._store, self._names[version_id]
        try:
            manifest = store.manifest(version_id)
        except DamageError as error:
            self._note_unreadable(store.version_path(version_id), error, version_id)
            return
        try:
            version = manifest.version()
        except DamageError:
            for name in manifest.pages:
                self._check_page(name, version_id)
            return
        for need in needs_of(version) if names else ():
            if not need.is_met(store.catalog, self._entries.get(need.step_key, [])):
                self._blame(need, version_id)

    def _blame(self, need: Need, version_id: str) -> None:
        catalog, names = self._store.catalog, self._names[version_id]
        entries = catalog.entries(need.kind, need.step_key)  # afresh: gc may have merged files
        if need.is_met(catalog, entries) or not self._is_still_recorded(version_id):
            return
        if need.keys is None:
            self._note(catalog.state_path(need.kind, need.step_key), MISSING, *names)
            return
        lost = need.keys[catalog.locate_in(need.sound(entries), need.keys).is_missing]
        unknown = []  # nothing tells which rows these held
        for entry in (entry for entry in entries if entry.problem and entry.holds != STATE):
            if not len(keys := catalog.keys(entry)):
                unknown.append(entry)
            elif (is_here := contains(keys, lost)).any():
                self._note(catalog.folder / entry.name, entry.problem, *names)
                lost = lost[~is_here]
        for entry in unknown if len(lost) else ():
            self._note(catalog.folder / entry.name, entry.problem, *names)
        if len(lost) and not unknown:
            rows = counted(int(firsts(lost).sum()), "row")
            folder = catalog.folder / need.kind / need.step_key
            self._note(folder, f"no file has {rows} of '{need.column}'", *names)

    def _is_still_recorded(self, version_id: str) -> bool:
        """Whether a record or a ref still names the version, which gc may have dropped."""
        for name in (name.rpartition("@")[0] for name in self._names[version_id]):
            with suppress(DamageError):
                if any(run.version == version_id for run in self._store.runs(name)):
                    return True
                if any(ref.version == version_id for ref in self._store.refs(name).values()):
                    return True
        return False

    def _note(self, path: object, problem: str, *versions: str) -> None:
        new = {"path": str(path), "problem": problem, "versions": []}
        noted = self._problems.setdefault(str(path), new)
        noted["versions"] = sorted({*noted["versions"], *versions})
