"""The forms in which a batch has a column's ragged rows."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import to_array


class Padded(NamedTuple):
    """`lengths` has each row's size on the axis that differs; on several, one column for each."""

    values: Tensor
    lengths: Tensor


class Packed(NamedTuple):
    """Rows end to end. `segments` numbers them from 1 in each sequence, and is 0 at padding."""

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


@dataclass(frozen=True)
class Collate:
    """Makes of samples the batch that a loader otherwise reads at once."""

    shapers: dict[str, Shaper]  # by column
    is_dict: bool

    def __call__(self, samples: list[tuple[Any, Tensor]]) -> list[Any]:
        inputs, targets = zip(*samples, strict=True)
        if self.is_dict and isinstance(inputs[0], dict):
            joined = {name: self._join(name, [own[name] for own in inputs]) for name in inputs[0]}
        else:
            joined = self._join(next(iter(self.shapers)), list(inputs))
        return [joined, default_collate(list(targets))]

    def _join(self, name: str, rows: list[Any]) -> Any:
        if name not in self.shapers:
            return default_collate(rows)
        shaper = self.shapers[name]
        if shaper.pad is not None:
            return shaper(Ragged.of(rows))
        return default_collate(rows) if shaper.is_stacked else rows


_TUPLES: dict[str, type[Padded | Packed]] = {"tp.Padded": Padded, "tp.Packed": Packed}


def as_plain(inputs: Any) -> Any:
    """In containers that `torch.load` takes."""
    if isinstance(inputs, dict):
        return {name: as_plain(own) for name, own in inputs.items()}
    return next(({n: [*inputs]} for n, kind in _TUPLES.items() if isinstance(inputs, kind)), inputs)


def from_plain(inputs: Any) -> Any:
    if not isinstance(inputs, dict):
        return inputs
    found = (kind(*inputs[name]) for name, kind in _TUPLES.items() if name in inputs)
    return next(found, None) or {name: from_plain(own) for name, own in inputs.items()}
