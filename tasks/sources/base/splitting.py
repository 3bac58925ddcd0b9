"""Give a scan's rows their class numbers and splits."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import UsageError, some
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.scratch import by_page
from tensorprep.storage.format.ids import as_ids
from tensorprep.storage.format.labels import Labels, Tags, compacted, tags_of
from tensorprep.storage.format.table import NO_LABEL, TRAIN, VAL, Table
from tensorprep.storage.joins import find, key_order, repeats
from tensorprep.storage.keys import Array, Keys, Positions, combined
from tensorprep.tasks.sources.base.scan import UNSPLIT, Scan
from tensorprep.tasks.sources.base.split_spec import SplitSpec
from tensorprep.tasks.sources.base.strata import draws, leaders_of, ranked, strata


def arrange(scan: Scan, classes: list[str] | None, split: SplitSpec) -> Table:
    """Return the scan's rows as a table, with their class numbers and splits."""
    labels = scratch.filled(len(scan.keys), NO_LABEL) if scan.labels is None else scan.labels
    labels = compacted(labels, scan.classes)
    if classes is not None:
        labels = renumbered(labels, scan.classes, classes)
    classes = scan.classes if classes is None else classes
    splits = _splits(scan, split, strata(labels, classes) if _is_stratified(scan, split) else None)
    bases = {name: part.keys for name, part in scan.by_basis.items()}
    unrevised = {n: f.contents for n, f in scan.by_basis.items() if f.contents is not None}
    ids, keys = as_ids(scan.ids), whole_row_keys(scan)
    return Table(ids, keys, labels, splits, classes, bases, unrevised=unrevised)


def whole_row_keys(scan: Scan) -> Keys:
    """Return a key for each row that covers all of its fields."""
    bases = {name: field.keys for name, field in scan.by_basis.items()}
    if len(bases) == 1 or not len(scan.keys):
        return scan.keys
    return by_page(lambda *parts: combined(parts, [*bases]), *bases.values())


def split_keys(scan: Scan) -> Keys:
    """Return a key for each row. Rows with the same key share a split."""
    if scan.groups is not None:
        return scan.groups
    keys = scan.drawn_by
    return keys if scan.payloads is None else least_among_copies(keys, scan.payloads)


def copy_keys(scan: Scan) -> Keys | None:
    """Return keys that are equal for copies of one sample, whatever their files' metadata.

    Return None for a table's features, in which distinct samples may well agree.
    """
    fields = scan.by_basis.values()
    if not any(field.codec.has_copies for field in fields):
        return None
    keys = [field.keys if field.payloads is None else field.payloads for field in fields]
    return keys[0] if len(keys) == 1 else by_page(lambda *parts: combined(parts), *keys)


def least_among_copies(keys: Keys, copies: Keys) -> Keys:
    """Return the keys, with the least of them for all rows whose `copies` are equal."""
    later, first = repeats(copies)
    if not len(later):
        return keys
    rows = np.union1d(later, first)
    rows, keys = rows[key_order(keys[rows])], keys.copy()
    keys[rows] = keys[rows[leaders_of(copies[rows])]]
    return keys


def _is_stratified(scan: Scan, split: SplitSpec) -> bool:
    if split.stratify and (scan.labels is None or not scan.classes):
        raise UsageError("`stratify` needs class labels, which the source lacks. Remove it.")
    return split.stratify


def _splits(scan: Scan, split: SplitSpec, by_class: Positions | None) -> NDArray[np.uint8]:
    keys, splits = split_keys(scan), scan.splits
    if splits is None:
        splits = _draw(keys, split, by_class)
    elif len(rows := np.flatnonzero(splits == UNSPLIT)):
        given, splits = np.flatnonzero(splits != UNSPLIT), splits.copy()
        splits[rows] = _draw(keys[rows], split, None if by_class is None else by_class[rows])
        copies = copy_keys(scan)
        # A copy of a row in another part, or a row of its group, goes where that one is.
        for ties in (keys, *([] if copies is None else [copies])):
            fellows = find(ties[rows], ties[given])
            splits[rows[fellows >= 0]] = splits[given[fellows[fellows >= 0]]]
    if not split.val_from_train or VAL in splits:
        return splits
    if by_class is None:
        return by_page(partial(_with_val, split), keys, splits)
    splits, train = splits.copy(), np.flatnonzero(splits == TRAIN)
    order = -draws(keys[train], "val from train", split.seed)
    splits[train] = _dealt(keys[train], by_class[train], order, split.val_from_train, 0)
    return splits


