"""Remember the scan of data files, so that a rerun need not parse them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cache
from pathlib import Path

import numpy as np

from tensorprep.errors import SourceChangedError, explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.format.ids import Counted, Texts, as_ids
from tensorprep.storage.index.arrays import recall, remember
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.joins import are_equal
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.opening import file_key, member_status
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.version import __version__

# Raise it whenever the same files and settings would give another scan.
_SCAN_VERSION = 10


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
    request = request_of(source, "content")
    content, names = _content(source, files, index), digest([file.id for file in beside])
    if known := recalled_scan(index, request, (content, names)):
        rescanned = cache(lambda: _same(scan_files(), known))
        return replace(known, read=lambda rows: rescanned().read(rows))
    scan = scan_files()
    if _content(source, files, index) != content:
        raise SourceChangedError(f"{source.path} was changed while it was being read.")
    if scan.is_self_contained:
        remember_scan(index, request, (content, names), scan)
    return scan


def _content(source: SourceSpec, files: Sequence[File], index: Index) -> list[tuple[str, bytes]]:
    with (
        explained(f"read {source.path}"),
        FileMemo(index, "data", source.memo_name, file_key) as memo,
    ):
        return [(file.id, memo(file.path, status_now(file))) for file in files]


def status_now(file: File) -> os.stat_result:
    """A member's takes no look into its archive."""
    holder = next(path for path in (Path(file.path), *Path(file.path).parents) if path.exists())
    status = os.stat(file.path if holder.is_dir() else holder)
    return status if holder == Path(file.path) else member_status(status, file.status.st_size)


def request_of(source: SourceSpec, known_by: str) -> str:
    return digest([_SCAN_VERSION, __version__, known_by, ascii(source.model_dump())])


def remember_scan(index: Index, request: str, state: object, scan: Scan) -> None:
    """All but its `read`. `state` tells what it was made of."""
    values = {f.name: getattr(scan, f.name) for f in fields(scan) if f.name != "read"}
    if isinstance(ids := as_ids(scan.ids), Counted):
        values |= {"ids": (ids.prefixes, ids.lengths), "chosen": ids.chosen}
    else:
        values["ids"] = scratch.joined(map(ids.encoded, scratch.spans(len(ids))))
    arrays = {name: values.pop(name) for name in [*values] if isinstance(values[name], np.ndarray)}
    remember(index, "scans", request, (state, values), arrays)


def recalled_scan(index: Index, request: str, state: object) -> Scan | None:
    """Without a `read`."""
    about, stored = recall(index, "scans", request)
    if not about or about[0] != state or (arrays := stored.arrays()) is None:
        return None
    values = about[1] | arrays | {"read": None}
    is_counted, ids = "chosen" in values, values.pop("ids")
    ids = Counted(ids[0], ids[1], values.pop("chosen")) if is_counted else Texts(ids)
    return Scan(ids=ids, **values)


def _same(fresh: Scan, known: Scan) -> Scan:
    if not are_equal(fresh.keys, known.keys) or fresh.schema != known.schema:
        raise SourceChangedError("The source was changed during the run.")
    return fresh
