"""Give a scan's rows their class numbers and splits."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import UsageError, some
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.scratch import by_page
from tensorprep.storage.format.ids import as_ids
from tensorprep.storage.format.table import NO_LABEL, TRAIN, VAL, Table
from tensorprep.storage.keys import Array, Keys, combined, prefixes, scramble
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SplitSpec


def arrange(scan: Scan, classes: list[str] | None, split: SplitSpec) -> Table:
    labels = scratch.filled(len(scan.keys), NO_LABEL) if scan.labels is None else scan.labels
    if classes is not None:
        labels = _renumber(labels, scan.classes, classes)
    keys = next(keys for keys in (scan.groups, scan.contents, scan.keys) if keys is not None)
    splits = by_page(partial(_splits, split), keys) if scan.splits is None else scan.splits
    if split.val_from_train and VAL not in splits:
        splits = by_page(partial(_with_val, split), keys, splits)
    classes = scan.classes if classes is None else classes
    bases = {name: own.keys for name, own in scan.by_basis.items()}
    unrevised = {n: own.contents for n, own in scan.by_basis.items() if own.contents is not None}
    keys = scan.keys
    if len(bases) > 1:
        keys = by_page(lambda *parts: combined(parts, [*bases]), *bases.values())
    return Table(as_ids(scan.ids), keys, labels, splits, classes, bases, unrevised=unrevised)


def _splits(split: SplitSpec, keys: Keys) -> NDArray[np.uint8]:
    """Each row's split depends on that row alone, so that growth never moves one."""
    draws = _draws(keys, "split", split.seed)
    bounds = [split.train, 1 - split.test] if split.val else [1 - split.test] * 2
    return np.add(draws >= bounds[0], draws >= bounds[1], dtype=np.uint8)


def _with_val(split: SplitSpec, keys: Keys, splits: NDArray[np.uint8]) -> NDArray[np.uint8]:
    is_drawn = _draws(keys, "val from train", split.seed) < (split.val_from_train or 0)
    return np.where(is_drawn & (splits == TRAIN), np.uint8(VAL), splits)


def _draws(keys: Keys, *seeds: object) -> Array:
    return (scramble(prefixes(keys), *seeds) >> np.uint64(11)) / 2**53


def _renumber(labels: Array, found: list[str], pinned: list[str]) -> Array:
    numbers = {name: number for number, name in enumerate(pinned)}
    if not found:
        raise UsageError("`classes:` is set, but the source has no class labels. Remove it.")
    if unlisted := [name for name in found if name not in numbers]:
        raise UsageError(
            f"The source has classes that `classes:` does not list: {some(unlisted)}. "
            "Add them at the end of that list."
        )
    renumbered = [numbers[name] for name in found]
    if labels.ndim == 1:
        return by_page(np.array([*renumbered, NO_LABEL]).__getitem__, labels)
    multi_hot = np.zeros((len(labels), len(pinned)), labels.dtype)
    multi_hot[:, renumbered] = labels
    return multi_hot
