"""Normalise a table: standard scores, then flags for missing numbers, then one-hot categories."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.normalise import Moments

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

    def params(self) -> dict[str, Tensor]:
        hot = self._one_hot()
        return self._moments.params() | {
            "numbers": torch.tensor(self._numbers, dtype=torch.int64),
            "flagged": torch.tensor(self._flagged(), dtype=torch.int64),
            "hot_columns": torch.tensor([at for at, _ in hot], dtype=torch.int64),
            "hot_codes": torch.tensor([code for _, code in hot], dtype=torch.float64),
        }

    def facts(self) -> dict[str, Any]:
        names = self._names
        features = [names[at] for at in self._numbers]
        features += [f"{names[at]} is missing" for at in self._flagged()]
        features += [f"{names[at]}={self._words[code]}" for at, code in self._one_hot()]
        return {"features": features}

    def _flagged(self) -> list[int]:
        counts = self._moments.count.flatten().tolist()
        return [at for at, count in zip(self._numbers, counts, strict=True) if count < self._rows]

    def _one_hot(self) -> list[tuple[int, float]]:
        ordered = (
            (at, sorted(seen, key=self._words.__getitem__)) for at, seen in self._seen.items()
        )
        return [(at, code) for at, codes in ordered for code in codes]


def note_unseen(
    node: Node, values: Tensor, params: dict[str, Tensor], notice: Callable[[str, int], None]
) -> None:
    columns, codes = params["hot_columns"], params["hot_codes"]
    for at in columns.unique().tolist():
        is_known = torch.isin(values[:, at].nan_to_num(_EMPTY), codes[columns == at])
        name = node.root.params["schema"]["columns"][at][0].replace("{", "{{").replace("}", "}}")
        remark = f"The column '{name}' has a category that the fit has not seen in {{}}"
        notice(f"{remark}; its features are all zero there.", int((~is_known).sum()))


def normalise_table(values: Tensor, params: dict[str, Tensor]) -> Tensor:
    """A missing number becomes the mean, and a category unseen in training becomes all zeros."""
    scores = ((values[:, params["numbers"]] - params["mean"]) / params["std"]).float()
    flags = values[:, params["flagged"]].isnan()
    hot = values.nan_to_num(_EMPTY)[:, params["hot_columns"]] == params["hot_codes"]
    return torch.cat([scores.nan_to_num(0), flags.float(), hot.float()], dim=1)
