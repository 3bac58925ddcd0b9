"""Run a function of the user's as a step."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import TensorprepError, UsageError, suggest
from tensorprep.storage.keys import Positions
from tensorprep.storage.tensors import STORABLE, Batch, Values, dtype_name, to_tensor
from tensorprep.tasks.devices import upload
from tensorprep.tasks.imports import is_library_file
from tensorprep.tasks.steps.facts import Facts
from tensorprep.tasks.steps.independence import require_independent
from tensorprep.tasks.steps.node import Node

_FILLED_IN = ("labels", "seeds", "device")


def asked_facts(step: str, function: Any, arguments: dict[str, Any]) -> list[str]:
    """Which of labels, seeds and device a function takes. Checks its other arguments too."""
    if not callable(function) or isinstance(function, type):
        raise UsageError(
            f"The step '{step}' uses {function!r}, which is not a function on a batch."
        )
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):  # written in C
        return []
    names = list(signature.parameters)[1:]
    given = {*arguments, *getattr(function, "keywords", ())}  # a partial has its own
    asked = [name for name in _FILLED_IN if name in names and name not in given]
    try:
        signature.bind(None, **arguments, **dict.fromkeys(asked))
    except TypeError as error:
        unknown = next((name for name in arguments if name not in names), None)
        remedy = suggest(unknown, names) if unknown else "Set that beside `use:`."
        raise UsageError(f"The step '{step}' cannot be called: {error}. {remedy}") from None
    return asked


class OwnStep:
    def __init__(self, node: Node, device: torch.device) -> None:
        self._node, self._asks = node, node.extras["asks"]
        self._device = device if "device" in self._asks else torch.device("cpu")
        self._is_checked = False

    def __call__(self, batch: Batch, facts: Facts) -> Batch:
        def apply(rows: Positions) -> Batch:
            return self._apply(batch, facts, rows)

        def explained(rows: Positions) -> Batch:
            try:
                return apply(rows)
            except TensorprepError:
                raise
            except Exception as error:
                self._blame_a_row(error, apply, rows, facts.ids())

        with self._node.running():
            result = explained(np.arange(len(batch)))
            if not (self._is_checked or facts.is_spot_check):
                exact = self._device.type == "cpu"
                require_independent(self._node.name, batch.values, result, explained, exact=exact)
                self._is_checked = len(batch) > 1
        return result

    def _apply(self, batch: Batch, facts: Facts, rows: Positions) -> Batch:
        """On a copy of the rows, which the function may change."""
        node, batch = self._node, batch.take(rows)
        values = batch.values
        labels = to_tensor(facts.labels[rows]) if batch.targets is None else batch.targets.clone()
        known: dict[str, Any] = {"labels": upload(labels, self._device), "device": self._device}
        if "seeds" in self._asks:
            known["seeds"] = to_tensor(facts.seeds("step", len(list(node.lineage())))[rows])
        if isinstance(values, Tensor):
            values = upload(values, self._device).contiguous()
        # Whatever block the caller of the run is in must not change the values.
        with torch.inference_mode(False), torch.autocast(self._device.type, enabled=False):
            asked = {name: known[name] for name in self._asks}
            result = node.code.target(values, **node.code.arguments, **asked)
        if not (isinstance(result, tuple) and len(result) == 2):
            return Batch(self._checked(result, len(rows)), batch.targets)
        values, targets = (self._checked(part, len(rows)) for part in result)
        if not isinstance(targets, Tensor):
            raise UsageError(f"The targets that '{node.name}' returns must be a tensor.")
        return Batch(values, targets)

    def _checked(self, result: Any, rows: int) -> Values:
        if isinstance(result, np.ndarray) and result.dtype.name in STORABLE:
            result = to_tensor(result)
        if isinstance(result, Tensor):
            if result.shape[:1] == (rows,) and dtype_name(result) in STORABLE:
                # A copy, since the function may fill the same buffer again.
                return result.detach().to_dense().to("cpu", copy=True).as_subclass(Tensor)
            found = f"{dtype_name(result)}{list(result.shape)}"
        elif isinstance(result, list) and [type(text) for text in result] == [str] * rows:
            return list(result)
        else:
            found = f"a {type(result).__name__}"
        raise UsageError(
            f"The step '{self._node.name}' returned {found} for a batch of {rows}. Return a tensor "
            "or a list of texts with one entry for each row, or a pair of that and targets."
        )

    def _blame_a_row(
        self, error: Exception, apply: Callable[[Positions], Batch], rows: Positions, ids: list[str]
    ) -> NoReturn:
        for row in rows:
            try:
                apply(np.array([row]))
            except Exception as own:
                raise failure(self._node.name, f"the row {ids[row]}", own) from own
        where = f"the batch that starts with {ids[rows[0]]}, but on none of its rows alone"
        raise failure(self._node.name, where, error) from error


def failure(step: str, where: str, error: Exception) -> TensorprepError:
    frames = traceback.extract_tb(error.__traceback__)[2:]  # below our own call
    own = [frame for frame in frames if not is_library_file(frame.filename)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return TensorprepError(
        f"The step '{step}' failed on {where}: {type(error).__name__}: {error}{place}. "
        "Finished work is kept."
    )
