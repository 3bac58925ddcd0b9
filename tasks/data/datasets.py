"""Make the Dataset that some columns, rows and options describe."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tensorprep.errors import UsageError, counted, some, suggest
from tensorprep.storage.column import Column, Outputs
from tensorprep.storage.keys import Positions, digest
from tensorprep.tasks.core.form import require_aligned, require_one_grid
from tensorprep.tasks.data.choosing import Split, chosen_rows
from tensorprep.tasks.data.classes import numbered
from tensorprep.tasks.data.opened import Opened
from tensorprep.tasks.data.windowing import windows_of
from tensorprep.tasks.loaders.dataset import ID, RowDataset, Selection
from tensorprep.tasks.loaders.drawn.patches import Patches
from tensorprep.tasks.loaders.drawn.samples import OneChild, Samples
from tensorprep.tasks.loaders.packing import PackedDataset
from tensorprep.tasks.loaders.spec import Drawing
from tensorprep.tasks.loaders.targets import TargetDataset
from tensorprep.tasks.loaders.windows import WindowDataset

Columns = Column | dict[str, Column]


def make_dataset(
    data: Opened,
    split: Split,
    column: str | Sequence[str] | None,
    target: str | Sequence[str] | None,
    transform: Callable[..., Any] | None = None,
    drawing: Drawing | None = None,
    *,
    classes: Sequence[str] | None = None,
    is_packed: bool = False,
) -> RowDataset:
    """Return a dataset. A `target` of None stands for the pipeline's, and "" for the labels."""
    names, settings, drawing = stored_names(data, column), data._run.loaders, drawing or Drawing()
    if target is None and names == data._names(settings["column"]):
        target = settings.get("target")
    if classes is None and target == settings.get("target"):
        classes = settings.get("classes")
    table = table_of(data, names, drawing.one_of)
    if isinstance(column or data._usual(), str):
        columns = _opened(data, names[0], table)
    else:
        columns = {n: data._open(n, table) for name in names for n in data._columns_of(name)}
    chosen, with_ids = chosen_rows(data, table, split), ID in data._names(column)
    is_usual = not (data._fold or data._conditions) and isinstance(split, str | None)
    what = ["rows", data._conditions] if data._conditions else "rows"

    def arguments(samples: Samples) -> tuple[Any, ...]:
        selection = Selection(samples, None if is_usual else digest(what, chosen))
        rows = data._version.table(table)
        return columns, selection, rows, data._store, data.version, transform, with_ids

    if is_packed:
        _require_packable(with_ids, target, drawing)
    if drawing.window and classes:
        raise UsageError("A horizon takes no `classes`. Make that column the source's `label`.")
    if drawing.window:
        windows, horizon = windows_of(data, table, chosen, _flat(columns), target, drawing)
        return WindowDataset(horizon, data._version.rows.labels, *arguments(windows))
    if not isinstance(target, str | None):
        raise UsageError("Only a `window` takes several targets. Name one column as `target`.")
    if len(together := [n for n in [*names, target or ""] if n and not data._is_meta(n)]) > 1:
        require_aligned({name: data._form(name) for name in together})
    targets = _targets(data, target, names[0], table, chosen) if target else None
    if classes:
        targets = numbered(targets, classes, chosen, data._version.table(table).ids)
    samples = _samples(data, table, chosen, _flat(columns), targets, drawing)
    if not target or targets is None:
        return (PackedDataset if is_packed else RowDataset)(*arguments(samples))
    return TargetDataset(targets, _is_mask(data, target), *arguments(samples))


def stored_names(data: Opened, column: str | Sequence[str] | None) -> list[str]:
    if not (names := [name for name in data._names(column) if name != ID]):
        raise UsageError(f'Name a column beside the ids, as in ["{data.columns[-1]}", "id"].')
    return names


