"""Apply statistics to tensors, or to a table's columns."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.storage.tensors import (
    Dense,
    concatenated,
    dtype_name,
    is_tensor,
    standardise,
    to_numbers,
    to_tensor,
)
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.devices import CPU, Device, upload
from tensorprep.tasks.steps.backoff import Backoff
from tensorprep.tasks.steps.normalise.fitting import as_channels, codes_of
from tensorprep.tasks.steps.normalise.widths import width_error

Normalising: TypeAlias = Callable[[Any, RowInfo], Dense]

_FAR_ABOVE_ONE = 8
_FLOAT16_MAX = float(np.finfo(np.float16).max)


class Normaliser:
    def __init__(
        self, name: str, stats: dict[str, Array], device: Device, *, fitted: bool, from_model: bool
    ) -> None:
        self._name, self._stats, self._device = name, stats, device
        self._fitted, self._from_model = fitted, from_model

    def __call__(self, values: Dense, rows: RowInfo) -> Dense:
        mean, std = self._stats["mean"], self._stats["std"]
        if not self._fitted and values.ndim < 4:  # given statistics are then per feature
            mean, std = mean.flatten(), std.flatten()
        self._require_fitting_width(values, mean)
        if dtype_name(values) == "uint8":
            if is_tensor(values) or self._device != CPU:
                return standardise(upload(to_tensor(values), self._device), mean, std)
            return standardise(values, mean, std)
        if self._from_model and _finite(values).max() > _FAR_ABOVE_ONE:
            raise UsageError(
                f"The step '{self._name}' has the model's statistics, which are for values "
                "from 0 to 1, but its input goes far above that. Give it uint8, divide by 255 "
                "first, or use `stats: fit`."
            )
        return _finite(standardise(values, mean, std))

    def _require_fitting_width(self, values: Dense, mean: Array) -> None:
        width = values.shape[-mean.ndim] if values.ndim > 1 else 1
        if len(mean) not in (1, width) and not (width == 1 and mean.ndim == 3):  # grey to RGB
            raise width_error(self._name, len(mean), width)


def by_own_statistics(values: Dense, rows: RowInfo) -> Dense:
    """Give each row, or each channel of an image or a volume, mean 0 and deviation 1."""
    numbers = to_numbers(values).real
    groups = numbers.reshape(len(numbers) * (numbers.shape[1] if numbers.ndim > 3 else 1), -1)
    scores = np.zeros(groups.shape, np.float32)
    for group, place in zip(groups, scores, strict=True):
        is_finite = np.isfinite(group)
        if (finite := group[is_finite].astype(np.float64)).size and np.ptp(finite):
            place[is_finite] = (finite - finite.mean()) / finite.std()
    return scores.reshape(numbers.shape)


def within_memory(step: str, normalise: Normalising, device: Device) -> Normalising:
    """Wrap `normalise` so that a batch too large for the device is done in slices."""
    backoff = Backoff(step, "normalise", device)

    def apply(values: Dense, rows: RowInfo) -> Dense:
        def of_slice(piece: Dense) -> Dense:
            result = normalise(piece, rows)
            return result if len(piece) == len(values) else to_numbers(result)

        slices = [*backoff.map(of_slice, values, len(values))]
        return slices[0] if len(slices) == 1 else concatenated(slices)

    return apply


def halved(normalise: Normalising) -> Normalising:
    def apply(values: Dense, rows: RowInfo) -> Dense:
        return to_tensor(normalise(values, rows)).clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half()

    return apply


def over_time(normalise: Normalising) -> Normalising:
    return lambda values, rows: normalise(as_channels(values), rows).reshape(values.shape)


def _finite(values: Dense) -> Dense:
    """Return the values with 0 in place of each NaN and infinity."""
    if not isinstance(values, np.ndarray):
        return values.float().nan_to_num(0, 0, 0)
    return np.where(np.isfinite(values), values, 0)


class TableNormaliser:
    """Turns cells into standard scores, flags for missing numbers, and one-hot categories.

    A missing number becomes the mean, and a category unseen in training becomes all zeros.
    """

    def __init__(self, columns: list[list[str]], fit: dict[str, Array]) -> None:
        self._columns, self._fit = columns, fit

    @np.errstate(all="ignore")
    def __call__(self, given: Dense, rows: RowInfo) -> Array:
        fit, values = self._fit, to_numbers(given)
        scores = ((values[:, fit["numbers"]] - fit["mean"]) / fit["std"]).astype(np.float32)
        if not np.isfinite(scores).all():
            scores = np.nan_to_num(scores)
        parts = [scores, np.isnan(values[:, fit["flagged"]])]
        for at in np.unique(fit["hot_columns"]).tolist():
            codes = fit["hot_codes"][fit["hot_columns"] == at]
            parts.append(hot := codes_of(values[:, at, None]) == codes)
            name = self._columns[at][0].replace("{", "{{").replace("}", "}}")
            warning = f"The column '{name}' has a category that the fit has not seen in {{}}"
            unseen = len(hot) - int(np.count_nonzero(hot))
            rows.notice(f"{warning}; its features are all zero there.", unseen)
        return np.concatenate(parts, axis=1, dtype=np.float32)


def categories(columns: list[list[str]], state: State) -> dict[str, list[str]]:
    """Return the words that the fit has seen in each column of categories."""
    words: dict[str, list[str]] = {}
    last_first = state.arrays["hot_columns"][::-1], state.metadata["features"][::-1]
    for at, feature in zip(*last_first, strict=False):
        name = columns[at][0]
        words.setdefault(name, []).append(feature.removeprefix(f"{name}="))
    return words
