"""Linear models on the vectors: how well they predict the labels, and which labels they doubt."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

from tensorprep.storage.format.table import NO_LABEL, Table
from tensorprep.storage.keys import Array, Positions, prefixes, scramble

FOLDS = 5
_MOST_TRAINING_ROWS = 20_000
_LEAST_ROWS = 2 * FOLDS
_FAR = 4  # typical errors
_SHUFFLES = 499
_LEAST_NEW_ROWS, _LEAST_SHIFT = 5, 0.1


@dataclass(frozen=True)
class Probe:
    metric: str
    score: float
    suspects: Positions  # likeliest first
    guesses: Array  # for every row


def probe(vectors: Array, rows: Table) -> Probe | None:
    """Cross-validate a linear model on the vectors, or return None if the labels allow none.

    Each row is judged by a model that was fitted without it and its exact copies.
    """
    is_numeric = rows.labels.dtype.kind == "f"
    if rows.labels.ndim > 1 or not (rows.classes or is_numeric):
        return None
    labels = np.asarray(rows.labels)
    labelled = np.flatnonzero(np.isfinite(labels) & (labels != NO_LABEL))
    draws = scramble(prefixes(rows.keys[labelled]), "folds")
    guesses, doubts = np.zeros_like(labels), np.zeros(len(labels))
    for fold in range(FOLDS):
        is_held = draws % np.uint64(FOLDS) == fold
        train = labelled[~is_held][np.argsort(draws[~is_held])[:_MOST_TRAINING_ROWS]]
        kinds = len(np.unique(labels[train]))
        if len(train) < _LEAST_ROWS or kinds < 2 or (kinds >= len(train) and not is_numeric):
            return None
        judge = _regress if is_numeric else _classify
        if len(held := labelled[is_held]):
            guesses[held], doubts[held] = judge(
                vectors[train], labels[train], vectors[held], labels[held]
            )
    truth, guessed = labels[labelled], guesses[labelled]
    least = _FAR * float(np.median(doubts[labelled])) / 0.6745 if is_numeric else 0
    suspects = np.argsort(-doubts, kind="stable")[: int((doubts > least).sum())]
    if is_numeric:
        return Probe(
            "R²", float(1 - np.mean((truth - guessed) ** 2) / truth.var()), suspects, guesses
        )
    return Probe("accuracy", float(np.mean(truth == guessed)), suspects, guesses)


def drift(vectors: Array, is_new: Array) -> dict[str, Any] | None:
    """Measure how far the new rows' centre lies from the old rows', compared with chance."""
    draws = np.random.default_rng(0)
    new, old = (vectors[draws.permutation(np.flatnonzero(m))[:2000]] for m in (is_new, ~is_new))
    if min(len(new), len(old)) < _LEAST_NEW_ROWS:
        return None
    both = np.concatenate([new, old])
    weights = np.repeat([1 / len(new), -1 / len(old)], [len(new), len(old)])
    shuffled = draws.permuted(np.tile(weights, (_SHUFFLES, 1)), axis=1)
    found, by_chance = np.square(weights @ both).sum(), np.square(shuffled @ both).sum(1)
    shift = float(np.sqrt(max(found - by_chance.mean(), 0) / max(old.var(0).sum(), 1e-12)))
    chance = float((1 + (by_chance >= found).sum()) / (1 + _SHUFFLES))
    drifts = chance <= 0.01 and shift >= _LEAST_SHIFT
    return {"new_rows": int(is_new.sum()), "shift": shift, "p": chance, "drifts": drifts}


def _classify(train: Array, known: Array, held: Array, labels: Array) -> tuple[Array, Array]:
    """Return each held row's likeliest class, and how far that leads the row's given label."""
    with warnings.catch_warnings(action="ignore"):  # of classes with one row
        model = LinearDiscriminantAnalysis("lsqr", shrinkage=0.3).fit(train, known)
    scores = model.decision_function(held)
    scores = np.stack([np.zeros_like(scores), scores], 1) if scores.ndim == 1 else scores
    given = np.searchsorted(model.classes_, labels).clip(max=len(model.classes_) - 1)
    lead = scores.max(1) - scores[np.arange(len(held)), given]
    return model.classes_[scores.argmax(1)], np.where(model.classes_[given] == labels, lead, 0)


def _regress(train: Array, known: Array, held: Array, labels: Array) -> tuple[Array, Array]:
    guesses = Ridge().fit(train, known).predict(held)
    return guesses, np.abs(guesses - labels)
