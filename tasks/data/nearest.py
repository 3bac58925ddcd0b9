"""Exact search by cosine, a block of rows at a time."""

import os
import unicodedata
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import UsageError, some
from tensorprep.storage.backend.scratch import spans
from tensorprep.storage.column import Column
from tensorprep.storage.format.table import ROOT
from tensorprep.storage.tensors import to_tensor
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.core.form import TEXT
from tensorprep.tasks.core.runtime.devices import CPU
from tensorprep.tasks.core.runtime.machine import usable_cores
from tensorprep.tasks.core.runtime.numerics import standard_numerics
from tensorprep.tasks.core.runtime.threads import map_in_order
from tensorprep.tasks.data.opened import Opened
from tensorprep.tasks.sources.fields.kinds import kind_of_suffix
from tensorprep.tasks.steps.embed.plan import for_queries

_BLOCK_VALUES = 2**20  # so that a block is still in the cache when it is used again
_MOST_THREADS = 8


class Found(NamedTuple):
    table: Opened
    column: str
    rows: list[tuple[str, float]]


@standard_numerics()
def nearest(data: Opened, query: Any, k: int, column: str | None) -> Found:
    if not isinstance(k, Integral) or k < 1:
        raise UsageError(f"k is the number of rows to find, 1 or more, and not {k!r}.")
    if column and (table := data._info(column).table) != data._table:
        data = data._view(Opened, table)
    position = _position(data, query)
    column = _column(data, column, None if position >= 0 else query)
    values = data[column]
    vector = values[position] if position >= 0 else _vector(data, column, query)
    if not (vector.isfinite().all() and vector.any()):
        raise UsageError("The query's vector is all zeros or has NaN, so nothing is like it.")
    cosines = _cosines(values, vector.float() / vector.float().norm())
    if position >= 0:
        cosines[position] = torch.nan
    found = cosines.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    least = found.topk(min(k, len(found))).values[-1]
    rows = torch.nonzero((found >= least) & found.isfinite())[:, 0]
    rows = rows[found[rows].argsort(descending=True, stable=True)[:k]]  # equals stay in order
    pairs = zip(data._rows.ids.at(rows.numpy()), found[rows].clamp(-1, 1).tolist(), strict=True)
    return Found(data, column, [*pairs])


def _position(data: Opened, query: Any) -> int:
    """Return the position of the row whose id is `query`, or -1 if it is a new sample.

    A mistyped path is an error, and is not taken for a text.
    """
    if not isinstance(query, str | Real):
        return -1
    name, version = unicodedata.normalize("NFC", str(query)), data._version
    if (position := data._rows.ids.position(name)) >= 0 or os.path.isfile(name):
        return position
    tables = (table for table in (ROOT, *version.children) if table != data._table)
    if any(version.table(table).ids.position(name) >= 0 for table in tables):
        raise UsageError(f"{name!r} is a row of another table. Name one of that table's columns.")
    is_path = kind_of_suffix(Path(name).suffix.lower()) and ("/" in name or " " not in name)
    if is_path or not isinstance(query, str):
        raise UsageError(f"{name!r} is neither a row's id nor a file. Check it.")
    return -1


