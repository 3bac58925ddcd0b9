"""Read a source's new parts, and take images through the first steps while they are at hand."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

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
from tensorprep.tasks.sources.base.cache import GONE, read_parts
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import PixelSpec
from tensorprep.tasks.sources.base.split_spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import arrange
from tensorprep.tasks.sources.images import Finding, all_rows, examine, sort_out
from tensorprep.tasks.worker.perform import perform

NEW_FILES = "new files"  # counted like a step's rows; no step can have this name
_BYTES_AT_ONCE = 2**30  # of downloads, in a temporary folder


def read_new_parts(
    reader: Callable[[str], object], files: Files, stop: Stop, result: Result
) -> Result:
    """Put the reader's fact for each file into the result."""
    distrust_downloads()
    result.found = []
    for fact in read_parts(partial(_unless_refused, reader), files):
        result.found.append(fact)
        result.counts[NEW_FILES] += 1
        if stop.is_set():
            raise CancelledError("The run was cancelled; finished work is kept.")
    return result


def read_new_files(
    files: Files,
    are_rows: NDArray[np.bool_],
    source: PixelSpec,
    tasks: list[Task],
    stop: Stop,
    result: Result,
) -> Result:
    """Note in the result what each file holds, and perform the `tasks` on those that are rows."""
    found, result.counts[NEW_FILES] = list[Finding](), 0
    edges = np.flatnonzero(np.diff(np.cumsum(files.sizes) // _BYTES_AT_ONCE)) + 1
    for span in np.split(np.arange(len(files)), edges):
        rows = [*files.take(chosen := span[are_rows[span] & bool(tasks)])]
        with tempfile.TemporaryDirectory() as folder:
            copies = {row.path: f"{folder}/{at}" for at, row in enumerate(rows) if is_url(row.path)}
            found += read_new_parts(partial(_examine, copies), files.take(span), stop, result).found
            at_hand = [row._replace(path=copies.get(row.path, row.path)) for row in rows]
            pairs = zip(at_hand, (found[at] for at in chosen), strict=True)
            scan = all_rows(sort_out(Files.of(at_hand), pairs, source), source, Index(None))
            for task in tasks if scan.ids else ():
                perform(_with_rows(task, scan), result)
    result.found = found
    return result


def _unless_refused(reader: Callable[[str], object], path: str) -> object:
    """Leave a refused file to the next scan, which reports it or finds a way round it."""
    with suppress(UsageError):
        return reader(path)
    return GONE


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
