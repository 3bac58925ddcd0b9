"""Fit statistics to tensors or to a table's columns, and apply them."""

from collections.abc import Callable

import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.tensors import standardise
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.devices import upload
from tensorprep.tasks.steps.backoff import Backoff
from tensorprep.tasks.steps.normalise.widths import width_error

_FAR_ABOVE_ONE = 8
_FLOAT16_MAX = torch.finfo(torch.float16).max

_EMPTY = -1.0  # no word's hash; an empty cell is a category of its own


class Normaliser:
    def __init__(
        self,
        name: str,
        stats: dict[str, Tensor],
        device: torch.device,
        *,
        fitted: bool,
        from_model: bool,
    ) -> None:
        self._name, self._stats, self._device = name, stats, device
        self._fitted, self._from_model = fitted, from_model

    def __call__(self, values: Tensor, rows: RowInfo) -> Tensor:
        mean, std = self._stats["mean"], self._stats["std"]
        if not self._fitted and values.ndim < 4:  # given statistics are then per feature
            mean, std = mean.flatten(), std.flatten()
        self._require_fitting_width(values, mean)
        if values.dtype == torch.uint8:
            return standardise(upload(values, self._device), mean, std)
        if self._from_model and values.float().nan_to_num(0, 0).amax() > _FAR_ABOVE_ONE:
            raise UsageError(
                f"The step '{self._name}' has the model's statistics, which are for values "
                "from 0 to 1, but its input goes far above that. Give it uint8, divide by 255 "
                "first, or use `stats: fit`."
            )
        return standardise(values, mean, std).nan_to_num(0, 0, 0)

    def _require_fitting_width(self, values: Tensor, mean: Tensor) -> None:
        width = values.shape[-mean.ndim] if values.ndim > 1 else 1
        if len(mean) not in (1, width) and not (width == 1 and mean.ndim == 3):  # grey to RGB
            raise width_error(self._name, len(mean), width)


def within_memory(
    step: str, normalise: Callable[[Tensor, RowInfo], Tensor], device: torch.device
) -> Callable[[Tensor, RowInfo], Tensor]:
    """Wrap `normalise` so that a batch too large for the device is done in slices."""
    backoff = Backoff(step, "normalise", device)

    def apply(values: Tensor, rows: RowInfo) -> Tensor:
        def of_slice(piece: Tensor) -> Tensor:
            result = normalise(piece, rows)
            return result if len(piece) == len(values) else result.cpu()

        slices = [*backoff.map(of_slice, values, len(values))]
        return slices[0] if len(slices) == 1 else torch.cat(slices)

    return apply


def halved(normalise: Callable[[Tensor, RowInfo], Tensor]) -> Callable[[Tensor, RowInfo], Tensor]:
    return lambda values, rows: normalise(values, rows).clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half()


def over_time(
    normalise: Callable[[Tensor, RowInfo], Tensor],
) -> Callable[[Tensor, RowInfo], Tensor]:
    return lambda values, rows: normalise(_as_channels(values), rows).reshape(values.shape)


def _as_channels(values: Tensor) -> Tensor:
    """Reshape sounds like images: a sound has one channel, and a spectrogram one for each band."""
    return values.reshape(len(values), -1, values.shape[-1], 1)


class Moments:
    """Running mean and variance of the finite values, per channel or feature, in float64."""

    def __init__(self, *, is_timed: bool = False) -> None:
        self._is_timed = is_timed
        self.count = self.mean = self._squares = torch.zeros((), dtype=torch.float64)

    def add(self, values: Tensor) -> None:
        values = _as_channels(values) if self._is_timed else values
        values = values[:, None] if values.ndim == 1 else values
        # Rows of three or more axes are channels first; others end in their features.
        axis = 1 if values.ndim > 3 else values.ndim - 1
        others = [other for other in range(values.ndim) if other != axis]
        values = values.double() / 255 if values.dtype == torch.uint8 else values.double()
        values = values.nan_to_num(torch.nan, torch.nan, torch.nan)
        count = (~values.isnan()).sum(others, keepdim=True).double()
        mean = values.nansum(others, keepdim=True) / count.clamp(min=1)
        self._include(count, mean, (values - mean).square_().nansum(others, keepdim=True))

    def merge(self, other: "Moments") -> None:
        self._include(other.count, other.mean, other._squares)

    def _include(self, count: Tensor, mean: Tensor, squares: Tensor) -> None:
        if self.count.ndim and self.count.shape != count.shape:
            raise UsageError(
                "A normalise step cannot be fitted on rows that differ in their channels or "
                "features. Give them one number of those, or set `stats: {mean: M, std: S}`."
            )
        share, step = count / (self.count + count).clamp(min=1), mean - self.mean
        self._squares = self._squares + squares + step.square() * self.count * share
        self.mean, self.count = self.mean + step * share, self.count + count

    def state(self) -> State:
        std = (self._squares / self.count.clamp(min=1)).sqrt()
        # Rounding leaves a constant a tiny spread, which would blow up any other value.
        std = torch.where(std > 1e-13 * self.mean.abs(), std, 1)
        shape = std.shape[1:] if std.ndim > 3 else (-1,)
        return State({"mean": self.mean.reshape(shape), "std": std.reshape(shape)}, {})


