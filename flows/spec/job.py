"""A pipeline bound to a store and a name, for one run or plan."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

from tensorprep.errors import DamageError, UsageError
from tensorprep.flows.spec.options import Options
from tensorprep.flows.spec.pipeline import FILE_SUFFIXES, Pipeline
from tensorprep.flows.spec.runner import checked_runner
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.format.manifest import Manifest
from tensorprep.storage.format.names import MAX_NAME_BYTES, PREVIEW, UNSAFE_IN_NAMES, checked_name
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import Version
from tensorprep.storage.store import Store
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.files.listing import uncompressed_name
from tensorprep.tasks.core.files.walk import text_of
from tensorprep.tasks.sources.base.split_spec import NOT_BY_TIME, SplitSpec
from tensorprep.tasks.sources.registry import AnySourceSpec

Target: TypeAlias = Any  # a path, a Pipeline, or data in memory
IN_CODE = "tp.Pipeline"
_A_PIPELINE = f"a {IN_CODE}"
_MAX_REMOVED = 0.5


@dataclass(frozen=True, eq=False)
class Job:
    pipeline: Pipeline
    options: Options
    maker: str | None  # where the user wrote the pipeline, if anywhere
    source: AnySourceSpec  # with the options applied, and its paths absolute
    store: Store
    name: str
    runner: Any

    @classmethod
    def of(cls, target: Target, options: Options, *, publishes: bool = True) -> Self:
        """Bind a target to its store and name. Unless it `publishes`, the name may be another's."""
        pipeline, named_after, maker = _pipeline_of(target)
        source, root = _source_of(pipeline, options), pipeline.store
        if root and "://" not in str(root):
            root = pipeline.path_to(Path(root))
        store = Store(options.store or root)
        runner = checked_runner(options.runner) if options.runner else pipeline.runner
        if options.debug:
            runner, options = None, replace(options, workers=1)
        if options.limit:
            pipeline = pipeline.model_copy(update={"report": False})
        if str(store.root) == source.place:
            raise UsageError("The store cannot be the source itself. Name another with --store.")
        chosen = options.name or pipeline.name
        name = checked_name(chosen or default_name(named_after), "dataset")
        job = cls(pipeline, options, maker, source, store, name, runner)
        if not chosen:
            job._require_own_name()
        if publishes and not options.limit and job.takeover:
            raise UsageError(job.takeover)
        return job

    @property
    def parameters(self) -> dict[str, str]:
        """The parameters that the UI shows for the flow run."""
        shown = {"target": self.source.place, "store": str(self.store.root), "name": self.name}
        return shown | ({"pipeline": self.maker} if self.maker else {})

    @property
    def tags(self) -> list[str]:
        """The tags of the flow run."""
        return [self.name, *[PREVIEW] * bool(self.options.limit)]

    @property
    def max_removed(self) -> float:
        shares = self.options.max_removed, self.pipeline.max_removed, _MAX_REMOVED
        return next(share for share in shares if share is not None)

    @property
    def keep_splits(self) -> bool | None:
        asked = self.options.keep_splits
        return self.pipeline.keep_splits if asked is None else asked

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
    def previous_provenance(self) -> dict[str, Any]:
        """What the latest run recorded of how it was made. Empty if there is no such record."""
        with suppress(DamageError):
            stored = self.previous and self.store.attached(self.name, self.previous, "provenance")
            return dict(json.loads(stored or "{}"))
        return {}

    @property
    def previous_settings(self) -> dict[str, Any]:
        """The latest run's pipeline, as JSON."""
        return dict(self.previous_provenance.get("pipeline", {}))

    @property
    def has_left_its_source(self) -> bool:
        """Whether the latest version was made of another source, which is still there."""
        other = self.previous.source if self.previous else self.source.place
        return other != self.source.place and (is_url(other) or os.path.exists(other))

    @property
    def other_maker(self) -> str | None:
        """The pipeline that made the latest version, unless it is this one or has only moved."""
        if not self.previous:
            return None
        # A record without that entry may come from the file that `init` would write.
        usual = os.path.abspath(f"{self.name}.yaml")
        is_usual = self.maker is None and os.path.exists(usual)
        maker = self.previous.summary.get("pipeline", usual if is_usual else None)
        if maker in (None, self.maker):
            return None
        if maker == IN_CODE:
            return _A_PIPELINE
        return str(maker) if os.path.exists(maker) or self.maker in (None, IN_CODE) else None

    @cached_property
    def previous_manifest(self) -> Manifest | None:
        with suppress(DamageError):
            return self.store.manifest(self.previous.version) if self.previous else None
        return None

    def previous_version(self, without: frozenset[str]) -> Version | None:
        """Return the latest version without the named pages, or None if it cannot be read."""
        if without not in self._previous_parts and self.previous_manifest:
            with suppress(DamageError):
                self._previous_parts[without] = self.previous_manifest.version(without)
        return self._previous_parts.get(without)

    @cached_property
    def _previous_parts(self) -> dict[frozenset[str], Version]:
        return {}

    @property
    def _replaces_plain_data(self) -> bool:
        """Whether this is data in memory, and the latest version had no settings that choose rows.

        Data in memory shares one default name, which only such settings can claim.
        """
        before, usual = self.previous_settings, SplitSpec().as_recorded()
        choices = {*before.get("source", ())} - {"path", "label", "text", "type"}
        chooses_rows = choices or {"exclude", "keep_splits"} & {*before}
        is_plain = not chooses_rows and before.get("split", usual) == usual
        return self.source.data is not None and is_plain

    @property
    def takeover(self) -> str | None:
        """The message that another pipeline has this job's name, unless the name was chosen.

        A pipeline file may take over from a `tp.Pipeline`, and either from a bare run.
        """
        if self.options.name or self.pipeline.name or not (maker := self.other_maker):
            return None
        if maker == _A_PIPELINE and (self.maker or self._replaces_plain_data):
            return None
        has_moved = maker != _A_PIPELINE and not os.path.exists(maker)
        return (
            f"The name '{self.name}' belongs to {maker} in this store, whose settings this run "
            f"would drop. {'That file has moved or gone. ' * has_moved}Run that pipeline instead, "
            f"or choose another name with --name (in Python, name=), or pass --name {self.name} to "
            "take it over."
        )

    def _require_own_name(self) -> None:
        if self.previous and self.has_left_its_source:
            raise UsageError(
                f"The name '{self.name}' belongs to {self.previous.source} in this store. Choose "
                f"another with --name, or pass --name {self.name} to give it to this source."
            )


