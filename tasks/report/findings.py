"""Everything that a report has to say of a version."""

from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize

from tensorprep.storage.joins import find
from tensorprep.storage.keys import Array, Keys, Positions
from tensorprep.tasks.data.data import Data
from tensorprep.tasks.report.duplicates import duplicate_groups
from tensorprep.tasks.report.probes import drift, probe
from tensorprep.tasks.report.samples import Samples
from tensorprep.tasks.report.vectors import neighbours, reduced

MOST_SUSPECTS, MOST_OUTLIERS = 1000, 20
_WIDTH, _SEARCH_WIDTH, _NEIGHBOURS = 256, 64, 10


class Findings:
    """A version's duplicates, outliers, doubtful labels and drift."""

    def __init__(self, data: Data, previous_keys: Keys | None) -> None:
        self.data, self.rows, self.samples = data, data._version.rows, Samples(data)
        self.probes: dict[str, Any] = {}
        self.column: str | None = None  # the one that the other findings stand on
        self.vectors: Array | None = None
        for name in self._vector_columns():
            vectors = self._vectors(name)
            self.probes[name] = found = probe(vectors, self.rows)
            best = self.probes.get(self.column or "")
            if self.column is None or (found and best and found.score > best.score):
                self.column, self.vectors = name, vectors
        self.probe = self.probes.get(self.column or "")
        near = self._near()
        self.groups = sorted(
            duplicate_groups(self.rows.keys, self.samples, near), key=self._urgency
        )
        self.outliers = np.argsort(-near[0].mean(1), kind="stable") if near else np.arange(0)
        self.outliers = self.outliers[: min(MOST_OUTLIERS, len(data) // 10)]
        self.drift = None
        if previous_keys is not None and self.vectors is not None:
            self.drift = drift(self.vectors, find(self.rows.keys, previous_keys) < 0)

    @cached_property
    def suspects(self) -> Positions:
        return self.probe.suspects[:MOST_SUSPECTS] if self.probe else np.arange(0)

    def is_leak(self, group: Positions) -> bool:
        return len(set(self.rows.splits[group].tolist())) > 1

    def is_conflict(self, group: Positions) -> bool:
        return len(np.unique(self._label_keys[group])) > 1

    def is_exact(self, group: Positions) -> bool:
        return len(set(self.rows.keys[group].tolist())) == 1

    def label(self, value: Any) -> str:
        classes = self.rows.classes
        if np.ndim(value):
            names = (
                (classes[n] for n in np.flatnonzero(value)) if classes else map(self.label, value)
            )
            return ", ".join(names)
        if classes or self.rows.labels.dtype.kind != "f":
            return classes[int(value)] if 0 <= value < len(classes) else ""
        return f"{value:.4g}"

    def as_json(self) -> dict[str, Any]:
        def ids(rows: Positions) -> list[str]:
            return [self.rows.ids[row] for row in rows.tolist()]

        spare = [self._best_first(group)[1:] for group in self.groups]
        guesses = self.probe.guesses if self.probe else self.rows.labels
        return {
            "column": self.column,
            "duplicates": [ids(group) for group in self.groups],
            "leaks": [ids(group) for group in self.groups if self.is_leak(group)],
            "label_conflicts": [ids(group) for group in self.groups if self.is_conflict(group)],
            "spare_copies": [name for rows in spare for name in ids(rows)],
            "suspect_labels": ids(self.suspects),
            "likelier_labels": [self.label(guesses[row]) for row in self.suspects],
            "outliers": ids(self.outliers),
            "probes": {
                n: {"metric": p.metric, "score": p.score} for n, p in self.probes.items() if p
            },
            "drift": self.drift,
        }

    def _best_first(self, copies: Positions) -> Positions:
        """Sort copies by how doubted their label is, and then with training rows first."""
        labels = np.unique(self._label_keys[copies], return_inverse=True)[1]
        doubt = np.zeros(len(copies))
        np.maximum.at(doubt, labels, self._doubt[copies])
        return copies[np.lexsort((self.rows.splits[copies], doubt[labels]))]

    @cached_property
    def _label_keys(self) -> Array:
        return self.rows.label_keys()

    @cached_property
    def _doubt(self) -> Array:
        doubt = np.zeros(len(self.rows))
        if self.probe:
            doubt[self.probe.suspects] = np.arange(len(self.probe.suspects), 0, -1)
        return doubt

    def _vector_columns(self) -> list[str]:
        """Return the columns of embeddings, or else the last numbers that are no raw cells."""
        data = self.data
        fixed = [name for name in data.columns if isinstance(data[name][:0], Tensor)]
        embeddings = [name for name in fixed if self._is_embedding(name)]
        usable = [n for n in fixed if data._step(n.partition(".")[0]).form.columns is None]
        return embeddings or usable[-1:]

    def _is_embedding(self, column: str) -> bool:
        step = self.data._step(column.partition(".")[0])
        return bool((step.above[0] if step.needs.rows == "pool" else step).needs.model)

    def _vectors(self, name: str) -> Array:
        column, is_embedding = self.data[name], self._is_embedding(name)

        def read(rows: Positions) -> Array:
            values = column[rows]
            if values.ndim == 4 and not is_embedding:  # pictures
                values = adaptive_avg_pool2d(
                    values.float(), (min(values.shape[2], 28), min(values.shape[3], 28))
                )
            values = values.float().reshape(len(rows), -1)
            return np.asarray(normalize(values) if is_embedding else values)

        return reduced(read, len(column), _WIDTH)

    def _near(self) -> tuple[Array, Positions] | None:
        if self.vectors is None or len(self.vectors) < 2:
            return None
        short = reduced(self.vectors.__getitem__, len(self.vectors), _SEARCH_WIDTH)
        return neighbours(short, _NEIGHBOURS)

    def _urgency(self, group: Positions) -> tuple[bool, bool, int]:
        return not self.is_leak(group), not self.is_conflict(group), int(group[0])
