"""The conventions of medical folders: imagesTs is a split, and a case's folder is no class."""

import re
from collections import Counter, defaultdict

import numpy as np

from tensorprep.storage.format.table import NO_LABEL
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.layouts import Layout
from tensorprep.tasks.sources.layouts.classes import BY_FOLDERS
from tensorprep.tasks.sources.volumes.pairing import is_role, split_of

_CASE = re.compile(r"(sub|subj|subject|case|pat|patient|participant|study|id)[\W_]*\d|sub-", re.I)
_VISIT = re.compile(r"(?<=\d)[-_]\d+$")  # as in BraTS-GLI-00003-001
_MOST_VISITS = 8  # on average; with more, the last number is what tells the patients apart


def apply_conventions(layout: Layout, scan: Scan, spec: SourceSpec) -> None:
    """Correct what `read_layout` has made of the paths of a scan's volumes."""
    splits = [*map(split_of, scan.ids)]
    if layout.splits is None and not spec.resplit and len({*splits}) > 1 and None not in splits:
        layout.splits = np.array(splits, np.uint8)
        layout.remarks.splits_from = "the folders' names"
    cases = [next(filter(_CASE.match, name.split("/")[:-1]), "") for name in scan.ids]
    if layout.remarks.labels_from == BY_FOLDERS and layout.classes and not spec.classes:
        if are_cases := _are_cases(layout, scan):
            cases = [layout.classes[number] for number in layout.labels]
            scan.notes.append(
                f"Folders such as {layout.classes[0]} are taken for cases, and not for classes. "
                "If they are classes, list them in the source's `classes:`."
            )
        if are_cases or len(layout.classes) == 1 or all(map(is_role, layout.classes)):
            layout.classes, layout.remarks.labels_from = [], ""
            layout.labels = np.full_like(layout.labels, NO_LABEL)
    if layout.groups is None and scan.groups is None and all(cases) and len({*cases}) > 1:
        patients = [_VISIT.sub("", case) for case in cases]
        are_visits = len({*cases}) <= _MOST_VISITS * len({*patients}) and len({*patients}) > 1
        layout.groups = patients if are_visits else cases


def _are_cases(layout: Layout, scan: Scan) -> bool:
    """Whether the folders that would be classes each hold one person's scans."""
    if scan.groups is not None:  # which are the patients
        of_folder = defaultdict[int, set[bytes]](set)
        for label, patient in zip(layout.labels.tolist(), scan.groups.tolist(), strict=True):
            of_folder[label].add(patient)
        return all(len(found) == 1 for found in of_folder.values())
    are_many = len(layout.classes) >= max(Counter(layout.labels.tolist()).values())
    are_numbered = all(any(map(str.isdigit, name)) for name in layout.classes)
    return (are_many and are_numbered) or all(map(_CASE.match, layout.classes))
