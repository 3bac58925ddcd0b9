"""The forms in which a batch has a column's ragged rows."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import to_array

TARGET = ""  # the target's name in a `Shaping`


class Padded(NamedTuple):
    """A batch of rows that are padded to one shape, as `data.loader(pad=...)` gives it.

    `values` has the padded rows. `lengths` has each row's size on the axis that differs, or a
    column for each such axis if there are several.

    Example:
        (tokens, lengths), labels = next(iter(data.loader("train", "tokenise", pad=0)))
        mask = torch.arange(tokens.shape[1]) < lengths[:, None]
    """

    values: Tensor
    lengths: Tensor


class Packed(NamedTuple):
    """A batch of sequences with rows laid end to end, as `data.loader(pack=...)` gives it.

    All three tensors are [sequences, length]. `values` has the tokens. `segments` numbers the rows
    from 1 in each sequence, and is 0 at padding. `positions` counts from 0 in each row.

    Example:
        packed, targets = next(iter(data.loader("train", "tokenise", pack=1024)))
        loss = model(**packed.kwargs, labels=targets).loss
    """

    values: Tensor
    segments: Tensor
    positions: Tensor  # from 0 in each segment

    @property
    def kwargs(self) -> dict[str, Any]:
        """The arguments under which a model of transformers lets no row attend to another.

        It finds the rows by their positions, but only without a cache and an attention mask.
        """
        return {"input_ids": self.values, "position_ids": self.positions, "use_cache": False}


@dataclass(frozen=True)
class Shaper:
    """Turns a batch's ragged rows into a list, a stacked tensor or a `Padded`."""

    is_stacked: bool = False  # all rows of a batch have one shape
    pad: float | None = None
    axes: tuple[int, ...] = (0,)  # those that differ

    def __call__(self, rows: Ragged) -> Tensor | list[Tensor] | Padded:
        if self.pad is None:
            return rows.stacked() if self.is_stacked else rows.rows()
        sides, lengths = rows.shapes.max(0).tolist(), torch.from_numpy(rows.shapes[:, self.axes])
        padded = torch.full((len(rows), *sides), self.pad, dtype=rows.values.dtype)
        if (rows.shapes[:, 1:] == sides[1:]).all():  # then each row's values lie in one run
            is_filled = np.arange(math.prod(sides)) < rows.sizes[:, None]
            to_array(padded).reshape(is_filled.shape)[is_filled] = to_array(rows.values)
        else:
            for place, row in zip(padded, rows.rows(), strict=True):
                place[tuple(map(slice, row.shape))] = row
        return Padded(padded, lengths.squeeze(1))

    def join(self, rows: list[Any]) -> Any:
        """Do the same with rows that come one by one."""
        if self.pad is not None:
            return self(Ragged.of(rows))
        return _stacked(rows) if self.is_stacked else rows


class Shaping(NamedTuple):
    """How a loader joins rows that differ in shape, by the names of their columns."""

    pads: Mapping[str, float] = {}
    stacked: Collection[str] = ()  # each batch has rows of one shape
    is_asked: bool = False  # whether `pad` or `bucket` is set at all


@dataclass(frozen=True)
class Collate:
    """Joins samples into the same batch that a loader gives when it reads them all at once."""

    shapers: dict[str, Shaper]  # by column
    is_dict: bool

    def __call__(self, samples: list[tuple[Any, Tensor]]) -> list[Any]:
        inputs, targets = zip(*samples, strict=True)
        if self.is_dict and isinstance(inputs[0], dict):
            joined = {
                name: self._join(name, [sample[name] for sample in inputs]) for name in inputs[0]
            }
        else:
            joined = self._join(next(iter(self.shapers), ""), list(inputs))
        return [joined, _stacked(list(targets))]

    def _join(self, name: str, rows: list[Any]) -> Any:
        return self.shapers.get(name, Shaper(is_stacked=True)).join(rows)


def _stacked(rows: list[Any]) -> Any:
    """Stack some rows, unless a transform has given them different shapes."""
    is_uneven = isinstance(rows[0], Tensor) and any(row.shape != rows[0].shape for row in rows)
    return rows if is_uneven else default_collate(rows)


_TUPLES: dict[str, type[Padded | Packed]] = {"tp.Padded": Padded, "tp.Packed": Packed}


def as_plain(inputs: Any) -> Any:
    """Replace each `Padded` and `Packed` by a dict, which `torch.load` accepts."""
    if isinstance(inputs, dict):
        return {name: as_plain(part) for name, part in inputs.items()}
    return next(({n: [*inputs]} for n, kind in _TUPLES.items() if isinstance(inputs, kind)), inputs)


def from_plain(inputs: Any) -> Any:
    """Undo `as_plain`."""
    if not isinstance(inputs, dict):
        return inputs
    found = (kind(*inputs[name]) for name, kind in _TUPLES.items() if name in inputs)
    return next(found, None) or {name: from_plain(part) for name, part in inputs.items()}
