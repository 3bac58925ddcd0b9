"""What a step has besides its settings, such as fitted statistics."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorprep.storage.keys import Array
from tensorprep.storage.tensors import Dense, to_array, to_tensor

if TYPE_CHECKING:
    from torch import Tensor


class State(NamedTuple):
    values: Mapping[str, Dense]
    metadata: dict[str, Any]  # JSON

    @property
    def tensors(self) -> dict[str, "Tensor"]:
        return {name: to_tensor(values) for name, values in self.values.items()}

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: to_array(values) for name, values in self.values.items()}
