"""The rows of a version that meet a condition on their metadata, their features or their steps."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import torch

from tensorprep.errors import UsageError
from tensorprep.storage.backend.scratch import joined, spans
from tensorprep.storage.format.table import ROOT
from tensorprep.storage.keys import Positions
from tensorprep.storage.meta.rows import TEXT, as_integers, id_cells, label_cells, split_cells
from tensorprep.storage.meta.table import PROBLEM, Cells
from tensorprep.tasks.codecs.records import as_json
from tensorprep.tasks.codecs.tables.formats.raw_table import as_mask
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.codecs.tables.inference import as_dates, plain
from tensorprep.tasks.data.cells import raw_cells
from tensorprep.tasks.data.opened import Opened
from tensorprep.tasks.sources.curation.conditions import meets

_ROWS_AT_ONCE = 4096


def rows_meeting(data: Opened, condition: str) -> Positions:
    """Return the positions of the rows for which the condition is true."""
    return np.flatnonzero(as_mask(meets(condition, _columns(data), len(data))))


def _columns(data: Opened) -> dict[str, Callable[[], Cells]]:
    """Return a way to read each column that a condition may name."""
    rows = data._rows
    columns: dict[str, Callable[[], Cells]] = {
        "id": lambda: as_integers(id_cells(rows.ids)),
        "split": partial(split_cells, rows.splits),
        "label": lambda: as_integers(label_cells(rows.labels, rows.classes)),
    }
    columns |= {name: partial(_metadata, data, name) for name in data._meta_types}
    tables = (t for t in (ROOT, *data._version.children) if data._is_above(t, data._table))
    for name in (name for table in tables for name in data._view(Opened, table).columns):
        is_loaded = not data._run.steps[name.partition(".")[0]].references
        if column_name(name) not in columns:
            columns[name] = partial(_values, data, name)
        elif not is_loaded:
            columns[column_name(name)] = partial(_refuse_twins, name)
        raw = raw_cells(data, name) if is_loaded else None
        for at, (title, kind) in enumerate(raw["columns"] if raw else ()):
            columns.setdefault(title, partial(_feature, data, name, at, kind))
    # The source's columns that became the id, the label, the split or the text.
    source = data._provenance.get("pipeline", {}).get("source", {})
    load = next(name for name, step in data._run.steps.items() if not step.references)
    roles = {"label": "label", "split": "split", "text": load} | (
        {} if data._table else {"id": "id"}
    )
    for role, name in roles.items():
        if isinstance(title := source.get(role), str) and name in columns and title != "none":
            columns.setdefault(column_name(title), columns[name])
    for part in source.get("parts", {}).values():
        if isinstance(title := part.get("text"), str) and load in columns:
            columns.setdefault(column_name(title), columns[load])
    return columns


def _metadata(data: Opened, name: str) -> Cells:
    table = data._metadata([name], data._table)
    if problem := (table.field(name).metadata or {}).get(PROBLEM):
        raise UsageError(f"{problem.decode()} Then run the pipeline again, which computes nothing.")
    return table[name]


def _values(data: Opened, name: str) -> Cells:
    if (column := data[name]).dtype is object:
        return pa.array((as_json(record, name) for record in column), TEXT)
    if column.dtype is str:
        return pa.array(iter(column), TEXT)
    if column.dtype is bytes or any(side != 1 for side in column.shape[1:]):
        raise UsageError(
            f"A condition takes one number or one text for each row, and '{name}' has more. Add "
            "a step that gives that number."
        )
    values = torch.stack(rows) if isinstance(rows := column[:], list) else rows
    values = values.float() if values.dtype in (torch.bfloat16, torch.float16) else values
    return plain(pa.array(values.reshape(-1).numpy()))


def _feature(data: Opened, name: str, at: int, kind: str) -> Cells:
    """Return one of a table's features as its file had it."""
    column = data[name]
    values = joined(column[rows][:, at].numpy().copy() for rows in spans(len(data), _ROWS_AT_ONCE))
    if kind != "category":
        return as_dates(values) if kind == "date" else pa.array(values, from_pandas=True)
    words = dict((raw_cells(data, name) or {})["words"])
    codes, places = np.unique(values, return_inverse=True)
    if any(code not in words for code in codes[~np.isnan(codes)].tolist()):
        raise UsageError("This version has too many categories to keep their words. Use `where:`.")
    cells = pa.array([words.get(code) for code in codes.tolist()], TEXT)
    return as_integers(cells).take(places)


def _refuse_twins(name: str) -> Cells:
    raise UsageError(f"'{name}' is both a step and a column of metadata. Rename the step.")
