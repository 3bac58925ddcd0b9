"""What a step may know of the rows in a batch, besides their values."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensorprep.storage.keys import Array, Keys, Positions, mix, prefixes, scramble


@dataclass(frozen=True)
class Facts:
    ids: Callable[[], list[str]]
    contents: Keys
    labels: Array
    epochs: Positions
    notice: Callable[[str, int], None]
    is_spot_check: bool = False  # then these rows have been tried alone before

    def seeds(self, *stream: object) -> Positions:
        """32 bits for each row, from its content, its epoch and the name of the stream."""
        keys = mix(self.contents, "epoch", self.epochs.astype("<i8"))
        return (scramble(prefixes(keys), *stream) >> np.uint64(32)).astype(np.int64)
