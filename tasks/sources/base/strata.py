"""Rank rows within their classes, keeping groups together: for splits, folds and previews."""

from typing import NamedTuple

import numpy as np

from tensorprep.storage.format.labels import NO_LABEL, Labels, tags_of
from tensorprep.storage.joins import repeats
from tensorprep.storage.keys import Array, Keys, Positions, prefixes, scramble


class Ranks(NamedTuple):
    """The rank of each row's group."""

    within: Positions  # its stratum
    overall: Positions  # stratum after stratum
    groups: Positions  # how many its stratum has


def draws(keys: Keys, *seeds: object) -> Array:
    """Return a number from 0 to 1 for each key, which depends on it and the seeds alone."""
    return (scramble(prefixes(keys), *seeds) >> np.uint64(11)) / 2**53


def leaders_of(keys: Keys) -> Positions:
    """Return the first row that has each row's key."""
    leaders, (later, first) = np.arange(len(keys)), repeats(keys)
    leaders[later] = first
    return leaders


def connected(ties: list[Keys]) -> Positions:
    """Return the first row that each is tied to by an equal key, directly or through others."""
    kinds = [leaders_of(keys) for keys in ties]
    leaders = kinds[0].copy()
    while any((leaders != leaders[firsts]).any() for firsts in kinds):
        for firsts in kinds:
            np.minimum.at(leaders, firsts, leaders.copy())
            leaders = leaders[leaders[firsts]]
    return leaders


def strata(labels: Labels, classes: list[str]) -> Positions:
    """Return each row's rarest class, numbered from the rarest up. Rows without any come last."""
    if not classes:
        return np.zeros(len(labels), np.int64)
    tags = tags_of(labels) if labels.ndim > 1 else None
    numbers = np.asarray(labels) if tags is None else tags.numbers
    counts = np.bincount(numbers - NO_LABEL, minlength=len(classes) + 1)[1:]
    # By powers of two, so that growth seldom changes which of two classes is the rarer.
    rarity = np.lexsort((np.array(classes, object), np.frexp(counts)[1])).argsort()
    ranks = np.asarray(np.append(rarity, len(classes))[numbers])
    if tags is None:
        return ranks
    np.minimum.at(rarest := np.full(len(tags), len(classes)), tags.rows, ranks)
    return rarest


def ranked(strata: Positions, leaders: Positions, *by: Array) -> Ranks:
    """Rank each group `by` its leader's values, within the least stratum of its rows."""
    firsts, group = np.unique(leaders, return_inverse=True)
    np.minimum.at(of_groups := strata[firsts], group, strata)
    overall = np.lexsort((*(values[firsts] for values in reversed(by)), of_groups)).argsort()
    sizes = np.bincount(of_groups)
    within = overall - (sizes.cumsum() - sizes)[of_groups]
    return Ranks(within[group], overall[group], sizes[of_groups][group])
