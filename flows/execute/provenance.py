"""What a run records of how it made its version, for people and for reading it back."""

import io
import json
import os
from typing import Any

import numpy as np
from pydantic import BaseModel

from tensorprep.flows.plan.graph import Graph
from tensorprep.flows.plan.plan import Plan
from tensorprep.storage.joins import repeats
from tensorprep.tasks.sources.base.spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import split_keys
from tensorprep.tasks.sources.base.strata import leaders_of

_MOST_WORDS = 100_000


def attachments(plan: Plan) -> dict[str, tuple[bytes, str]]:
    """The content and the suffix of each."""
    graph = plan.graph
    own_code = (node.step.own_code for node in graph.nodes)
    words = (pair for scan in graph.scan.by_basis.values() for pair in scan.words.items())
    provenance = {
        "pipeline": pipeline_settings(graph),
        "folder": str(graph.job.pipeline.folder),
        "code": {name: text for code in own_code if code for name, text in code.texts.items()},
        "words": sorted(words)[:_MOST_WORDS],
        "exported": graph.scan.exported,
    }
    found = {"provenance": (json.dumps(provenance, indent=1).encode(), "json")}
    return found | ({"groups": (groups, "npy")} if (groups := _groups(plan)) else {})


def pipeline_settings(graph: Graph) -> dict[str, Any]:
    """As a pipeline file has them, with the options and the exclusions written in."""
    job, scan, pipeline = graph.job, graph.scan, graph.job.pipeline
    source = {name: value for name, value in _plain(job.source).items() if name != "url"}
    place = job.source.place if job.source.data is None else f"<{job.source.place}>"
    split = pipeline.split or (SplitSpec() if scan.splits is None else None)
    steps = {name: _plain(spec) for name, spec in graph.specs.items()}
    settings = {
        "name": job.name,
        "source": source | {"path": place},
        "split": split and {"seed": split.seed} | split.model_dump(exclude_none=True),
        "exclude": scan.excluded,
        "steps": {
            n: {k: v for k, v in own.items() if (k, v) != ("use", n)} for n, own in steps.items()
        },
    }
    settings |= {
        n: _plain(getattr(pipeline, n)) for n in ("loaders", "max_rejected", "max_removed")
    }
    settings["report"] = pipeline.report or None
    return {name: value for name, value in settings.items() if value not in (None, [], {})}


def _plain(value: Any) -> Any:
    """As JSON. A function is named by its place, and any other object by its type."""
    if isinstance(value, BaseModel):
        known = type(value).model_fields
        own = ((known[n].alias or n, known[n].default, v) for n, v in value if n in known)
        given = {name: v for name, usual, v in own if type(v) is not type(usual) or v != usual}
        return _plain({n: v for n, v in given.items() if n != "data"} | (value.model_extra or {}))
    if isinstance(value, dict):
        return {str(name): _plain(own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | int | float | None):
        return value
    if hasattr(value, "__qualname__") and hasattr(value, "__module__"):
        return f"{value.__module__}:{value.__qualname__}"
    return f"<{type(value).__name__}>"


def _groups(plan: Plan) -> bytes | None:
    """The first row of each row's group, unless the rows' own keys tell that."""
    scan, rows = plan.graph.scan, plan.version.rows
    if scan.groups is None and len(scan.by_basis) == 1:
        return None
    keys = split_keys(scan)[plan.source_rows]
    if not len(repeats(keys)[0]):
        return None
    np.save(file := io.BytesIO(), leaders_of(keys).astype(np.min_scalar_type(len(rows))))
    return file.getvalue()
