"""Make sure that a row's result does not depend on the rows that share its batch."""

import pickle
import random
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.batch import Batch
from tensorprep.storage.index.probes import STRAYS
from tensorprep.storage.keys import Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.writer import form_of

_TRIES_IF_DRAWING = 40


def require_independent(
    step: str, inputs: Batch, together: Batch, apply: Callable[[Positions], Batch], *, exact: bool
) -> None:
    """Raise an error if a step gives a row another result alone than `together` with others.

    `apply` runs the step on some of `inputs`. Without `exact`, an accelerator's rounding is allowed
    for.
    """
    alone = {row: apply(np.array([row])) for row in _telling_rows(inputs)}

    def repeats(row: int) -> bool:
        return _agree(alone[row], apply(np.array([row])), exact)

    before, is_steady = _generator_states(), repeats(max(alone))
    # A step that seeds them leaves them as before. One that only draws may have been lucky.
    tries = 0 if _generator_states() == before else _TRIES_IF_DRAWING
    if not is_steady or not all(map(repeats, islice(cycle(alone), tries))):
        raise UsageError(
            f"The step '{step}' gives another result each time for the same row, so it cannot "
            "be cached. Take a `seeds` argument and draw from those, or use `augment`. If it "
            "asks a service, mark it with @tp.step(external=True)."
        )
    for row, result in alone.items():
        if not _agree(result, together[row : row + 1], exact):
            raise UsageError(
                f"The step '{step}' mixes rows: one alone gives another result than in a batch. "
                "Reduce over each row's own axes only. For statistics of the whole dataset, use "
                "a `normalise` step."
            )


def _generator_states() -> tuple[object, ...]:
    numpy_state = pickle.dumps(np.random.get_state())
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return random.getstate(), numpy_state, [s.tolist() for s in (torch.get_rng_state(), *on_gpus)]


def _telling_rows(batch: Batch) -> list[int]:
    """Choose rows to try alone: the ends, and those that scaling by batch would change most."""
    rows, inputs = {0, len(batch) - 1}, batch.parts()[0]
    if isinstance(inputs, Tensor) and inputs[0].numel() and not inputs.is_complex():
        flat = inputs.reshape(len(inputs), -1).float()
        rows |= {int(flat.amax(1).argmin()), int(flat.amin(1).argmax())}
    return sorted(rows)


def agree(one: Batch, other: Batch, are_close: Callable[[int, Tensor, Tensor], bool]) -> bool:
    """Whether two results for a row are the same. `are_close` also gets the number of the part."""
    one, other = one.children, other.children
    if len(one) != len(other) or not len(one):
        return len(one) == len(other)

    def same(number: int, a: Any, b: Any) -> bool:
        if isinstance(a, Ragged):
            return np.array_equal(a.shapes, b.shapes) and are_close(number, a.values, b.values)
        return are_close(number, a, b) if isinstance(a, Tensor) else bool(a == b)

    pairs = enumerate(zip(one.parts(), other.parts(), strict=False))
    return form_of(one) == form_of(other) and all(same(n, a, b) for n, (a, b) in pairs)


def _agree(one: Batch, other: Batch, exact: bool) -> bool:
    return agree(one, other, lambda _, a, b: _are_close(a, b, exact))


def _are_close(one: Tensor, other: Tensor, exact: bool) -> bool:
    if not one.is_floating_point() or not one.numel():
        return int((one != other).sum()) <= STRAYS * one.numel()
    share = 1e-4 if exact and one.element_size() > 2 else 3e-2
    margin = share * float(one.nan_to_num(0, 0, 0).abs().max()) + 1e-6
    close = torch.isclose(one, other, rtol=0, atol=margin, equal_nan=True)
    return int((~close).sum()) <= STRAYS * one.numel()
