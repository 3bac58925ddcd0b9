"""Normalise a table: standard scores, then flags for missing numbers, then one-hot categories."""

import torch
from torch import Tensor

from tensorprep.storage.format.state import State
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.steps.normalise.run import Moments

_EMPTY = -1.0  # no word's hash; an empty cell is a category of its own


class TableFit:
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
    """A missing number becomes the mean, and a category unseen in training becomes all zeros."""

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
    """The words of each column that the fit has seen."""
    words: dict[str, list[str]] = {}
    last_first = state.tensors["hot_columns"].flip(0), state.metadata["features"][::-1]
    for at, feature in zip(*last_first, strict=False):
        name = columns[at][0]
        words.setdefault(name, []).append(feature.removeprefix(f"{name}="))
    return words
