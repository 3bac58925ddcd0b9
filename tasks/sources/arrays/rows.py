"""Rows of arrays, wherever they came from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from pydantic import Field

from tensorprep.errors import SourceChangedError, UsageError, counted, some
from tensorprep.storage.backend import scratch
from tensorprep.storage.format.table import NO_LABEL
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Array, Keys, Positions, offsets_of
from tensorprep.tasks.codecs.arrays import LazyRows, dtype_of
from tensorprep.tasks.core.samples import Read
from tensorprep.tasks.sources.base.part_rows import Opener, PartRows
from tensorprep.tasks.sources.base.row_keys import RowKeys, keys_of_rows
from tensorprep.tasks.sources.base.scan import (
    Scan,
    position_ids,
    source_splits,
    split_anew,
)
from tensorprep.tasks.sources.base.spec import NO_LABELS, RowsSpec

_CHUNKS_IN_A_BLOCK = 4
_MAX_CLASS_NUMBER = 100_000
_CHANNELS = (1, 3, 4)
_MOST_BANDS = 16  # where a picture is not square, a longer axis is taken for a side


@dataclass
class Part:
    """The rows of one split, or of one file."""

    name: str
    split: int | None
    inputs: Array
    targets: Array | None = None
    targets_name: str = ""


@dataclass
class RemoteRows(LazyRows):
    """Stands for an array behind a URL, whose rows a worker has keyed."""

    parts: list[tuple[Opener, str]]
    keys: list[Keys]  # of each part's rows
    not_finite: int


def scan_arrays(
    parts: Sequence[Part],
    source: RowsSpec,
    class_names: list[str] | None = None,
    require_unchanged: Callable[[], None] = lambda: None,
    layout: str | None = None,
    index: Index | None = None,
) -> Scan:
    """Return the rows of the parts, one after the other, with their targets as labels."""
    _check(parts)
    first, lengths = parts[0].inputs, [len(part.inputs) for part in parts]
    named, dtype = [(part.name, part.split) for part in parts], first.dtype.newbyteorder("=")
    remote = [inputs for part in parts if isinstance(inputs := cast(Any, part.inputs), RemoteRows)]
    if len(remote) == len(parts):
        openers = [opener for inputs in remote for opener in inputs.parts]
        read: Read = PartRows.of_all(openers, [keys for inputs in remote for keys in inputs.keys])
        keys, not_finite = cast(PartRows, read).keys, [inputs.not_finite for inputs in remote]
    else:
        arrays, not_finite = [part.inputs for part in parts], []
        keyed = keys_of_rows(chunks_of_rows(arrays, dtype, not_finite), index, ascii(source.place))
        keys, read = keyed.keys, partial(_read, arrays, keyed, require_unchanged, source.place)
    shape, layout = list(first.shape[1:]), source.layout or layout or _layout(first.shape[1:])
    if layout != "plain" and len(layout) != len(shape):
        raise UsageError(f"`layout: {layout}` does not fit rows of shape {shape}.")
    scan = Scan(
        "arrays",
        position_ids(named, lengths),
        keys,
        read,
        splits=source_splits(named, lengths),
        schema={"dtype": dtype_of(first), "shape": shape, "layout": layout},
        ids_are_positions=True,
    )
    as_images = "" if layout == "plain" else f", read as {layout.upper()} images"
    scan.notes.append(f"Rows are {dtype_of(first)}{shape}{as_images}.")
    if as_images and not source.layout and dtype != np.uint8:
        scan.notes.append("If they are no images, such as time series, set `layout: plain`.")
    if count := sum(not_finite):
        scan.warnings.append(
            f"NaN or infinity is in {counted(count, 'row')}; normalise leaves those values "
            "out of its statistics, and puts the mean in their place."
        )
    scan.labels, scan.classes = part_labels(parts, source, class_names)
    if scan.labels is not None:
        scan.labels_from = some(dict.fromkeys(filter(None, (p.targets_name for p in parts))))
    if scan.splits is not None:
        scan.splits_from = f"the names {some(part.name for part in parts)}"
    elif parts[0].split:
        scan.warnings.append(split_anew(parts[0].name))
    return scan


def _check(parts: Sequence[Part]) -> None:
    forms = {f"{dtype_of(p.inputs)}{list(p.inputs.shape[1:])}": p.name for p in parts}
    for part in parts:
        inputs, targets = part.inputs, part.targets
        if inputs.dtype.kind not in "biuf" or not inputs.shape or 0 in inputs.shape[1:]:
            raise UsageError(
                f"The inputs of {part.name} are {inputs.dtype}{list(inputs.shape)}. They must be "
                "real numbers with one row for each sample; name others with `inputs:`."
            )
        if targets is not None and targets.shape[:1] != inputs.shape[:1]:
            raise UsageError(
                f"{part.name} has {len(inputs):,} inputs, but targets of shape "
                f"{list(targets.shape)}. Check `inputs:` and `targets:`."
            )
    if len(forms) > 1:
        found = " but ".join(f"{form} in {name}" for form, name in list(forms.items())[:2])
        raise UsageError(f"Rows are {found}. Give them one dtype and shape, or use two sources.")


def _read(
    arrays: list[Array], keyed: RowKeys, check: Callable[[], None], place: str, rows: Positions
) -> Array:
    starts, first = offsets_of([*map(len, arrays)]), arrays[0]

    def fetch(rows: Positions) -> Array:
        check()  # reading a mapped file that has shrunk would kill the process
        if len(arrays) == 1:
            return np.ascontiguousarray(first[rows], first.dtype.newbyteorder("="))
        samples = np.empty((len(rows), *first.shape[1:]), first.dtype.newbyteorder("="))
        owners = np.searchsorted(starts, rows, side="right") - 1
        for owner in np.unique(owners):
            samples[owners == owner] = arrays[owner][rows[owners == owner] - starts[owner]]
        return samples

    if (samples := keyed.read(fetch, rows)) is None:
        raise SourceChangedError(f"{place} was changed during the run.")
    return samples


def chunks_of_rows(
    arrays: list[Array], dtype: np.dtype[Any], not_finite: list[int]
) -> Iterator[Array]:
    """Yield the arrays' rows in chunks, and add to `not_finite` how many such rows each has."""
    for array in arrays:
        rows = max(scratch.block_bytes() // _CHUNKS_IN_A_BLOCK // max(array[:1].nbytes, 1), 1)
        for start in range(0, len(array), rows):
            chunk = np.ascontiguousarray(array[start : start + rows], dtype)
            if dtype.kind == "f" and not (is_finite := np.isfinite(chunk)).all():
                not_finite.append(int((~is_finite.reshape(len(chunk), -1).all(axis=1)).sum()))
            yield chunk


def _layout(shape: tuple[int, ...]) -> str:
    if len(shape) == 3:
        first, second, last = shape
        is_usual = last in _CHANNELS and first not in (1, 3)
        is_square = first == second != last and first > max(_CHANNELS)
        is_narrow = last <= _MOST_BANDS < min(first, second) and second != last
        return "hwc" if is_usual or is_square or is_narrow else "chw"
    return "hw" if len(shape) == 2 else "plain"


def part_labels(
    parts: Sequence[Part], source: RowsSpec, class_names: list[str] | None
) -> tuple[Array | None, list[str]]:
    given = [
        _widened(part.targets) for part in parts if part.targets is not None and len(part.targets)
    ]
    if not given or source.label == NO_LABELS:
        return None, []
    if len({targets.shape[1:] for targets in given}) > 1:
        raise UsageError("The targets have several shapes. Give them one, or set `label: none`.")
    values, classes = np.concatenate(given), list[str]()
    is_class = (
        values.dtype.kind != "f" if source.label_type is None else source.label_type == "class"
    )
    if is_class and values[:1].size == 1:
        values, classes = _as_classes(values.reshape(-1), class_names)
    elif values.dtype.kind not in "biuf":
        raise UsageError(f"The targets are {values.dtype}, not numbers. Give one for each row.")
    else:
        # Masks stay whole numbers; multi-hot vectors become floats, as torch's losses want.
        is_mask = is_class and values.ndim > 2
        values = values.astype(np.int64 if is_mask else np.float32)
    if all(part.targets is not None for part in parts):
        return values, classes
    has_label = np.repeat([p.targets is not None for p in parts], [len(p.inputs) for p in parts])
    labels = np.full((len(has_label), *values.shape[1:]), NO_LABEL, values.dtype)
    labels[has_label] = values
    return labels, classes


def _widened(targets: Array) -> Array:
    if dtype_of(targets) == "bfloat16":
        return (targets.astype(np.int32) << 16).view(np.float32)
    return targets.astype(str) if targets.dtype.kind in "OS" else targets


def _as_classes(values: Array, names: list[str] | None) -> tuple[Array, list[str]]:
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        raise UsageError("`label_type: class` needs whole numbers. Use `label_type: number`.")
    if values.dtype.kind != "U":
        values = values.astype(np.int64, copy=False)
        # Class numbers keep their meaning, even if some of them do not occur.
        if values.min() >= 0 and values.max() < _MAX_CLASS_NUMBER:
            if names and len(set(names)) == len(names) > values.max():
                return values, names
            return values, [str(number) for number in range(values.max() + 1)]
    distinct, numbers = np.unique(values, return_inverse=True)
    return numbers.astype(np.int64), [str(value) for value in distinct]


class ArraySpec(RowsSpec):
    """Which arrays are the inputs and the targets, and how their files are opened."""

    inputs: str | None = Field(None, description="The key or the file of the input array.")
    targets: str | None = Field(None, description="The key or the file of the target array.")
    whole_files: bool | None = Field(None, description="Whether each file is one row.")
    trust: bool = Field(False, description="Unpickle the file freely, which can run its code.")