def default_name(path: Path) -> str:
    path = Path(os.path.abspath(path))
    stem = path.name if path.is_dir() else Path(uncompressed_name(path.name)).stem
    name = UNSAFE_IN_NAMES.sub("_", text_of(stem)).encode()[:MAX_NAME_BYTES]
    return name.decode(errors="ignore") or "data"


def _pipeline_of(target: Target) -> tuple[Pipeline, Path, str | None]:
    """Return a target's pipeline, the path that it is named after, and where the user wrote it."""
    if not isinstance(target, str | os.PathLike):
        pipeline = target if isinstance(target, Pipeline) else Pipeline(source={"data": target})
        maker = IN_CODE if pipeline is target else None
        return pipeline, pipeline.source.named_after(pipeline.folder), maker
    path = Path(target).expanduser()
    if path.suffix.lower() in FILE_SUFFIXES and not path.is_dir():
        if is_url(target):
            raise UsageError("A pipeline file must be on this machine. Its `source:` may be a URL.")
        from tensorprep.flows.spec.pipeline_file import read_pipeline  # a folder needs no YAML

        return read_pipeline(path), path, text_of(str(path.resolve()))
    return Pipeline(source=os.fspath(target)), path, None


def _source_of(pipeline: Pipeline, options: Options) -> AnySourceSpec:
    source, split = pipeline.source.located(pipeline.path_to), pipeline.split or SplitSpec()
    by = split.by if split.by != NOT_BY_TIME else None
    if by and source.time and column_name(by) != column_name(source.time):
        raise UsageError(
            f"`split:` goes by '{by}', but the source's `time:` is '{source.time}'. Remove one."
        )
    changes = {
        "time": source.time or by,
        "label": options.label,
        "text": options.text,
        "type": options.type,
    }
    return source.model_copy(update={name: value for name, value in changes.items() if value})
