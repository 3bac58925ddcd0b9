"""Hash new images, and take them through the first steps while they are at hand."""

import tempfile
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import CancelledError, UsageError
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.format.table import NO_EPOCH, ROOT
from tensorprep.storage.index.database import Index
from tensorprep.storage.joins import firsts
from tensorprep.tasks.core.files.downloads import distrust_downloads
from tensorprep.tasks.core.files.listing import Files
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.task import Rows, Stop, Task
from tensorprep.tasks.sources.base.cache import read_parts
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import PixelSpec, SplitSpec
from tensorprep.tasks.sources.base.splitting import arrange
from tensorprep.tasks.sources.images.examining import Finding, examine
from tensorprep.tasks.sources.images.reader import all_rows, sort_out
from tensorprep.tasks.worker.perform import perform

NEW_FILES = "new files"  # counted like a step's rows; no step can have this name
_BYTES_AT_ONCE = 2**30  # of downloads, in a temporary folder


def read_new_files(
    files: Files,
    are_rows: NDArray[np.bool_],
    source: PixelSpec,
    tasks: list[Task],
    stop: Stop,
    result: Result,
) -> Result:
    """Note in the result what each file holds, and perform the `tasks` on those that are rows."""
    distrust_downloads()
    result.found, result.counts[NEW_FILES] = [], 0
    edges = np.flatnonzero(np.diff(np.cumsum(files.sizes) // _BYTES_AT_ONCE)) + 1
    for start, end in pairwise([0, *edges.tolist(), len(files)]):
        some_files, rows = files[start:end], np.flatnonzero(are_rows[start:end] & bool(tasks))
        with tempfile.TemporaryDirectory() as folder:
            copies = {
                some_files[at].path: f"{folder}/{at}" for at in rows if is_url(some_files[at].path)
            }
            for finding in read_parts(partial(_examine, copies), Files.of(some_files)):
                if isinstance(finding, UsageError):
                    raise finding
                result.found.append(finding)
                result.counts[NEW_FILES] += 1
                if stop.is_set():
                    raise CancelledError("The run was cancelled; finished work is kept.")
            at_hand = [
                some_files[at]._replace(path=copies.get(some_files[at].path, some_files[at].path))
                for at in rows
            ]
            found = zip(at_hand, (result.found[start + at] for at in rows), strict=True)
            scan = all_rows(sort_out(Files.of(at_hand), found, source), source, Index(None))
            for task in tasks if scan.ids else ():
                perform(_with_rows(task, scan), result)
    return result


def _with_rows(task: Task, scan: Scan) -> Task:
    """Return the task with the rows that its step lacks. A new file may be an old one renamed."""
    table, node = arrange(scan, None, SplitSpec()), task.rows.node
    is_due = firsts(table.keys)
    if task.stored is None:
        is_due &= task.store.catalog.locate(*node.address, table.keys).is_missing
    rows = Rows(node, table, np.flatnonzero(is_due), np.full(is_due.sum(), NO_EPOCH))
    return replace(task, rows=rows, reads={ROOT: scan.read})


def _examine(copies: dict[str, str], path: str) -> Finding:
    return examine(path, copies.get(path))