def _cosines(column: Column, unit: Tensor) -> Tensor:
    def of_block(rows: slice) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            block = column[rows].float()
            return torch.as_tensor(block @ unit / block.norm(dim=1).clamp(min=1e-30))

    blocks = spans(len(column), max(_BLOCK_VALUES // len(unit), 1))
    threads = min(usable_cores(), _MOST_THREADS) if len(column) * len(unit) > _BLOCK_VALUES else 1
    return torch.cat([*map_in_order(of_block, blocks, threads)])


def _column(data: Opened, named: str | None, query: Any) -> str:
    """Choose the column to search: the named one, else the loaders', else the last.

    Only columns of vectors count, and those whose field fits the query come first.
    """
    usable = [name for name in data.columns if _holds_vectors(data, name)]
    if named in usable:
        return str(named)
    if named or not usable:
        elsewhere = " For those of children, name their column." * bool(data._version.children)
        remedy = f"Choose from: {some(usable)}." if usable else "Add an `embed` step."
        which = f"'{named}' is no column" if named else f"{data.name} has no column"
        raise UsageError(f"{which} with a vector for each row. {remedy}{elsewhere}")
    is_sample = isinstance(query, str | bytes | os.PathLike) or hasattr(query, "getbands")
    is_text = _file_kind(query) == "text" or (isinstance(query, str) and not _is_file(query))

    def merit(name: str) -> tuple[bool, ...]:
        step = name.partition(".")[0]
        is_of_one = len(data._run.fields_of(step)) == 1
        fits = not is_sample or (is_of_one and _reads_text(data, name) == is_text)
        return fits, not data[name].epochs, name in data._names(None)

    return max(reversed(usable), key=merit)


def _is_file(query: Any) -> bool:
    return isinstance(query, str | os.PathLike) and os.path.isfile(query)


def _file_kind(query: Any) -> str | None:
    return kind_of_suffix(Path(query).suffix.lower()) if _is_file(query) else None


def _holds_vectors(data: Opened, name: str) -> bool:
    column, is_raw = data[name], data._form(name).columns is not None
    is_float = isinstance(column.dtype, torch.dtype) and column.dtype.is_floating_point
    return is_float and len(column.shape) == 2 and not (column._reads_as_list or is_raw)


def _reads_text(data: Opened, column: str) -> bool:
    step = data._step(column.partition(".")[0])
    return (step, *step.above)[-1].form.dtype == TEXT


def _vector(data: Opened, column: str, query: Any) -> Tensor:
    if isinstance(query, list | tuple) and query and all(isinstance(v, Real) for v in query):
        query = np.array(query)
    if isinstance(query, Tensor | np.ndarray):
        given = query.detach().cpu() if isinstance(query, Tensor) else to_tensor(query)
        if given.numel() == data[column].shape[1] == max(given.shape, default=1):
            return given.flatten().float()
        if data._step(column.partition(".")[0]).above and _takes_arrays(data, column):
            return _embedded(data, column, given[None])
        raise UsageError(
            f"'{column}' has vectors of {data[column].shape[1]:,} values, and the query has the "
            f"shape {list(given.shape)}."
        )
    if _reads_text(data, column):
        if _file_kind(query) not in (None, "text"):
            raise UsageError(
                f"'{column}' is made from texts, and {query} is none. Name another column."
            )
        if _is_file(query) or isinstance(query, os.PathLike):
            query = read_text(Path(query), None)[0]
    elif isinstance(query, str) and not _is_file(query):
        return _described(data, column, query)
    return _embedded(data, column, query if hasattr(query, "columns") else [query])


def _takes_arrays(data: Opened, column: str) -> bool:
    form = data._step(column.partition(".")[0]).above[-1].form
    return form.dtype != TEXT and not form.resized and form.columns is None


def _embedded(data: Opened, column: str, samples: Any) -> Tensor:
    """Embed new samples, and return the mean of their vectors or their children's."""
    made = data.transform(samples, column)
    steps = {name: for_queries(record) for name, record in data._run.steps.items()}
    # Only now with a model's query prompt: the first call checks the steps against stored values.
    if steps != data._run.steps:
        view = data._view(Opened, data._table)
        view._run = replace(data._run, steps=steps)
        made = view.transform(samples, column)
    return torch.stack([*made]).float().mean(0)


def _described(data: Opened, column: str, text: str) -> Tensor:
    """Embed a text with the text side of an image model such as CLIP."""
    step = data._step(column.partition(".")[0])
    card = step.above[0].needs.model if step.needs.rows == "pool" else step.needs.model
    if card and card.library == "transformers":
        from tensorprep.tasks.models.hf.vision import described
        from tensorprep.tasks.models.loading import load_model

        with load_model(card, CPU).borrowed() as model:
            if (vector := described(model, card, text)) is not None:
                return vector
    remedy = "Give a vector or a new row, which on the command line is JSON."
    remedy = "A model such as CLIP finds images by their description." if card else remedy
    raise UsageError(
        f"{text[:100]!r} is neither a row's id nor a file, and '{column}' is not made from texts. "
        f"{remedy}"
    )
