"""The conventions of medical folders: imagesTs is a split, and a case's folder is no class."""

import posixpath
import re
from collections import Counter, defaultdict
from itertools import accumulate

import numpy as np

from tensorprep.storage.format.table import NO_LABEL
from tensorprep.storage.keys import as_keys, content_key
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.layouts import Layout
from tensorprep.tasks.sources.layouts.classes import BY_FOLDERS
from tensorprep.tasks.sources.volumes.pairing import is_role, split_of

# What names a patient anywhere in a path. BraTS' last number counts the visits.
_PATIENT = re.compile(
    r"(?<![a-z])(sub-[a-z\d]+|(sub|subj|subject|case|pat|patient|participant)[\W_]*\d+"
    r"|brats-[a-z]+-\d+)",
    re.IGNORECASE,
)
_CHANNEL = re.compile(r"_0\d{3}(?=\.nii)", re.IGNORECASE)  # as nnU-Net numbers them
_MOST_SCANS = 16  # of one case; a numbered folder with more is a site or a batch


def apply_conventions(layout: Layout, scan: Scan, spec: SourceSpec) -> None:
    """Correct what `read_layout` has made of the paths of a scan's volumes."""
    splits = [*map(split_of, scan.ids)]
    if layout.splits is None and not spec.resplit and len({*splits}) > 1 and None not in splits:
        layout.splits = np.array(splits, np.uint8)
        layout.remarks.splits_from = "the folders' names"
    if layout.remarks.labels_from == BY_FOLDERS and layout.classes and not spec.classes:
        if are_cases := _are_cases(layout, scan):
            scan.notes.append(
                f"Folders such as {layout.classes[0]} are taken for cases, and not for classes. "
                "If they are classes, list them in the source's `classes:`."
            )
        if are_cases or len(layout.classes) == 1 or all(map(is_role, layout.classes)):
            layout.classes, layout.remarks.labels_from = [], ""
            layout.labels = np.full_like(layout.labels, NO_LABEL)
    if layout.groups is None and scan.groups is None and any(cases := _cases(scan, layout.classes)):
        pairs = zip(cases, scan.keys.tolist(), strict=True)
        scan.groups = as_keys(content_key(case.encode()) if case else key for case, key in pairs)


def _cases(scan: Scan, classes: list[str]) -> list[str]:
    """Return what each row's path says of its patient, or "" if it says nothing."""
    folders = [[*accumulate(name.split("/")[:-1], posixpath.join)] for name in scan.ids]
    sizes = Counter(folder for around in folders for folder in around)
    stems = Counter(_CHANNEL.sub("", name) for name in scan.ids)

    def is_case(folder: str) -> bool:
        name, is_small = posixpath.basename(folder), sizes[folder] <= _MOST_SCANS
        is_numbered = any(map(str.isdigit, name)) and name not in classes
        return is_numbered and is_small and sizes[folder] < len(scan.ids)

    def case_of(name: str, around: list[str]) -> str:
        if patient := _PATIENT.search(name):
            return patient[0].casefold()
        stem = _CHANNEL.sub("", name)
        return next(filter(is_case, around), stem if stems[stem] > 1 else "")

    return [*map(case_of, scan.ids, folders)]


def _are_cases(layout: Layout, scan: Scan) -> bool:
    """Whether the folders that would be classes each hold one person's scans."""
    if scan.groups is not None:  # which are the patients
        of_folder = defaultdict[int, set[bytes]](set)
        for label, patient in zip(layout.labels.tolist(), scan.groups.tolist(), strict=True):
            of_folder[label].add(patient)
        return all(len(found) == 1 for found in of_folder.values())
    are_many = len(layout.classes) >= max(Counter(layout.labels.tolist()).values())
    are_numbered = all(any(map(str.isdigit, name)) for name in layout.classes)
    return (are_many and are_numbered) or all(map(_PATIENT.match, layout.classes))
