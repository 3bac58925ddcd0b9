"""Apply transforms to each row, under its own seed."""

import random
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.format.table import NO_EPOCH
from tensorprep.storage.tensors import dtype_name
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.numerics import own_generators
from tensorprep.tasks.steps.augment.transforms import build_transforms, largest_side
from tensorprep.tasks.steps.own import CodeStep, failure

_BATCH_PIXELS = 2**22

Row: TypeAlias = tuple[Any, ...]  # a value for each input


class Augmenter:
    def __init__(self, step: CodeStep, stream: tuple[int, int]) -> None:
        self._step, self._stream = step, stream
        given = step.own_code.target if step.own_code else step.settings()
        self._train = build_transforms(step.name, given["transforms"])
        self._eval = build_transforms(step.name, given.get("eval", []))
        side = largest_side([*self._train, *self._eval])
        # Batches are sized for the loaded rows, which transforms may enlarge many times over.
        enlarges = side**2 > step.origin.form.nbytes
        self.batch_size = max(_BATCH_PIXELS // side**2, 1) if enlarges else None

    def __call__(self, values: Tensor, info: RowInfo) -> Tensor:
        values = values.cpu()  # on a device, transforms would draw from that one's generator
        plain, made = self.each_row(lambda row: (values[row].clone(),), info)
        for (row,) in made:
            self.require_one_form(values[0], plain[0], row)
        return torch.stack([row.as_subclass(Tensor) for (row,) in made])

    def each_row(self, copy_of: Callable[[int], Row], info: RowInfo) -> tuple[Row, list[Row]]:
        """What the first row would give as a test row, and what each one gives."""
        seeds, rows = info.seeds("augment", *self._stream).tolist(), []
        with own_generators(), self._step.running(), torch.no_grad():
            for at, seed in enumerate(seeds):
                given = copy_of(at)
                try:
                    if not at:
                        plain = _apply(self._eval, copy_of(at), seed)
                    is_training = info.epochs[at] != NO_EPOCH
                    rows.append(_apply(self._train if is_training else self._eval, given, seed))
                except Exception as error:
                    raise failure(self._step.name, f"the row {info.ids()[at]}", error) from error
        return plain, rows

    def require_one_form(
        self, given: Tensor, plain: Any, made: Any, *, is_ragged: bool = False
    ) -> None:
        name = self._step.name
        if not isinstance(made, Tensor) or not isinstance(plain, Tensor):
            raise UsageError(f"The transforms of '{name}' must take a tensor and return one.")
        if {made.dtype, plain.dtype} != {given.dtype}:
            raise UsageError(
                f"The transforms of '{name}' must keep the rows {dtype_name(given)}. Take ToDtype "
                "and Normalize out, and put a `normalise` step below it."
            )
        if made.shape != plain.shape and not is_ragged:
            raise UsageError(
                f"The transforms of '{name}' give training rows the shape {list(made.shape)}, but "
                f"val and test rows have {list(plain.shape)}. Keep the size, or bring those to it "
                "with `eval:` transforms such as CenterCrop."
            )


def _apply(transforms: list[Callable[..., Any]], row: Row, seed: int) -> Row:
    if transforms:
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():  # a user's transform may move its row there
            torch.cuda.manual_seed_all(seed)
        np.random.seed(seed)
        random.seed(seed)
    for transform in transforms:
        made = transform(*row)
        if len(row) > 1 and not (isinstance(made, tuple | list) and len(made) == len(row)):
            raise TypeError(f"a transform must return as many values as it takes, here {len(row)}")
        row = tuple(made) if len(row) > 1 else (made,)
    return row
