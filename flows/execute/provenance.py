"""What a run records of how it made its version, for people and for reading it back."""

import io
import json

import numpy as np

from tensorprep.flows.execute.recipe import pipeline_settings
from tensorprep.flows.plan.plan import Plan
from tensorprep.storage.joins import repeats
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
    found = {"provenance": (json.dumps(provenance).encode(), "json")}
    return found | ({"groups": (groups, "npy")} if (groups := _groups(plan)) else {})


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
