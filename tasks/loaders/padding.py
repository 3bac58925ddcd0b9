"""Find the columns that a loader's `pad` and `bucket` mean, and the value to pad each with."""

from collections.abc import Mapping
from typing import cast

import torch

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.column import Column
from tensorprep.tasks.core.tokens import IGNORED, are_labels
from tensorprep.tasks.loaders.dataset import RowDataset
from tensorprep.tasks.loaders.ragged.shaping import TARGET

_TARGET_ALIAS = "target"


def pads_of(dataset: RowDataset, pad: float | Mapping[str, float] | None) -> dict[str, float]:
    """Return the value that each padded column gets. One value for all leaves the target alone."""
    if pad is None:
        return {}
    asked = pad.items() if isinstance(pad, Mapping) else [(None, pad)]
    pads = {}
    for given, value in sorted(asked, key=lambda item: len(str(item[0]))):  # outputs after steps
        columns = dataset.uneven if given is None else ragged_named(dataset, "pad", given)
        for name, column in columns.items():
            dtype = cast(torch.dtype, column.dtype)
            is_widened = name == TARGET and getattr(dataset, "_are_masks", False)
            if not _holds(torch.int64 if is_widened else dtype, value):
                raise UsageError(
                    f"'{column.name}' is {dtype}, which cannot be padded with {value}."
                )
            is_implied = given != column.name and name != TARGET
            pads[name] = (
                IGNORED if is_implied and are_labels(column.name, column._siblings) else value
            )
    return pads


def ragged_named(dataset: RowDataset, option: str, given: str) -> dict[str, Column]:
    """Return the ragged ones of the columns that a name means: a column, a step or "target"."""
    columns = dataset.named_columns
    found = {n: c for n, c in columns.items() if f"{c.name}.".startswith(f"{given}.")}
    if not found and given == _TARGET_ALIAS and TARGET in columns:
        found = {TARGET: columns[TARGET]}
    if not found:
        raise UsageError(
            f"`{option}` names {given!r}, which is neither one of the loader's inputs nor a target "
            f"of one tensor. {suggest(str(given), [column.name for column in columns.values()])}"
        )
    if option == "pad" and any(map(dataset._samples.shape_of, found.values())):
        raise UsageError(f"The samples of '{given}' are cut to one shape. Take it out of `pad`.")
    return {name: column for name, column in found.items() if dataset.is_ragged(column)}


def _holds(dtype: torch.dtype, value: float) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return True
    return bool(torch.tensor(value, dtype=torch.float64).to(dtype).item() == value)
