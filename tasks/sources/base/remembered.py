"""Remember the scan of data files, so that a rerun need not parse them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tensorprep.errors import SourceChangedError, explained
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.keys import digest
from tensorprep.tasks.sources.archives.opening import file_key, member_status
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.walk import File

# Raise it whenever the same files and settings would give another scan.
_SCAN_VERSION = 6


def remembered_scan(
    source: SourceSpec,
    files: Sequence[File],
    index: Index,
    scan_files: Callable[[], Scan],
    beside: Sequence[File] = (),
) -> Scan:
    """The files are read again only if rows of them have to be loaded.

    Of the files `beside` them, the scan may depend on the names.
    """
    request = digest([_SCAN_VERSION, ascii(source.model_dump())])
    content, names = _content(source, files, index), digest([file.id for file in beside])
    known = index.get("scans", request)
    if known and known[0] == (content, names):
        rescanned = cache(scan_files)
        scan = Scan(read=lambda rows: _same(rescanned(), scan).read(rows), **_unpacked(known[1]))
        return scan
    scan = scan_files()
    if _content(source, files, index) != content:
        raise SourceChangedError(f"{source.path} was changed while it was being read.")
    if scan.is_self_contained:
        index.put("scans", {request: ((content, names), _packed(scan))})
    return scan


def _content(source: SourceSpec, files: Sequence[File], index: Index) -> list[tuple[str, bytes]]:
    with (
        explained(f"read {source.path}"),
        FileMemo(index, "data", source.memo_name, file_key) as memo,
    ):
        return [(file.id, memo(file.path, _status(file))) for file in files]


def _status(file: File) -> os.stat_result:
    """As it is now. A member's takes no look into its archive."""
    holder = next(path for path in (Path(file.path), *Path(file.path).parents) if path.exists())
    status = os.stat(file.path if holder.is_dir() else holder)
    return status if holder == Path(file.path) else member_status(status, file.status.st_size)


def _same(fresh: Scan, known: Scan) -> Scan:
    if fresh.keys.tobytes() != known.keys.tobytes() or fresh.schema != known.schema:
        raise SourceChangedError("The source was changed during the run.")
    return fresh


def _packed(scan: Scan) -> tuple[dict[str, Any], dict[str, Any]]:
    values = {f.name: getattr(scan, f.name) for f in fields(scan) if f.name != "read"}
    arrays = {
        name: values.pop(name) for name in list(values) if isinstance(values[name], np.ndarray)
    }
    return values, {name: (a.tobytes(), a.dtype.str, a.shape) for name, a in arrays.items()}


def _unpacked(packed: tuple[dict[str, Any], dict[str, Any]]) -> dict[str, Any]:
    values, arrays = packed
    for name, (content, dtype, shape) in arrays.items():
        values[name] = np.frombuffer(content, dtype).reshape(shape)
    return values