class TableFit:
    """Fits a table: the moments of its numbers, which of them have gaps, and its categories."""

    def __init__(self, columns: list[list[str]], words: dict[float, str]) -> None:
        self._names = [name for name, _ in columns]
        self._numbers = [at for at, (_, kind) in enumerate(columns) if kind != "category"]
        self._words = words | {_EMPTY: ""}
        self._seen: dict[int, set[float]] = {
            at: set() for at in range(len(columns)) if at not in self._numbers
        }
        self._moments, self._rows = Moments(), 0

    def add(self, values: Tensor) -> None:
        self._moments.add(values[:, self._numbers])
        self._rows += len(values)
        for at, seen in self._seen.items():
            seen.update(values[:, at].nan_to_num(_EMPTY).unique().tolist())

    def merge(self, other: "TableFit") -> None:
        self._moments.merge(other._moments)
        self._rows += other._rows
        for at, seen in self._seen.items():
            seen |= other._seen[at]

    def state(self) -> State:
        names, flagged, hot = self._names, self._flagged(), self._one_hot()
        tensors = self._moments.state().tensors | {
            "numbers": torch.tensor(self._numbers, dtype=torch.int64),
            "flagged": torch.tensor(flagged, dtype=torch.int64),
            "hot_columns": torch.tensor([at for at, _ in hot], dtype=torch.int64),
            "hot_codes": torch.tensor([code for _, code in hot], dtype=torch.float64),
        }
        features = [names[at] for at in self._numbers]
        features += [f"{names[at]} is missing" for at in flagged]
        features += [f"{names[at]}={self._words[code]}" for at, code in hot]
        return State(tensors, {"features": features})

    def _flagged(self) -> list[int]:
        counts = self._moments.count.flatten().tolist()
        return [at for at, count in zip(self._numbers, counts, strict=True) if count < self._rows]

    def _one_hot(self) -> list[tuple[int, float]]:
        ordered = (
            (at, sorted(seen, key=self._words.__getitem__)) for at, seen in self._seen.items()
        )
        return [(at, code) for at, codes in ordered for code in codes]


class TableNormaliser:
    """Turns cells into standard scores, flags for missing numbers, and one-hot categories.

    A missing number becomes the mean, and a category unseen in training becomes all zeros.
    """

    def __init__(self, columns: list[list[str]], fit: dict[str, Tensor]) -> None:
        self._columns, self._fit = columns, fit

    def __call__(self, values: Tensor, rows: RowInfo) -> Tensor:
        fit = self._fit
        scores = ((values[:, fit["numbers"]] - fit["mean"]) / fit["std"]).float()
        flags = values[:, fit["flagged"]].isnan()
        hot = values.nan_to_num(_EMPTY)[:, fit["hot_columns"]] == fit["hot_codes"]
        for at in fit["hot_columns"].unique().tolist():
            name = self._columns[at][0].replace("{", "{{").replace("}", "}}")
            warning = f"The column '{name}' has a category that the fit has not seen in {{}}"
            is_known = torch.isin(
                values[:, at].nan_to_num(_EMPTY), fit["hot_codes"][fit["hot_columns"] == at]
            )
            rows.notice(f"{warning}; its features are all zero there.", int((~is_known).sum()))
        return torch.cat([scores.nan_to_num(0), flags.float(), hot.float()], dim=1)


def categories(columns: list[list[str]], state: State) -> dict[str, list[str]]:
    """Return the words that the fit has seen in each column of categories."""
    words: dict[str, list[str]] = {}
    last_first = state.tensors["hot_columns"].flip(0), state.metadata["features"][::-1]
    for at, feature in zip(*last_first, strict=False):
        name = columns[at][0]
        words.setdefault(name, []).append(feature.removeprefix(f"{name}="))
    return words
