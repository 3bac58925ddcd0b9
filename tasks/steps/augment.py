"""The augment step: transform each training row under a seed of its own."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.format.version import NO_EPOCH
from tensorprep.storage.tensors import dtype_name
from tensorprep.tasks.numerics import own_generators
from tensorprep.tasks.steps.custom import failure
from tensorprep.tasks.steps.facts import Facts
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.transforms import build_transforms, largest_side

_BATCH_PIXELS = 2**22


class Augmenter:
    def __init__(self, node: Node) -> None:
        self._node = node
        given = node.code.target if node.code else node.params
        self._train = build_transforms(node.name, given["transforms"])
        self._eval = build_transforms(node.name, given.get("eval", []))
        side = largest_side([*self._train, *self._eval])
        # Batches are sized for the loaded rows, which transforms may enlarge many times over.
        self.batch_size = max(_BATCH_PIXELS // side**2, 1) if side**2 > node.row_bytes else None
        # Two augment steps in a row must not make the same draws.
        self._stream = node.params["seed"], sum(n.kind == "augment" for n in node.lineage())

    def __call__(self, values: Tensor, facts: Facts) -> Tensor:
        seeds, rows = facts.seeds("augment", *self._stream).tolist(), []
        with own_generators(), self._node.running(), torch.no_grad():
            for at, (row, seed) in enumerate(zip(values, seeds, strict=True)):
                try:
                    if not at:
                        plain = _apply(self._eval, row.clone(), seed)
                    is_training = facts.epochs[at] != NO_EPOCH
                    rows.append(_apply(self._train if is_training else self._eval, row, seed))
                except Exception as error:
                    raise failure(self._node.name, f"the row {facts.ids()[at]}", error) from error
                self._require_one_form(row, plain, rows[-1])
        return torch.stack(rows)

    def _require_one_form(self, given: Tensor, plain: Any, made: Any) -> None:
        name = self._node.name
        if not isinstance(made, Tensor) or not isinstance(plain, Tensor):
            raise UsageError(f"The transforms of '{name}' must take a tensor and return one.")
        if {made.dtype, plain.dtype} != {given.dtype}:
            raise UsageError(
                f"The transforms of '{name}' must keep the rows {dtype_name(given)}. Take ToDtype "
                "and Normalize out, and put a `normalise` step below it."
            )
        if made.shape != plain.shape:
            raise UsageError(
                f"The transforms of '{name}' give training rows the shape {list(made.shape)}, but "
                f"val and test rows have {list(plain.shape)}. Keep the size, or bring those to it "
                "with `eval:` transforms such as CenterCrop."
            )


def _apply(transforms: list[Callable[[Any], Any]], row: Any, seed: int) -> Any:
    if transforms:
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
    for transform in transforms:
        row = transform(row)
    return row.as_subclass(Tensor) if isinstance(row, Tensor) else row
