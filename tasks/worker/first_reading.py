"""Hash new images, and take them through the first steps while they are at hand."""

import tempfile
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import CancelledError
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.format.table import NO_EPOCH, ROOT
from tensorprep.storage.index.database import Index
from tensorprep.storage.joins import firsts
from tensorprep.tasks.core.files.listing import Files
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Rows, Stop, Task
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec, SplitSpec
from tensorprep.tasks.sources.base.splitting import arrange
from tensorprep.tasks.sources.images.examining import examine
from tensorprep.tasks.sources.images.reader import all_rows, sort_out
from tensorprep.tasks.worker.perform import perform

NEW_FILES = "new files"  # counted like a step's rows; no step can have this name
_BYTES_AT_ONCE = 2**30  # of downloads, in a temporary folder


def read_new_files(
    files: Files,
    are_rows: NDArray[np.bool_],
    source: SourceSpec,
    tasks: list[Task],
    stop: Stop,
    result: Result,
) -> Result:
    """`tasks` lack their rows. The result has found what each file holds."""
    result.found, result.counts[NEW_FILES] = [], 0
    edges = np.flatnonzero(np.diff(np.cumsum(files.sizes) // _BYTES_AT_ONCE)) + 1
    for start, end in pairwise([0, *edges.tolist(), len(files)]):
        own, rows = files[start:end], np.flatnonzero(are_rows[start:end] & bool(tasks))
        with tempfile.TemporaryDirectory() as folder:
            copies = {own[at].id: f"{folder}/{at}" for at in rows if is_url(own[at].path)}
            for finding in examine(own, copies):
                result.found.append(finding)
                result.counts[NEW_FILES] += 1
                if stop.is_set():
                    raise CancelledError("The run was cancelled; finished work is kept.")
            at_hand = [own[at]._replace(path=copies.get(own[at].id, own[at].path)) for at in rows]
            found = zip(at_hand, (result.found[start + at] for at in rows), strict=True)
            scan = all_rows(sort_out(Files.of(at_hand), found, source), source, Index(None))
            for task in tasks if scan.ids else ():
                perform(_with_rows(task, scan), result)
    return result


def _with_rows(task: Task, scan: Scan) -> Task:
    """Those that its step lacks. A new file may be an old one under another name."""
    table, node = arrange(scan, None, SplitSpec()), task.rows.node
    is_due = firsts(table.keys)
    if task.stored is None:
        is_due &= task.store.catalog.locate(*node.address, table.keys).is_missing
    rows = Rows(node, table, np.flatnonzero(is_due), np.full(is_due.sum(), NO_EPOCH))
    return replace(task, rows=rows, reads={ROOT: scan.read})
