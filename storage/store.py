"""A store: a folder of artifacts, versions, run records and refs."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tensorprep.errors import DamageError, UsageError, explained, suggest
from tensorprep.storage.backend.access import narrow, widest_mode
from tensorprep.storage.backend.files import (
    Place,
    atomic_write,
    cache_folder,
    listing,
    locked,
    remove,
    stamp_of,
    subfolders,
)
from tensorprep.storage.backend.notices import CLAIM, Notice
from tensorprep.storage.backend.remote import RemotePath, checked_url, is_url
from tensorprep.storage.format import artifact
from tensorprep.storage.format.labels import Tags
from tensorprep.storage.format.manifest import Manifest, write_manifest
from tensorprep.storage.format.names import (
    ATTACHMENT,
    LATEST,
    PREVIEW,
    RUN_ID,
    VERSION_ID,
    checked_name,
    is_safe_name,
    new_run_id,
    require_free_tag,
)
from tensorprep.storage.format.pages import Paging
from tensorprep.storage.format.records import Ref, RunRecord, read_attachment, read_json, write_json
from tensorprep.storage.format.version import ID_LENGTH, Version
from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.page_files import PageFiles
from tensorprep.storage.index.probes import ProbeFiles
from tensorprep.storage.keys import digest

DEFAULT_STORE = ".tensorprep"
MARKER = "tensorprep-store.json"
_VERSION_IDS = "version ids"
FAILURE = "failure"
_FOLDERS = ("artifacts", "versions", "pages", "probes", "refs", "runs", "reports", "index")


class Store:
    """A folder or a URL that holds artifacts, versions, run records and refs."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = _place(os.fspath(root or os.environ.get("TENSORPREP_STORE") or DEFAULT_STORE))
        self._format: int | None = None  # what the marker says
        with explained(f"read {self.root}"), suppress(FileNotFoundError, ValueError, LookupError):
            self._format = json.loads((self.root / MARKER).read_bytes())["format"]
            artifact.require_known_format(self._format, self.root)
        self.index = Index(self._index_path())
        self.catalog = Catalog(self.root / "artifacts", self.index)
        self.pages = PageFiles(self.root / "pages", self.index)
        self.probes = ProbeFiles(self.root / "probes")

    def __reduce__(self) -> Any:
        return Store, (str(self.root),)  # another machine has its index in another place

    def create(self, sources: Iterable[Path | None] = (None,)) -> None:
        """Make the store ready for writing. A new one is no more open than `sources`.

        None stands for data that has no permissions, and makes the store its owner's alone.
        """
        with self.lock():
            if not stamp_of(self.root / MARKER):
                if isinstance(self.root, Path):
                    with explained(f"write {self.root}"):
                        _close_off(self.root, widest_mode(sources, self.root.stat().st_gid))
                self._mark()
        self.index.path = self._index_path()

    def raise_format(self) -> None:
        """Mark a store of an earlier format as one of the current format.

        Call it before writing, so that an old release refuses the store and cannot misread it.
        """
        if self._format != artifact.FORMAT:
            self._mark()

    def lock(self) -> AbstractContextManager[None]:
        """Return the lock under which refs change and gc removes files. Object storage has none."""
        return locked(self.root / ".lock") if isinstance(self.root, Path) else nullcontext()

    def require_present(self) -> None:
        if not stamp_of(self.root / MARKER) and not self.names():
            raise UsageError(f"There is no store at {self.root}. Name yours with --store.")

    def folders(self) -> list[Place]:
        """Return every folder that the store writes into."""
        parents = (self.root / part for part in ("refs", "runs", "reports"))
        inner = [parent / name for parent in parents for name in self.all_names()]
        inner += [self.catalog.folder / folder for folder in self.catalog.folders()]
        return [self.root, self.root / "versions", self.pages.folder, self.probes.folder, *inner]

    def names(self) -> list[str]:
        """Return the names of the datasets that have had a complete run."""
        return [name for name in self.all_names() if self.tags(name) or self.run_ids(name)]

    def all_names(self) -> list[str]:
        """Return the names of all datasets, even those with only a preview or a failure."""
        found = {name for part in ("refs", "runs") for name in subfolders(self.root / part)}
        return list(filter(is_safe_name, sorted(found)))

    def tags(self, name: str) -> list[str]:
        """Return the names of a dataset's refs, "latest" among them."""
        stems = _stems(self.ref_path(name, LATEST).parent, ".+", "json")
        return list(filter(is_safe_name, stems))

    def refs(self, name: str) -> dict[str, Ref]:
        return {tag: ref for tag in self.tags(name) if (ref := self.ref(name, tag))}

    def set_tag(self, name: str, version: str | None, tag: str) -> str:
        """Point a tag at a version, and return its id.

        The tag "latest" goes back to that version.
        """
        if tag != LATEST:
            require_free_tag(tag)
        with self.lock(), self._kept_from_gc(name, version) as run:
            if run.is_preview:
                raise UsageError("A preview is no version to keep. Run without --limit first.")
            if tag != LATEST:
                self.write_ref(name, tag, Ref(run.version, run.id))
            else:  # as a new record, since "latest" and the history go by their times
                self._make_latest(name, replace(run, id=new_run_id()))
        return run.version

    @contextmanager
    def _kept_from_gc(self, name: str, version: str | None) -> Iterator[RunRecord]:
        with ExitStack() as held:
            run = self.find_run(name, version)
            if isinstance(folder := self.root / "leases", RemotePath) and not run.is_preview:
                held.enter_context(Notice(folder, CLAIM)).claim([run.version])
                run = self.find_run(name, run.version)
            yield run

    def remove_tag(self, name: str, tag: str) -> None:
        require_free_tag(tag)
        if not (path := self.ref_path(name, tag)).exists():
            raise UsageError(f"'{name}' has no tag '{tag}'. {suggest(tag, self.tags(name))}")
        remove(path)

    def ref(self, name: str, tag: str = LATEST) -> Ref | None:
        content = read_json(self.ref_path(name, tag))
        return Ref(**content) if content else None

    def write_ref(self, name: str, tag: str, ref: Ref) -> None:
        write_json(self.ref_path(name, tag), asdict(ref))

    def run_ids(self, name: str) -> list[str]:
        """Return the ids of a dataset's runs, newest first."""
        return _stems(self._runs(name), RUN_ID.pattern, "json")[::-1]

    def run(self, name: str, run_id: str) -> RunRecord:
        path = self.run_path(name, run_id)
        if content := read_json(path):
            return RunRecord.from_json(content)
        raise DamageError(f"{path} is missing. Run the dataset's pipeline again.")

    def runs(self, name: str) -> list[RunRecord]:
        """Return a dataset's undamaged run records, newest first."""
        records = []
        for run_id in self.run_ids(name):
            with suppress(DamageError):
                records.append(self.run(name, run_id))
        return records

    def find_run(self, name: str, version: str | None = None) -> RunRecord:
        """Return the newest run of a version, named as "latest", a tag, an id or an id's start."""
        version = version or LATEST
        if ref := self.ref(name, version):
            return self.run(name, ref.run)
        if version == PREVIEW and (preview := self.preview(name)):
            return preview
        if name not in (names := self.names()):
            self._explain_absence(name)
        if not names:
            raise UsageError(
                f"There are no datasets in {self.root}. Make one with `tensorprep run`, "
                "or name another store."
            )
        if checked_name(name, "dataset") not in names:
            raise UsageError(f"No dataset '{name}' in {self.root}. {suggest(name, names)}")
        if version == LATEST:
            raise DamageError(f"{self.ref_path(name, LATEST)} is missing. Run its pipeline again.")
        runs = filter(None, [self.preview(name), *reversed(self.runs(name))])
        newest = {run.version: run for run in runs}
        matches = [run for run in newest.values() if run.version.startswith(version)]
        if len(matches) != 1 or len(version) < 4:
            known = suggest(version, [*self.tags(name), *reversed(newest)])
            raise UsageError(f"'{name}' has no single version '{version}'. {known}")
        return matches[0]

    def manifest(self, version_id: str) -> Manifest:
        path = self.version_path(version_id)
        with explained(f"read {path}"), artifact.rebuildable(path):
            return Manifest(artifact.read_whole(path), self.pages.read)

    def version(self, version_id: str) -> Version:
        return self.manifest(version_id).version()

    def identified(self, version: Version, paging: Paging | None) -> Version:
        """Return the version with its id.

        The index remembers that for a large one, by its pages, and for one with tags.
        """
        if paging:
            name = digest(paging.metadata())
        elif isinstance(labels := version.rows.labels, Tags):
            name = version.hashed_with(*labels.arrays().values())
        else:
            return version
        if not (known := self.index.get(_VERSION_IDS, name)):
            self.index.put(_VERSION_IDS, {name: (known := version.id)})
        return replace(version, known_id=known)

    def version_ids(self) -> list[str]:
        return _stems(self.root / "versions", VERSION_ID.pattern, "pt")

    def has_version(self, version_id: str) -> bool:
        try:
            self.version(version_id)
        except DamageError:
            return False
        return True

    def add_version(self, version: Version, paging: Paging | None, flow_run_id: str | None) -> None:
        try:
            stored = self.manifest(version.id)
        except DamageError:
            stored = None
        is_held = stored and stored.holds(version, paging)
        if stored and is_held and not stored.pages:
            return
        self.raise_format()
        if paging:
            self.pages.add(paging.pages)
        if not is_held:
            write_manifest(self.version_path(version.id), version, paging, flow_run_id)

    def commit(self, name: str, run: RunRecord, attachments: Mapping[str, bytes]) -> None:
        """Record a run. Unless it is a preview, "latest" moves to its version."""
        with self.lock():
            self.raise_format()
            for file, content in attachments.items():
                try:
                    read_attachment(path := self._runs(name) / file)
                except DamageError:
                    with atomic_write(path) as written:
                        written.write(content)
            if run.is_preview:
                write_json(self.run_path(name, PREVIEW), run.to_json())
                return
            self._make_latest(name, run)
            for outdated in (PREVIEW, FAILURE):
                remove(self.run_path(name, outdated))

    def _make_latest(self, name: str, run: RunRecord) -> None:
        write_json(self.run_path(name, run.id), run.to_json())
        try:
            old = self.ref(name)
        except DamageError:
            old = None
        # A ref from the future was written under a wrong clock, and must not win for ever.
        if old and run.id < old.run <= new_run_id():
            return
        if old is None or old.version != run.version:
            note = {"version": run.version, "run": run.id, "rows": run.summary["rows"]}
            write_json(self._runs(name) / f"{run.version}.unannounced.json", note)
        self.write_ref(name, LATEST, Ref(run.version, run.id))
        self._yield_to_newer_runs(name, run.id)
        if old:
            try:
                self.run(name, old.run)
            except DamageError:  # this run's record takes its place
                remove(self.run_path(name, old.run))

    def preview(self, name: str) -> RunRecord | None:
        """Return the last preview since the dataset's last complete run, if any."""
        with suppress(DamageError):
            return self.run(name, PREVIEW)
        return None

    def failure(self, name: str) -> dict[str, Any] | None:
        """Return the last failure since the last complete run, with the count of failed `runs`."""
        with suppress(DamageError):
            return read_json(self.run_path(name, FAILURE))
        return None

    def note_failure(self, name: str, error: str, flow_run_id: str | None) -> None:
        runs = (self.failure(name) or {"runs": 0})["runs"] + 1
        note = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "error": error}
        write_json(self.run_path(name, FAILURE), note | {"runs": runs, "flow_run_id": flow_run_id})

    def attached(self, name: str, run: RunRecord, what: str) -> bytes | None:
        return (
            read_attachment(self._runs(name) / file) if (file := run.attached.get(what)) else None
        )

    def attachments(self, name: str) -> list[Place]:
        return [self._runs(name) / file for file in listing(self._runs(name), ATTACHMENT)]

    def unannounced(self, name: str) -> dict[Place, dict[str, Any]]:
        """Return the notes of new versions whose events are yet to be sent, oldest first."""
        folder, notes = self._runs(name), {}
        for file in listing(folder, re.compile(rf"{VERSION_ID.pattern}\.unannounced\.json")):
            with suppress(DamageError):
                if note := read_json(folder / file):
                    notes[folder / file] = note
        return dict(sorted(notes.items(), key=lambda item: item[1]["run"]))

    def untold(self, name: str) -> list[Place]:
        """Return the notes of the runs that no Prefect server has listed yet, oldest first."""
        stems = _stems(self._runs(name), RUN_ID.pattern, r"untold\.json")
        return [self._runs(name) / f"{stem}.json" for stem in stems]

    def untold_path(self, name: str, note_id: str) -> Place:
        return self._runs(name) / f"{note_id}.untold.json"

    def version_path(self, version_id: str) -> Place:
        return self.root / "versions" / f"{version_id}.pt"

    def ref_path(self, name: str, tag: str) -> Place:
        folder = self.root / "refs" / checked_name(name, "dataset")
        return folder / f"{checked_name(tag, 'version')}.json"

    def report_path(self, name: str, version_id: str, suffix: str) -> Place:
        return self.root / "reports" / checked_name(name, "dataset") / f"{version_id}.{suffix}"

    def reports(self, name: str) -> dict[Place, str]:
        """Map each file of a dataset's reports to its version's id."""
        folder = self.report_path(name, "any", "html").parent
        names = listing(folder, re.compile(rf"{VERSION_ID.pattern}\.(html|json)"))
        return {folder / file: file[:ID_LENGTH] for file in names}

    def run_path(self, name: str, run_id: str) -> Place:
        return self._runs(name) / f"{run_id}.json"

    def _explain_absence(self, name: str) -> None:
        if failure := self.failure(name):
            raise UsageError(f"'{name}' has no version, since its runs fail: {failure['error']}")
        if self.preview(name):
            raise UsageError(f"'{name}' has only a preview. Name {name}@preview, or run it whole.")

    def _mark(self) -> None:
        with atomic_write(self.root / MARKER) as file:
            file.write(json.dumps({"format": artifact.FORMAT}).encode())
        self._format = artifact.FORMAT

    def _yield_to_newer_runs(self, name: str, run_id: str) -> None:
        """Point "latest" at the newest run, whose ref this one may have overwritten.

        Only object storage needs this, since it has no lock.
        """
        while self.catalog.is_remote and run_id < (newest := self.run_ids(name)[0]) <= new_run_id():
            self.write_ref(name, LATEST, Ref(self.run(name, newest).version, newest))
            run_id = newest

    def _runs(self, name: str) -> Place:
        return self.root / "runs" / checked_name(name, "dataset")

    def _index_path(self) -> Path | None:
        if isinstance(self.root, Path):
            if not (self.root / MARKER).exists():
                return None
            path = self.root / "index.sqlite"
            if os.access(self.root, os.W_OK) and (not path.exists() or os.access(path, os.W_OK)):
                return path
        cache = cache_folder()
        return cache / f"{digest(str(self.root))}.sqlite" if cache.is_dir() else None


def _close_off(root: Path, mode: int) -> None:
    """Hide a new store from Git and from other users, but never files that are not its own."""
    if os.listdir(root) == [".lock"]:
        (root / ".gitignore").write_text("*\n")
        with suppress(PermissionError):  # someone else has made the folder
            narrow(root, mode)
            return
    for folder in _FOLDERS:
        (root / folder).mkdir(mode, exist_ok=True)
    (root / "index.sqlite").touch(mode & 0o666)


def _place(root: str) -> Place:
    if is_url(root):
        return RemotePath(checked_url(root))
    path = Path(root.removeprefix("file://")).expanduser().resolve()
    if path.is_file():
        raise UsageError(f"The store {path} is a file. Choose a folder with --store.")
    return path


def _stems(folder: Place, pattern: str, suffix: str) -> list[str]:
    names = listing(folder, re.compile(rf"(?:{pattern})\.{suffix}"))
    return sorted(name.rpartition(".")[0] for name in names)
