"""What a run records of how it made its version, for people and for reading it back."""

import io
import json

import numpy as np

from tensorprep.flows.execute.recipe import pipeline_settings
from tensorprep.flows.plan.plan import Plan
from tensorprep.storage.joins import repeats
from tensorprep.tasks.code.excerpts import excerpts
from tensorprep.tasks.code.texts import joined
from tensorprep.tasks.sources.base.splitting import copy_keys, split_keys
from tensorprep.tasks.sources.base.strata import connected

_MOST_WORDS = 100_000


def attachments(plan: Plan) -> dict[str, tuple[bytes, str]]:
    """The content and the suffix of each."""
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
    return found | ({"groups": (groups, "npy")} if (groups := _groups(plan)) else {})


def _groups(plan: Plan) -> bytes | None:
    """The first of the rows that a fold must keep with each, unless the rows' keys tell that."""
    scan, rows = plan.graph.scan, plan.version.rows
    if scan.groups is None and scan.payloads is None and len(scan.by_basis) == 1:
        return None
    ties = [k[plan.source_rows] for k in (split_keys(scan), copy_keys(scan)) if k is not None]
    if not (ties := [keys for keys in ties if len(repeats(keys)[0])]):
        return None
    np.save(file := io.BytesIO(), connected(ties).astype(np.min_scalar_type(len(rows))))
    return file.getvalue()
