"""A folder with an array file for each sample, or for each class."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from tensorprep.errors import UsageError, counted
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.format.table import SPLITS
from tensorprep.storage.keys import Array, Positions
from tensorprep.tasks.codecs.arrays import LazyRows, as_rows, dtype_of
from tensorprep.tasks.core.files.listing import File, stem_of
from tensorprep.tasks.core.remarks import Doubt
from tensorprep.tasks.sources.arrays.pairing import role_of
from tensorprep.tasks.sources.arrays.remote import Named
from tensorprep.tasks.sources.arrays.rows import ArraySpec, Part, RemoteRows, scan_arrays
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.layouts import Layout, read_layout

TIFF_SUFFIXES = (".tif", ".tiff")
_PART = re.compile(r"(?<![a-z])(part|shard|chunk|batch)(?![a-z])", re.IGNORECASE)
_FILES_SAMPLED = 20
_TOO_MANY_FOR_PARTS = 5

Opened: TypeAlias = Callable[..., list[Named]]  # `arrays_in`, from its files on
_ArraysOf: TypeAlias = Callable[[File], list[Any]]


def scan_folder(source: ArraySpec, files: list[File], opened: Opened) -> Scan | None:
    """Return the rows, if each file is one array and the paths say more than its split."""
    is_asked = source.whole_files or source.pattern or files[0].suffix in TIFF_SUFFIXES
    roles = set(map(_role, files))
    if not is_asked and (len(files) < 2 or {"inputs", "targets"} <= roles):
        return None
    arrays_of = _arrays_of(files, opened, are_rows=True)
    sample = [*map(arrays_of, files[:: len(files) // _FILES_SAMPLED + 1])]
    if not is_asked and any(len(arrays) != 1 for arrays in sample):
        return None
    shapes = {array.shape[1:] for arrays in sample for array in arrays}
    if not is_asked and "targets" in roles and (len(shapes) > 1 or len(files) <= 2 * len(SPLITS)):
        return None
    if source.whole_files or (source.whole_files is None and _are_samples(source, files, shapes)):
        return _scan_samples(source, files, arrays_of)
    layout = read_layout([file.id for file in files], source, whole_files=False)
    if not (layout.classes or source.pattern):
        return None
    used = [files[at] for at in layout.used]
    arrays_of = _arrays_of(used, opened, are_rows=False)
    parts = [
        Part(file.id.removesuffix(file.suffix), None, _array(file, arrays_of)) for file in used
    ]
    scan = scan_arrays(parts, source)
    if source.whole_files is None:
        scan.notes.append("Each file holds many rows.")
        if _has_classmates(layout) and not is_part(used[0]):
            scan.doubts.append(one_row_or_many(used, are_alike=len(shapes) == 1))
    return layout.describe(scan, [len(part.inputs) for part in parts])


def is_part(file: File) -> bool:
    """Return whether its name says that it holds some of the rows."""
    return _PART.search(file.name) is not None


def one_row_or_many(files: list[File], *, are_alike: bool) -> Doubt:
    """Return the doubt about files that may each be a sample, or a stack of samples."""
    readings: dict[str, dict[str, Any]] = {}
    if are_alike:
        readings["Each file is one row."] = {"whole_files": True}
    elif files[0].suffix == ".npy":
        readings["Each file is one row, of its own shape."] = {"fields": {"array": "**/*.npy"}}
    return (
        f"Each of {counted(len(files), 'file')}, such as {files[0].id}, may be one row or many.",
        readings | {"Each holds many rows, along its first axis.": {"whole_files": False}},
    )


def _has_classmates(layout: Layout) -> bool:
    """Return whether several files have the same class and split."""
    splits = [0] * len(layout.used) if layout.splits is None else layout.splits.tolist()
    return max(Counter(zip(layout.labels.tolist(), splits, strict=True)).values()) > 1


def _are_samples(source: ArraySpec, files: list[File], shapes: set[tuple[int, ...]]) -> bool:
    if files[0].suffix in TIFF_SUFFIXES or len(shapes) > 1:
        return files[0].suffix in TIFF_SUFFIXES
    if is_part(files[0]):
        return False
    layout = read_layout([file.id for file in files], source)
    if len(layout.classes) > 1:
        return _has_classmates(layout)
    (shape,) = shapes
    is_row = len(shape) == 1 or (len(shape) == 3 and 3 in (shape[0], shape[2]) and shape[1] > 8)
    return is_row and len(files) >= _TOO_MANY_FOR_PARTS


def _scan_samples(source: ArraySpec, files: list[File], arrays_of: _ArraysOf) -> Scan:
    layout = read_layout([file.id for file in files], source)
    used = [files[at] for at in layout.used] or files[:1]
    first: Any = _array(used[0], arrays_of)
    form, shape, dtype = _form(first), (len(layout.used), *first.shape[1:]), first.dtype

    def sample(file: File) -> Any:
        if _form(array := _array(file, arrays_of)) != form:
            raise UsageError(
                f"{file.id} is {_form(array)}, but {used[0].id} is {form}. Give the files one "
                "dtype and shape, or list some in the source's `ignore:`."
            )
        return array

    def fetch(rows: Positions) -> Array:
        samples = np.empty((len(rows), *shape[1:]), dtype)
        for at, row in enumerate(rows.tolist()):  # one at a time, since each keeps its file open
            samples[at] = sample(used[row])[:][0]
        return samples

    rows = LazyRows(shape, dtype, fetch)
    remote = [*map(sample, used)] if is_url(used[0].path) and layout.used else []
    if remote and all(isinstance(row, RemoteRows) for row in remote):
        parts, keys = [row.parts[0] for row in remote], [row.keys[0] for row in remote]
        not_finite = sum(row.not_finite for row in remote)
        rows = RemoteRows(shape, dtype, fetch, parts, keys, not_finite)
    inputs = cast(Array, rows)
    axes = "chw" if used[0].suffix in TIFF_SUFFIXES else None
    scan = scan_arrays([Part(source.place, None, inputs)], source, layout=axes)
    scan.ids, scan.ids_are_positions = [files[at].id for at in layout.used], False
    if source.whole_files is None and not axes:
        scan.notes.append("Each file is one row; set `whole_files: false` if each holds many.")
    return layout.describe(scan)


def _role(file: File) -> str | None:
    return role_of(file.id.removesuffix(file.name) + stem_of(file.id))


def _arrays_of(files: list[File], opened: Opened, *, are_rows: bool) -> _ArraysOf:
    """Return a way to each file's arrays. Those behind a URL are all outlined at once."""
    opened, is_remote = partial(opened, are_rows=are_rows), files and is_url(files[0].path)
    known = dict(zip(files, opened(files), strict=True)) if is_remote else {}
    return lambda file: [*(known[file] if known else opened([file])[0]).values()]


def _array(file: File, arrays_of: _ArraysOf) -> Array:
    if len(arrays := arrays_of(file)) != 1:
        raise UsageError(
            f"{file.id} holds {len(arrays)} arrays, but the files of this folder need one each. "
            "Save it so, or list it in the source's `ignore:`."
        )
    return as_rows(arrays[0])


def _form(array: Array) -> str:
    return f"{dtype_of(array)}{list(array.shape[1:])}"
