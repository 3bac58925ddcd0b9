"""What a run records of how it made its version: its pipeline as JSON, its code and its groups."""

import io
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tensorprep.errors import DamageError
from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.spec.pipeline import Pipeline
from tensorprep.hiding import Secret, hidden
from tensorprep.storage.joins import repeats
from tensorprep.storage.meta.files import META, as_files, stored_files
from tensorprep.tasks.code.excerpts import excerpts
from tensorprep.tasks.code.texts import joined
from tensorprep.tasks.core.settings import Settings, StepSpec
from tensorprep.tasks.sources.base.origin import Origin
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.split_spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import copy_keys, split_keys
from tensorprep.tasks.sources.base.strata import connected

_MOST_WORDS = 100_000

# Each is the only key of a dict that stands for what JSON cannot hold.
PAIRS = "<pairs>"  # a mapping whose keys are not all texts
PYTHON = "<python>"  # an object, which no file can give
_MOST_ITEMS = 10_000


def meta_files(plan: Plan) -> list[bytes]:
    """Return the files of the version's metadata, which the latest run may have stored already."""
    job, meta = plan.job, plan.graph.scan.meta
    if not meta:
        return []
    if job.previous and (job.previous.version, job.previous.meta) == (plan.version.id, meta.digest):
        with suppress(DamageError):
            return stored_files(job.store, job.name, job.previous)
    return [*as_files(meta, plan.source_rows, plan.version.rows.keys)]


def attachments(plan: Plan, meta: list[bytes]) -> dict[str, tuple[bytes, str]]:
    """Return the files to attach to the run's record, each as its content and its suffix."""
    graph = plan.graph
    own_code = (node.step.own_code for node in graph.nodes)
    sources = joined(code.snapshot for code in own_code if code)
    pipeline = pipeline_settings(graph)
    words = (pair for scan in graph.scan.by_basis.values() for pair in scan.words.items())
    provenance = {
        "pipeline": pipeline,
        "folder": str(graph.job.pipeline.folder),
        "code": excerpts(sources.reaching(pipeline["steps"])),
        "words": sorted(words)[:_MOST_WORDS],
        "exported": graph.scan.exported,
    }
    if excluded := graph.scan.excluded_rows:
        provenance["excluded"] = {name: row.key for name, row in excluded.items()}
    found = {"provenance": (json.dumps(provenance).encode(), "json")}
    found |= {f"{META}{number}": (file, "parquet") for number, file in enumerate(meta)}
    return found | ({"groups": (groups, "npy")} if (groups := _groups(plan)) else {})


def _groups(plan: Plan) -> bytes | None:
    """Return an .npy file that gives each row the first row that must share a fold with it.

    Returns None if the rows' keys tell that already.
    """
    scan, rows = plan.graph.scan, plan.version.rows
    if scan.groups is None and scan.payloads is None and len(scan.by_basis) == 1:
        return None
    ties = [k[plan.source_rows] for k in (split_keys(scan), copy_keys(scan)) if k is not None]
    if not (ties := [keys for keys in ties if len(repeats(keys)[0])]):
        return None
    np.save(file := io.BytesIO(), connected(ties).astype(np.min_scalar_type(len(rows))))
    return file.getvalue()


def pipeline_settings(graph: Graph) -> dict[str, Any]:
    """Return the pipeline as JSON, with the run's options and exclusions written into it."""
    job, scan, pipeline = graph.job, graph.scan, graph.job.pipeline
    is_drawn = scan.is_split_by_time or scan.is_unsplit.any()
    split = pipeline.split or (SplitSpec() if is_drawn else None)
    settings = {
        "name": job.name,
        "source": _origin(job.source),
        "split": split and split.as_recorded(),
        "keep_splits": job.keep_splits or None,
        "exclude": scan.excluded,
        "steps": {name: _step(name, spec, pipeline) for name, spec in graph.specs.items()},
        "loaders": _plain(pipeline.loaders),
        "max_rejected": pipeline.max_rejected,
        "max_removed": pipeline.max_removed,
        "report": pipeline.report or None,
    }
    return {name: value for name, value in settings.items() if value not in (None, [], {})}


def _origin(spec: Origin) -> dict[str, Any]:
    """Return the settings of a source or a join, with its place as its `path`, and no password."""
    unsaid = dict.fromkeys(["url", "database", "password", "data"])
    settings = dict(_plain(spec.model_copy(update=unsaid)))
    settings["path"] = spec.place if spec.data is None else {PYTHON: spec.place}
    if isinstance(spec, SourceSpec) and spec.join:
        settings["join"] = [*map(_origin, spec.join)]
    if isinstance(spec, SourceSpec) and spec.parts:
        settings["parts"] = {name: _origin(part) for name, part in spec.parts.items()}
        del settings["path"]
    return settings


def _step(name: str, spec: StepSpec, pipeline: Pipeline) -> dict[str, Any]:
    """Return a step's settings as JSON, with absolute paths, since the file will lie elsewhere."""

    def placed(value: Any) -> Any:
        return str(pipeline.path_to(value)) if isinstance(value, Path) else value

    settings = dict(_plain(spec))
    for setting in settings.keys() & type(spec).model_fields.keys():
        value = getattr(spec, setting)
        if setting == "model" and isinstance(value, str):
            value = Path(value) if os.path.isdir(pipeline.folder / value) else value
        settings[setting] = _plain(
            [*map(placed, value)] if isinstance(value, list) else placed(value)
        )
    return dict(hidden({n: value for n, value in settings.items() if (n, value) != ("use", name)}))


def _plain(value: Any, inside: tuple[int, ...] = (), *, is_exact: bool = False) -> Any:
    """Return a value as JSON, or else a marker that names its type.

    An argument of the user's function `is_exact`: it is never converted, since a list in place of a
    tuple would give another key.
    """
    if isinstance(value, Settings):
        known = type(value).model_fields
        fields = ((known[n].alias or n, known[n].get_default(), v) for n, v in value if n in known)
        given = {n: _plain(v) for n, usual, v in fields if type(v) is not type(usual) or v != usual}
        return given | {n: _plain(v, is_exact=True) for n, v in (value.model_extra or {}).items()}
    if value is None or type(value) in (str, Secret, int, float, bool):
        return value
    is_open = type(value) in (dict, list) or (type(value) is tuple and not is_exact)
    if is_open and id(value) not in inside and len(value) <= _MOST_ITEMS:
        parts = [*value.items()] if isinstance(value, dict) else [[item] for item in value]
        inside = (*inside, id(value))
        parts = [[_plain(v, inside, is_exact=is_exact) for v in part] for part in parts]
        if not isinstance(value, dict):
            return [item for (item,) in parts]
        return dict(parts) if all(type(key) is str for key in value) else {PAIRS: parts}
    if not is_exact and isinstance(value, os.PathLike):
        return os.fspath(value)
    if not is_exact and hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    return {PYTHON: type(value).__name__}
