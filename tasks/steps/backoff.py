"""Work on fewer rows at once when memory runs out."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from tensorprep.errors import TensorprepError
from tensorprep.storage.tensors import Dense
from tensorprep.tasks.core.runtime.devices import Device

# By work and device, the most values at once. Each task would otherwise run out of memory anew.
_limits: dict[tuple[Hashable, Device], int] = {}


class Backoff:
    """Halves a batch until it fits in a device's memory, and remembers the size that did.

    Steps with an equal `work` share that size, since they need the same memory for the same input.
    """

    def __init__(self, step: str, work: Hashable, device: Device) -> None:
        self._step, self._device, self._place = step, device, (work, device)

    def map(
        self, function: Callable[[Any], Dense], rows: Dense | list[str], most: int
    ) -> Iterator[Dense]:
        """Yield the function's result for each slice of up to `most` rows."""
        row_values = 1 if isinstance(rows, list) else max(math.prod(rows.shape[1:]), 1)
        if limit := _limits.get(self._place):
            most = min(most, max(limit // row_values, 1))
        done, has_shrunk = 0, False
        while piece_rows := len(piece := rows[done : done + most]):
            try:
                result = function(piece)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if piece_rows == 1:
                    raise TensorprepError(
                        f"The step '{self._step}' ran out of memory on {self._device} with a "
                        "single row. Choose a smaller model or size, or another --device."
                    ) from error
                most, has_shrunk = piece_rows // 2, True
                continue
            if has_shrunk:
                _limits[self._place] = most * row_values
            done += piece_rows
            yield result


def is_out_of_memory(error: Exception) -> bool:
    # Only NumPy, CUDA and XPU have an exception of their own for it.
    return type(error).__name__.endswith("MemoryError") or any(
        words in str(error)
        for words in ("out of memory", "can't allocate memory", "Failed to allocate")
    )
