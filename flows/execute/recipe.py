"""A run's pipeline in JSON, from which a pipeline file can be written again."""

import os
from pathlib import Path
from typing import Any

from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.spec.pipeline import Pipeline
from tensorprep.hiding import hidden
from tensorprep.tasks.core.settings import Settings, StepSpec
from tensorprep.tasks.sources.base.spec import SplitSpec

# Each is the only key of a dict that stands for what JSON cannot hold.
PAIRS = "<pairs>"  # a mapping whose keys are not all texts
PYTHON = "<python>"  # an object, which no file can give
_MOST_ITEMS = 10_000


def pipeline_settings(graph: Graph) -> dict[str, Any]:
    """With the options and the exclusions written in."""
    job, scan, pipeline = graph.job, graph.scan, graph.job.pipeline
    source = _plain(job.source.model_copy(update={"url": None, "data": None}))
    place = job.source.place if job.source.data is None else {PYTHON: job.source.place}
    split = pipeline.split or (SplitSpec() if scan.splits is None else None)
    settings = {
        "name": job.name,
        "source": source | {"path": place},
        "split": split and split.model_dump(exclude_none=True),
        "keep_splits": job.keep_splits or None,
        "exclude": scan.excluded,
        "steps": {name: _step(name, spec, pipeline) for name, spec in graph.specs.items()},
        "loaders": _plain(pipeline.loaders),
        "max_rejected": pipeline.max_rejected,
        "max_removed": pipeline.max_removed,
        "report": pipeline.report or None,
    }
    return {name: value for name, value in settings.items() if value not in (None, [], {})}


def _step(name: str, spec: StepSpec, pipeline: Pipeline) -> dict[str, Any]:
    """With absolute paths, since the file will lie elsewhere."""

    def placed(value: Any) -> Any:
        return str(pipeline.path_to(value)) if isinstance(value, Path) else value

    own = dict(_plain(spec))
    for setting in own.keys() & type(spec).model_fields.keys():
        value = getattr(spec, setting)
        if setting == "model" and isinstance(value, str):
            value = Path(value) if os.path.isdir(pipeline.folder / value) else value
        own[setting] = _plain([*map(placed, value)] if isinstance(value, list) else placed(value))
    return dict(hidden({n: value for n, value in own.items() if (n, value) != ("use", name)}))


def _plain(value: Any, inside: tuple[int, ...] = (), *, is_exact: bool = False) -> Any:
    """An argument of the user's function `is_exact`: a list for a tuple would be another step."""
    if isinstance(value, Settings):
        known = type(value).model_fields
        own = ((known[n].alias or n, known[n].get_default(), v) for n, v in value if n in known)
        given = {n: _plain(v) for n, usual, v in own if type(v) is not type(usual) or v != usual}
        return given | {n: _plain(v, is_exact=True) for n, v in (value.model_extra or {}).items()}
    if value is None or type(value) in (str, int, float, bool):
        return value
    is_open = type(value) in (dict, list) or (type(value) is tuple and not is_exact)
    if is_open and id(value) not in inside and len(value) <= _MOST_ITEMS:
        parts = [*value.items()] if isinstance(value, dict) else [[item] for item in value]
        parts = [[_plain(v, (*inside, id(value)), is_exact=is_exact) for v in own] for own in parts]
        if not isinstance(value, dict):
            return [item for (item,) in parts]
        return dict(parts) if all(type(key) is str for key in value) else {PAIRS: parts}
    if not is_exact and isinstance(value, os.PathLike):
        return os.fspath(value)
    if not is_exact and hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    return {PYTHON: type(value).__name__}
