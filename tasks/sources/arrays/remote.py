"""Give the named arrays of some files. Those behind a URL stay there, and workers outline them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.arrays import BFLOAT16, LazyRows, as_rows, dtype_of
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.samples import Read
from tensorprep.tasks.sources.arrays.rows import RemoteRows, chunks_of_rows
from tensorprep.tasks.sources.base.cache import Bulk, PartCache
from tensorprep.tasks.sources.base.part_rows import PartRows
from tensorprep.tasks.sources.base.row_keys import keys_of_rows

_INLINE_BYTES = 64  # of a row; so narrow an array may be the targets, and comes with its outline


Named: TypeAlias = dict[str, Any]


def arrays_in(
    opener: Callable[[str], Named],
    cache: PartCache,
    files: Sequence[File],
    *,
    are_rows: bool = False,
) -> list[Named]:
    """Return what `opener` gives for each file, with stand-ins for the arrays behind a URL.

    If the arrays `are_rows`, each is given as an array of that one row.
    """
    opener = partial(_as_single_rows, opener) if are_rows else opener
    if not (files and is_url(files[0].path)):
        return [opener(file.path) for file in files]
    found, outlines = [], cache.read_bulk(partial(_outline, opener), files)
    for file, (forms, arrays) in zip(files, outlines, strict=True):
        stand_ins = {n: _stand_in(opener, file.path, n, forms[n], arrays) for n in forms or ()}
        found.append(opener(file.path) if forms is None else stand_ins)
    return found


def _as_single_rows(opener: Callable[[str], Named], path: str) -> Named:
    def single(rows: Array) -> LazyRows:
        return LazyRows((1, *rows.shape), rows.dtype, lambda at: rows[:][None][at])

    return {name: single(as_rows(value)) for name, value in opener(path).items()}


def _outline(opener: Callable[[str], Named], path: str) -> Bulk:
    """Return each array's form and keys, or no forms if the file holds more than plain arrays."""
    forms, arrays = {}, {}
    for name, value in opener(path).items():
        is_plain = getattr(value, "ndim", 0) and getattr(value, "dtype", None) != np.dtype(object)
        if not is_plain or path.lower().endswith(".mat"):
            return None, {}
        rows, not_finite = as_rows(value), list[int]()
        dtype = rows.dtype.newbyteorder("=")
        if dtype.kind not in "biuf" or rows[:1].nbytes <= _INLINE_BYTES:
            arrays[f"values of {name}"] = np.ascontiguousarray(rows[:], dtype)
        if dtype.kind in "biuf" and 0 not in rows.shape:
            chunks = chunks_of_rows([rows], dtype, not_finite)
            arrays[f"keys of {name}"] = keys_of_rows(chunks, None, "").keys
        forms[name] = rows.shape, dtype.str, dtype_of(rows) == "bfloat16", sum(not_finite)
    return forms, arrays


def _stand_in(
    opener: Callable[[str], Named], path: str, name: str, form: Any, arrays: Named
) -> Any:
    shape, dtype, is_bfloat16, not_finite = form
    dtype, values = BFLOAT16 if is_bfloat16 else np.dtype(dtype), arrays.get(f"values of {name}")
    if (keys := arrays.get(f"keys of {name}")) is None:
        return np.empty(shape, dtype) if values is None else values
    part = partial(_rows_of, opener, name), path
    fetch: Any = (
        PartRows.of_all([part], [keys]) if values is None else values.view(dtype).__getitem__
    )
    return RemoteRows(shape, dtype, fetch, [part], [keys], not_finite)


def _rows_of(opener: Callable[[str], Named], name: str, path: str) -> Read:
    rows = as_rows(opener(path)[name])
    return lambda at: np.ascontiguousarray(rows[at], rows.dtype.newbyteorder("="))