def _draw(keys: Keys, split: SplitSpec, by_class: Positions | None) -> NDArray[np.uint8]:
    if by_class is None:
        return by_page(partial(_drawn, split), keys)
    return _dealt(keys, by_class, draws(keys, "split", split.seed), *split.shares)


def _drawn(split: SplitSpec, keys: Keys) -> NDArray[np.uint8]:
    """Draw each row's split from its own key alone, so that growth never moves a row."""
    drawn, (val, test) = draws(keys, "split", split.seed), split.shares
    bounds = [split.train, 1 - test] if val else [1 - test] * 2
    return np.add(drawn >= bounds[0], drawn >= bounds[1], dtype=np.uint8)


def _with_val(split: SplitSpec, keys: Keys, splits: NDArray[np.uint8]) -> NDArray[np.uint8]:
    is_drawn = draws(keys, "val from train", split.seed) < (split.val_from_train or 0)
    return np.where(is_drawn & (splits == TRAIN), np.uint8(VAL), splits)


def _dealt(
    keys: Keys, by_class: Positions, order: Array, val: float, test: float
) -> NDArray[np.uint8]:
    """Cut each class into splits in the order of its draws, so that only rows at a cut move."""
    rank, _, count = ranked(by_class, leaders_of(keys), order)
    # Each split gets one as soon as there are enough: first train, then val, then test.
    held_out = np.minimum(np.maximum(_share(count, val + test), (val > 0) + (test > 0)), count - 1)
    in_test = np.minimum(np.maximum(_share(count, test), test > 0), held_out - (val > 0))
    return np.asarray(np.add(rank >= count - held_out, rank >= count - in_test, dtype=np.uint8))


def _share(count: Positions, share: float) -> Positions:
    return (count * share + 0.5).astype(np.int64)


def with_used_classes(scan: Scan, order: list[str]) -> Scan:
    """Return the scan without the classes that no row has, in that `order` if it has them all."""
    is_annotated = any(field.extents is not None for field in scan.fields.values())
    if scan.labels is None or not scan.classes or is_annotated:  # objects have classes too
        return scan
    tags = tags_of(scan.labels) if scan.labels.ndim > 1 else None
    numbers = np.asarray(scan.labels) if tags is None else tags.numbers
    if not (used := [scan.classes[number] for number in np.unique(numbers) if number >= 0]):
        return scan
    known = {name: at for at, name in enumerate(order)}
    classes = sorted(used, key=known.__getitem__) if known.keys() >= {*used} else used
    places = {name: number for number, name in enumerate(classes)}
    new = np.array([*(places.get(name, NO_LABEL) for name in scan.classes), NO_LABEL])
    if tags is None:
        return replace(scan, classes=classes, labels=by_page(new.__getitem__, numbers))
    tags = replace(tags, unknown=tags.unknown[new[tags.unknown] >= 0])
    return replace(scan, classes=classes, labels=tags.renumbered(new[:-1], len(classes)))


def renumbered(labels: Labels, found: list[str], pinned: list[str]) -> Labels:
    """Return labels of the classes that were `found`, numbered by the `pinned` ones."""
    numbers = {name: number for number, name in enumerate(pinned)}
    if not found:
        raise UsageError("`classes:` is set, but the source has no class labels. Remove it.")
    if unlisted := [name for name in found if name not in numbers]:
        raise UsageError(
            f"The source has classes that `classes:` does not list: {some(unlisted)}. "
            "Add them at the end of that list."
        )
    new = [numbers[name] for name in found]
    if isinstance(labels, Tags):
        return labels.renumbered(new, len(pinned))
    if labels.ndim == 1:
        return by_page(np.array([*new, NO_LABEL]).__getitem__, labels)
    multi_hot = np.zeros((len(labels), len(pinned)), labels.dtype)
    multi_hot[:, new] = labels
    return multi_hot
