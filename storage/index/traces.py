"""The stored traces of a step: for a row, the files that it read and a hash of each."""

import json
from collections import defaultdict
from itertools import pairwise
from typing import TypeAlias

from tensorprep.storage.format.artifact import traces_key
from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.lookup import stored_rows
from tensorprep.storage.keys import KEY, canonical, content_key

Trace: TypeAlias = dict[str, str]

# Such an entry stands for all that another trace lists, which many rows then share.
LINK = "also:"
UNCHANGED = "unchanged"


def as_text(trace: Trace) -> str:
    """Return a trace as it is stored and hashed. A row that read no file has an empty text."""
    return canonical(trace).decode() if trace else ""


def from_text(text: str) -> Trace:
    return dict(json.loads(text)) if text else {}


def traced_key(row: bytes, text: str) -> bytes:
    """Return the key of a row that has read the files in the trace `text`."""
    return content_key(b"traced" + row + text.encode()) if text else row


def linked_key(text: str) -> bytes:
    """Return the key of a shared trace, which belongs to no row and to which others link."""
    return content_key(text.encode())


def link_to(trace: Trace) -> str:
    return LINK + linked_key(as_text(trace)).hex()


def stored_traces(catalog: Catalog, kind: str, step_key: str) -> dict[bytes, set[str]]:
    """Return the texts of a step's stored traces, by the key of the step's input."""
    traces = defaultdict(set)
    for found in stored_rows(catalog, kind, traces_key(step_key)):
        content = found["outputs.files.utf8"].tobytes()
        rows = found["outputs.row"].reshape(-1).view(KEY).tolist()
        spans = pairwise(found["outputs.files.offsets"].tolist())
        for row, (start, end) in zip(rows, spans, strict=True):
            traces[row].add(content[start:end].decode())
    return dict(traces)
