"""The normalise step, and the fitting of its statistics."""

from typing import Any

import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.tensors import standardise
from tensorprep.tasks.devices import upload
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.spec import width_error

_FAR_ABOVE_ONE = 8


def given_params(mean: list[float], std: list[float], *, images: bool) -> dict[str, Tensor]:
    shape = (-1, 1, 1) if images else (-1,)
    values = {"mean": mean, "std": std}
    return {name: torch.tensor(v, dtype=torch.float64).view(shape) for name, v in values.items()}


class Normaliser:
    def __init__(self, node: Node, params: dict[str, Tensor], device: torch.device) -> None:
        self._node, self._params, self._device = node, params, device

    def __call__(self, values: Tensor) -> Tensor:
        mean, std = self._params["mean"], self._params["std"]
        if not self._node.fit and values.ndim < 4:  # given statistics are then per feature
            mean, std = mean.flatten(), std.flatten()
        self._require_fitting_width(values, mean)
        if values.dtype == torch.uint8:
            return standardise(upload(values, self._device), mean, std)
        if (
            self._node.extras["from_model"]
            and values.float().nan_to_num(0, 0).amax() > _FAR_ABOVE_ONE
        ):
            raise UsageError(
                f"The step '{self._node.name}' has the model's statistics, which are for values "
                "from 0 to 1, but its input goes far above that. Give it uint8, divide by 255 "
                "first, or use `stats: fit`."
            )
        return standardise(values, mean, std).nan_to_num(0, 0, 0)

    def _require_fitting_width(self, values: Tensor, mean: Tensor) -> None:
        width = values.shape[-mean.ndim] if values.ndim > 1 else 1
        if len(mean) not in (1, width) and not (width == 1 and mean.ndim == 3):  # grey to RGB
            raise width_error(self._node.name, len(mean), width)


class Moments:
    """Running mean and variance of the finite values, per channel or feature, in float64."""

    def __init__(self) -> None:
        self.count = self.mean = self._squares = torch.zeros((), dtype=torch.float64)

    def add(self, values: Tensor) -> None:
        values = values[:, None] if values.ndim == 1 else values
        # Rows of three or more axes are channels first; others end in their features.
        axis = 1 if values.ndim > 3 else values.ndim - 1
        others = [other for other in range(values.ndim) if other != axis]
        values = values.double() / 255 if values.dtype == torch.uint8 else values.double()
        values = values.nan_to_num(torch.nan, torch.nan, torch.nan)
        count = (~values.isnan()).sum(others, keepdim=True).double()
        mean = values.nansum(others, keepdim=True) / count.clamp(min=1)
        squares = (values - mean).square_().nansum(others, keepdim=True)
        share, step = count / (self.count + count).clamp(min=1), mean - self.mean
        self._squares = self._squares + squares + step.square() * self.count * share
        self.mean, self.count = self.mean + step * share, self.count + count

    def params(self) -> dict[str, Tensor]:
        std = (self._squares / self.count.clamp(min=1)).sqrt()
        # Rounding leaves a constant a tiny spread, which would blow up any other value.
        std = torch.where(std > 1e-13 * self.mean.abs(), std, 1)
        shape = std.shape[1:] if std.ndim > 3 else (-1,)
        return {"mean": self.mean.reshape(shape), "std": std.reshape(shape)}

    def facts(self) -> dict[str, Any]:
        return {}