def table_of(data: Opened, columns: list[str], one_of: str | None = None) -> str:
    """Return the name of the table from which all of these columns can be read."""
    tables, children = [*map(data._home, columns)], data._version.children
    if one_of and one_of not in children:
        raise UsageError(
            f"`one_of` names a step that gives each row several children, and '{one_of}' is none. "
            + suggest(one_of, children)
        )
    for table in [one_of] if one_of else (data._table, *tables):
        if all(data._is_above(other, table) for other in tables):
            return table
    if one_of:
        raise UsageError(f"A row of '{one_of}' does not have one each of {some(columns)}.")
    raise UsageError(f"The columns {some(columns)} lie in unrelated tables. Load them apart.")


def _opened(data: Opened, column: str, table: str) -> Columns:
    """Open a column, or a dict of columns if its step has named outputs."""
    opened: Column | Outputs = data._open(column, table)
    return opened._columns if isinstance(opened, Outputs) else opened


def _flat(columns: Columns | None) -> list[Column]:
    if columns is None:
        return []
    return [*columns.values()] if isinstance(columns, dict) else [columns]


def _is_mask(data: Opened, column: str) -> bool:
    return not data._is_meta(column) and data._form(column).content == "mask"


def _require_packable(with_ids: bool, target: object, drawing: Drawing) -> None:
    if with_ids:
        raise UsageError("A packed sequence holds several rows, and so has no id.")
    if target:
        raise UsageError("`pack` makes its own targets. Drop `target`.")
    if drawing.model_fields_set:
        raise UsageError(f"`pack` takes whole rows. Drop `{min(drawing.model_fields_set)}`.")


def _targets(data: Opened, target: str, inputs: str, table: str, chosen: Positions) -> Columns:
    if not data._is_above(home := data._home(target), table):
        raise UsageError(
            f"The rows of '{inputs}' do not each have one '{target}'. Pool it, or draw one with "
            f"one_of='{home}'."
        )
    if data._is_meta(target) and (empty := data._open(target, table)._count_empty(chosen)):
        raise UsageError(
            f"The target '{target}' is empty in {counted(empty, 'row')}. Leave those out, as "
            f'with data.where("{target} IS NOT NULL").'
        )
    return _opened(data, target, table)


def _samples(
    data: Opened,
    table: str,
    chosen: Positions,
    inputs: list[Column],
    targets: Columns | None,
    drawing: Drawing,
) -> Samples:
    columns = [*inputs, *_flat(targets)]
    if drawing.one_of and (parentage := data._version.table(table).parentage):
        own = {column.name for column in columns if data._home(column.name) == table}
        return OneChild(table, chosen, np.asarray(parentage.rows[chosen]), own)
    if not drawing.patch:
        return Samples(chosen)
    pictures = [c for c in columns if isinstance(c.dtype, torch.dtype) and len(c.shape) > 2]
    if any(column.name.endswith("boxes") for column in pictures):
        raise UsageError(
            "`patch` does not move boxes. Crop with transform=v2.RandomCrop(...), which does."
        )
    if not (images := [column for column in inputs if column in pictures]):
        raise UsageError(
            f"`patch` cuts images and volumes, and a row of '{inputs[0].name}' has the shape "
            f"{list(inputs[0].shape[1:])}. Name a column from before any embed step."
        )
    image = max(images, key=lambda column: len(column.shape))
    sides = data._form(image.name).sides_for(
        drawing.patch, len(image.shape) - 1, "`patch`", image.name
    )
    cut = [image, *(c for c in pictures if c is not image and len(c.shape) > len(sides))]
    require_one_grid({column.name: data._form(column.name) for column in cut})
    if drawing.foreground and not (isinstance(targets, Column) and targets in cut):
        raise UsageError("`foreground` centres patches on a mask. Name that as the `target`.")
    foreground = (drawing.foreground, cut[-1]) if drawing.foreground else None
    return Patches(chosen, cut, sides, drawing.patches, foreground)
