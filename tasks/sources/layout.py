"""Read splits and classes from the folders that files are in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.keys import Positions
from tensorprep.storage.version import NO_LABEL, SPLITS, TRAIN
from tensorprep.tasks.sources.scan import Rejection

SPLIT_OF_WORD = {
    word: SPLITS.index(split)
    for split, words in {
        "train": ("train", "training"),
        "val": ("val", "valid", "validation", "dev"),
        "test": ("test", "testing", "t10k"),
    }.items()
    for word in words
}


@dataclass
class Layout:
    used: list[int]  # positions of the files that have a place
    labels: Positions
    classes: list[str]
    splits: NDArray[np.uint8] | None
    rejected: list[Rejection] = field(default_factory=list)


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def split_in_name(name: str) -> int | None:
    """The split that a key or a data file is named after, such as x_train or test.csv."""
    splits = {SPLIT_OF_WORD[word] for word in words_of(name) if word in SPLIT_OF_WORD}
    return splits.pop() if len(splits) == 1 else None


def read_layout(ids: Sequence[str], *, labelled: bool) -> Layout:
    folders = [name.rpartition("/")[0] for name in ids]
    parts = {folder: folder.split("/") if folder else [] for folder in set(folders)}
    has_splits = _has_split_folders(list(parts.values()))
    places: dict[str, tuple[int | None, str | None]] = {}
    for folder, names in parts.items():
        split = SPLIT_OF_WORD.get(names[0].lower() if names else "") if has_splits else TRAIN
        below = names[1:] if has_splits else names
        places[folder] = (split, below[0] if below and labelled else None)
    splits_with_classes = {split for split, label in places.values() if label is not None}

    problems = {}
    for folder, (split, label) in places.items():
        if split is None:
            problems[folder] = "it is outside the train, val and test folders"
        elif label is None and split in splits_with_classes:
            problems[folder] = (
                "it is outside the class folders; move it into one, or use `--label none`"
            )
    classes = sorted({label for split, label in places.values() if label and split is not None})
    numbers: dict[str | None, int] = {label: number for number, label in enumerate(classes)}
    used = [at for at, folder in enumerate(folders) if folder not in problems]
    placed = [places[folders[at]] for at in used]
    return Layout(
        used,
        np.array([numbers.get(label, NO_LABEL) for _, label in placed], np.int64),
        classes,
        np.array([split for split, _ in placed], np.uint8) if has_splits else None,
        [(name, problems[f]) for name, f in zip(ids, folders, strict=True) if f in problems],
    )


def _has_split_folders(folders: list[list[str]]) -> bool:
    # `train` beside `car` and `bus` is a class; beside `val` or `test`, or alone, it is a split.
    splits = {SPLIT_OF_WORD.get(names[0].lower()) for names in folders if names}
    return TRAIN in splits and (None not in splits or len(splits - {None}) > 1)
