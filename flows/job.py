"""A pipeline bound to a store and a name, for one run or plan."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from tensorprep.errors import DamageError, UsageError
from tensorprep.flows.options import Options
from tensorprep.flows.pipeline import Pipeline
from tensorprep.flows.pipeline_file import SUFFIXES, read_pipeline
from tensorprep.storage.records import RunRecord
from tensorprep.storage.store import (
    MAX_NAME_BYTES,
    UNSAFE_IN_NAMES,
    Store,
    checked_name,
    new_run_id,
)
from tensorprep.storage.version import Version
from tensorprep.tasks.ledger import Ledger
from tensorprep.tasks.sources import scan_source
from tensorprep.tasks.sources.scan import Scan
from tensorprep.tasks.sources.walk import text_of

Target: TypeAlias = str | os.PathLike[str] | Pipeline


class Job:
    def __init__(self, target: Target, options: Options) -> None:
        self.options = options
        self.pipeline, named_after = _pipeline_of(target)
        source, store = self.pipeline.source, self.pipeline.store
        overrides = {"path": self.pipeline.path_to(source.path), "label": options.label}
        self.source = source.model_copy(update={k: v for k, v in overrides.items() if v})
        self.store = Store(options.store or (store and self.pipeline.path_to(store)))
        if self.store.root == self.source.path:
            raise UsageError("The store cannot be the source itself. Name another with --store.")
        chosen = options.name or self.pipeline.name
        self.name = checked_name(chosen or default_name(named_after), "dataset")
        if not chosen:
            self._require_own_name()
        self.ledger = Ledger(self.store.index)
        self.run_id = new_run_id()
        self.warnings: list[str] = []
        self._scan: Scan | None = None

    def prepare_store(self) -> None:
        if self.source.path.exists():  # a mistyped path should leave no store behind
            self.store.create()

    def scan(self) -> Scan:
        if self._scan is None:
            self.run_id = new_run_id()  # "latest" goes by the time of the scan
            self._scan = scan_source(self.source, self.store.index)
        return self._scan

    def rescan_because(self, reason: str) -> None:
        self._scan = None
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
        if other and other != str(self.source.path) and os.path.exists(other):
            raise UsageError(
                f"The name '{self.name}' belongs to {other} in this store. Choose another with "
                f"--name, or pass --name {self.name} to give it to this source."
            )


def default_name(path: Path) -> str:
    path = Path(os.path.abspath(path))
    stem = path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
    name = UNSAFE_IN_NAMES.sub("_", text_of(stem)).encode()[:MAX_NAME_BYTES]
    return name.decode(errors="ignore") or "data"


def _pipeline_of(target: Target) -> tuple[Pipeline, Path]:
    """The pipeline, and the path that it is named after."""
    if isinstance(target, Pipeline):
        return target, target.folder / target.source.path.expanduser()
    path = Path(target).expanduser()
    if path.suffix.lower() in SUFFIXES and not path.is_dir():
        return read_pipeline(path), path
    return Pipeline(source=os.fspath(target)), path
