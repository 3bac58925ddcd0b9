"""A pipeline bound to a store and a name, for one run or plan."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from tensorprep.errors import DamageError, UsageError
from tensorprep.flows.plan.exclusion import without_excluded
from tensorprep.flows.spec.options import Options
from tensorprep.flows.spec.pipeline import Pipeline
from tensorprep.flows.spec.pipeline_file import SUFFIXES, read_pipeline
from tensorprep.flows.spec.runner import checked_runner
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.format.names import (
    MAX_NAME_BYTES,
    UNSAFE_IN_NAMES,
    checked_name,
    new_run_id,
)
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import Version
from tensorprep.storage.leases import Lease
from tensorprep.storage.store import Store
from tensorprep.tasks.ledger import Ledger
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.walk import text_of
from tensorprep.tasks.sources.scanning import scan_source
from tensorprep.tasks.steps.node import Node

Target: TypeAlias = Any  # a path, a Pipeline, or data in memory
IN_CODE = "tp.Pipeline"


class Job:
    def __init__(self, target: Target, options: Options) -> None:
        self.options = options
        self.pipeline, named_after, self.maker = _pipeline_of(target)
        self.source, store = _source_of(self.pipeline, options), self.pipeline.store
        if store and "://" not in str(store):
            store = self.pipeline.path_to(Path(store))
        self.store = Store(options.store or store)
        self.runner = checked_runner(options.runner) if options.runner else self.pipeline.runner
        if str(self.store.root) == self.origin:
            raise UsageError("The store cannot be the source itself. Name another with --store.")
        chosen = options.name or self.pipeline.name
        self.name = checked_name(chosen or default_name(named_after), "dataset")
        if not chosen:
            self._require_own_name()
        self.ledger = Ledger(self.store.index)
        self.run_id = new_run_id()
        self.warnings: list[str] = []
        self.spot_checked: dict[str, int] = {}  # rows, by step
        self.graph: list[Node] | None = None  # kept between plans: hashing code takes time
        self.lease: Lease | None = None
        self._scan: Scan | None = None

    @property
    def origin(self) -> str:
        """Where the data is, in words."""
        if self.source.data is not None:
            return f"a {type(self.source.data).__name__} in memory"
        return self.source.place

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around a run, whose plans then claim what they count on."""
        if not self.source.path.exists():  # a mistyped path should leave no store behind
            yield
            return
        self.store.create()
        with Lease(self.store) as self.lease:
            yield

    def note_changes_of_code(self) -> None:
        """Code that has run may have filled a cache of its own."""
        if self.spot_checked or self.ledger.progress:
            for node in self.graph or ():
                if node.code:
                    node.code.note_own_changes()

    def commit(self, record: RunRecord) -> None:
        """Record a complete run, and clear away the damaged files that it has made up for."""
        self.store.commit(self.name, record)
        own = {"", *(step["key"] for step in record.steps.values())}
        for kind in {step["kind"] for step in record.steps.values()}:
            for entry in self.store.catalog.entries(kind):
                if entry.problem and entry.stamp and entry.step_key in own:
                    self.store.catalog.remove(entry)

    def scan(self) -> Scan:
        if self._scan is None:
            self.run_id = new_run_id()  # "latest" goes by the time of the scan
            found = scan_source(self.source, self.store.index, self.pipeline.folder)
            self._scan = without_excluded(found, self.pipeline)
        return self._scan

    def rescan_because(self, reason: str) -> None:
        self._scan = self.graph = None
        self.spot_checked.clear()
        self.warnings.append(reason)
        self.ledger.stop.clear()

    @cached_property
    def previous(self) -> RunRecord | None:
        """The dataset's latest run, or the newest one that can still be read."""
        try:
            if self.store.ref(self.name):
                return self.store.find_run(self.name)
        except DamageError:
            pass
        return next(iter(self.store.runs(self.name)), None)

    @cached_property
    def previous_version(self) -> Version | None:
        with suppress(DamageError):
            return self.store.version(self.previous.version) if self.previous else None
        return None

    def _require_own_name(self) -> None:
        other = self.previous.source if self.previous else None
        if other and other != self.origin and (is_url(other) or os.path.exists(other)):
            raise UsageError(
                f"The name '{self.name}' belongs to {other} in this store. Choose another with "
                f"--name, or pass --name {self.name} to give it to this source."
            )


def default_name(path: Path) -> str:
    path = Path(os.path.abspath(path))
    stem = path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
    name = UNSAFE_IN_NAMES.sub("_", text_of(stem)).encode()[:MAX_NAME_BYTES]
    return name.decode(errors="ignore") or "data"


def _pipeline_of(target: Target) -> tuple[Pipeline, Path, str | None]:
    """The pipeline, the path that it is named after, and where the user wrote it, if anywhere."""
    if not isinstance(target, str | os.PathLike):
        pipeline = target if isinstance(target, Pipeline) else Pipeline(source={"data": target})
        source, maker = pipeline.source, IN_CODE if pipeline is target else None
        own = pipeline.folder / (source.path.expanduser() if source.data is None else "data")
        return pipeline, Path(source.url) if source.url else own, maker
    path = Path(target).expanduser()
    if path.suffix.lower() in SUFFIXES and not path.is_dir():
        if is_url(target):
            raise UsageError("A pipeline file must be on this machine. Its `source:` may be a URL.")
        return read_pipeline(path), path, text_of(str(path.resolve()))
    return Pipeline(source=os.fspath(target)), path, None


def _source_of(pipeline: Pipeline, options: Options) -> SourceSpec:
    source = pipeline.source
    changes = {
        "path": pipeline.path_to(source.path),
        "root": source.root and pipeline.path_to(source.root),
        "label": options.label,
        "text": options.text,
    }
    return source.model_copy(update={name: value for name, value in changes.items() if value})
