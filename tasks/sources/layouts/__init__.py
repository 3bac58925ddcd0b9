"""Read splits and labels from the paths of files, and from the files beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.format.table import NO_LABEL
from tensorprep.storage.keys import Positions
from tensorprep.storage.meta.table import Meta
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.remarks import Remarks
from tensorprep.tasks.core.samples import sample_keys
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import NO_LABELS, SourceSpec
from tensorprep.tasks.sources.layouts.classes import (
    BY_FOLDERS,
    drop_wrappers,
    find_unlabelled,
    label_by_files,
    label_by_folders,
    warn_of_labels_in_names,
)
from tensorprep.tasks.sources.layouts.label_files import (
    group_views,
    label_by_cls_files,
    label_by_hub_metadata,
    label_by_val_annotations,
)
from tensorprep.tasks.sources.layouts.masks import leave_out_masks
from tensorprep.tasks.sources.layouts.split_lists import split_by_lists
from tensorprep.tasks.sources.layouts.splits import apply_pattern, split_by_files, split_by_folders
from tensorprep.tasks.sources.layouts.stray_splits import doubt_stray_splits
from tensorprep.tasks.sources.layouts.tree import Tree

# Each works on what those before it have left.
LAYOUTS = (
    leave_out_masks,
    split_by_folders,
    split_by_files,
    split_by_lists,
    apply_pattern,
    group_views,
    doubt_stray_splits,
)
LABEL_LAYOUTS = (
    label_by_cls_files,
    find_unlabelled,
    drop_wrappers,
    label_by_folders,
    label_by_files,
    label_by_val_annotations,
    label_by_hub_metadata,
    warn_of_labels_in_names,
)


@dataclass
class Layout:
    """The label, split and group of each file that has a place in the source."""

    used: list[int]  # positions of the files that have a place
    labels: Positions
    classes: list[str]
    splits: NDArray[np.uint8] | None
    groups: list[str] | None
    remarks: Remarks
    captured: Meta | None  # by the pattern

    def take(self, kept: list[int]) -> Self:
        return replace(
            self,
            used=[self.used[at] for at in kept],
            labels=self.labels[kept],
            splits=None if self.splits is None else self.splits[kept],
            groups=self.groups and [self.groups[at] for at in kept],
            captured=self.captured and self.captured.take(np.array(kept, np.int64)),
        )

    def describe(self, scan: Scan, rows: Sequence[int] | int = 1) -> Scan:
        """Give all this to a scan that has so many `rows` from each file that is used."""
        if self.classes or scan.labels is None:
            scan.labels, scan.classes = np.repeat(self.labels, rows), self.classes
        if self.splits is not None:
            scan.splits = np.repeat(self.splits, rows)
        if self.groups is not None:
            scan.groups = np.repeat(sample_keys(self.groups), rows)
        if self.captured:
            scan.meta = self.captured.take(np.arange(len(self.used)).repeat(rows))
        scan.absorb(self.remarks)
        return scan


def read_layout(
    names: Sequence[str],
    source: SourceSpec,
    others: Sequence[File] = (),
    cache: PartCache | None = None,
    *,
    whole_files: bool = True,
) -> Layout:
    """Return what the files' paths say, and the `others` beside them, which may list labels."""
    tree = Tree.of(names, source, others, cache, whole_files=whole_files)
    is_labelled = source.label != NO_LABELS
    for layout in LAYOUTS + LABEL_LAYOUTS * is_labelled:
        layout(tree)
    if not is_labelled:
        tree.labels, tree.labels_from = {}, ""
    _reject_gaps(tree)
    used = [*range(len(names))]
    if sum(len(folder.files) for folder in tree.folders) < len(names):
        kept = set(tree.files())
        used = [at for at, name in enumerate(names) if name in kept]
        names = [names[at] for at in used]
    labels = [*map(tree.labels.get, names)]
    classes = sorted(label for label in set(labels) if label is not None)
    if tree.labels_from != BY_FOLDERS and all(map(_is_number, classes)):
        classes.sort(key=int)  # folders keep the order of torchvision's ImageFolder
    numbers: dict[str | None, int] = {label: number for number, label in enumerate(classes)}
    return Layout(
        used,
        np.fromiter(map((numbers | {None: NO_LABEL}).get, labels), np.int64, len(labels)),
        classes,
        np.array([tree.splits[name] for name in names], np.uint8) if tree.splits else None,
        [tree.groups.get(name, name) for name in names] if tree.groups else None,
        tree,
        tree.captured_of(names),
    )


def folder_splits(paths: Sequence[str], source: SourceSpec) -> tuple[NDArray[np.uint8] | None, str]:
    """Return the splits of files that all lie in split folders, and their origin. "" is no file."""
    split_by_folders(tree := Tree.of(filter(None, paths), source))
    if len(set(tree.splits.values())) < 2 or not tree.splits.keys() >= set(filter(None, paths)):
        return None, ""
    return np.array([tree.splits.get(path, 0) for path in paths], np.uint8), tree.splits_from


def _reject_gaps(tree: Tree) -> None:
    """Take out files without a label. A whole split may go without, but a part of one may not."""
    if not tree.labels or all(map(tree.labels.__contains__, tree.files())):
        return
    labelled = {tree.splits.get(name) for name in tree.files() if name in tree.labels}
    gaps = [n for n in tree.files() if n not in tree.labels and tree.splits.get(n) in labelled]
    reason = f"it has no label in {tree.labels_from}"
    if tree.labels_from == BY_FOLDERS:
        reason = "it is outside the class folders; move it into one, or use `--label none`"
    tree.rejected += [(name, reason) for name in gaps]
    tree.remove(gaps)


def _is_number(name: str) -> bool:
    return name.isdecimal() and len(name) < 20
