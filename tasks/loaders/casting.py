"""A loader's `dtype`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from tensorprep.tasks.loaders.ragged.shaping import Packed, Padded


def cast(batch: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return batch
    if isinstance(batch, list | tuple) and len(batch) == 2:  # targets keep their type
        return [tree_map(partial(_input, dtype), batch[0], is_leaf=_is_ragged), batch[1]]
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, batch)


def casting(collate: Callable[[Any], Any], dtype: torch.dtype | None) -> Callable[[Any], Any]:
    """Wrap a collate function so that it also casts. The result can be sent to a worker."""
    return collate if dtype is None else partial(_collate_and_cast, collate, dtype)


def _is_ragged(inputs: Any) -> bool:
    return isinstance(inputs, Padded | Packed) or type(inputs) is list


def _input(dtype: torch.dtype, inputs: Any) -> Any:
    """Cast one input. In ragged rows, int64 tokens, lengths and positions stay as they are."""
    if isinstance(inputs, Tensor):
        return inputs.to(dtype)
    return tree_map_only(Tensor, lambda t: t if t.dtype == torch.int64 else t.to(dtype), inputs)


def _collate_and_cast(collate: Callable[[Any], Any], dtype: torch.dtype, samples: Any) -> Any:
    return cast(collate(samples), dtype)
