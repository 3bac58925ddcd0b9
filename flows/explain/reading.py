"""Say in a few lines how a source was understood, so that a wrong guess is seen."""

from collections.abc import Iterator

import numpy as np

from tensorprep.errors import counted, some
from tensorprep.storage.backend.scratch import spans
from tensorprep.storage.format.table import SPLITS, VAL, Table
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.files.listing import suffix_of
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.remarks import UNRELATED
from tensorprep.tasks.sources.base.scan import UNSPLIT, Scan
from tensorprep.tasks.sources.base.split_spec import SplitSpec

_KINDS_SHOWN, _COLUMNS_SHOWN = 6, 20


def reading(
    scan: Scan,
    codecs: dict[str, Codec],
    rows: Table,
    split: SplitSpec | None,
    forms: dict[str, Form],
    *,
    keeps_splits: bool = False,
) -> list[str]:
    """Return the lines that say how the source was read. `forms` has a loaded row's, by basis."""
    kinds = ", ".join(c.description + f" ({name})" * bool(name) for name, c in codecs.items())
    labels = f"Labels come from {scan.labels_from}." if scan.labels_from else ""
    if not rows.classes and all(np.all(rows.labels[p] == -1) for p in spans(len(rows))):
        labels = "There are no labels."
    lines = [" ".join(filter(None, [f"Read as {kinds}.", labels, _splits(scan, split)]))]
    lines[0] += " Rows of the previous version keep theirs." * keeps_splits
    if rows.classes:
        lines.append(f"Classes: {some(rows.classes, 8)}.")
    if scan.meta:
        columns = (f"{name} ({kind})" for name, kind in scan.meta.types.items())
        lines.append(f"Metadata: {some(columns, _COLUMNS_SHOWN)}.")
    if len(rows):
        lines.append(_first_row(rows, forms))
    if passed := list(_passed_over(scan)):
        lines.append(f"Passed over: {some(passed, _KINDS_SHOWN)}.")
    return lines


def _splits(scan: Scan, split: SplitSpec | None) -> str:
    if scan.splits is None:
        is_stratified = bool(split and split.stratify)
        by = (next(iter(scan.by_basis)) or "content") if scan.groups is None else "group"
        return f"Splits are drawn by each row's {by}{', class by class' * is_stratified}."
    origin = f"Splits come from {scan.splits_from}"
    if VAL in scan.splits or UNSPLIT in scan.splits or scan.is_split_by_time:
        return f"{origin}."
    if split and split.val_from_train:
        return f"{origin}; val is drawn from train."
    return f"{origin}; `split: {{val_from_train: 0.1}}` would add val."


def _first_row(rows: Table, forms: dict[str, Form]) -> str:
    form = ", ".join(f"{name} {loaded}".lstrip() for name, loaded in forms.items())
    label = rows.labels[0]
    if not rows.classes:
        told = f"{label:g}" if label.ndim == 0 else f"{label.dtype}{list(label.shape)}"
        told = "" if label.ndim == 0 and label == -1 else told
    else:
        numbers = np.flatnonzero(label > 0) if label.ndim else [label] * bool(label >= 0)
        told = some(rows.classes[number] for number in numbers)
    parts = rows.ids[0][:80], form, told and f"label {told}", f"in {SPLITS[rows.splits[0]]}"
    return f"First row: {'; '.join(filter(None, parts))}."


def _passed_over(scan: Scan) -> Iterator[str]:
    kinds: dict[str, list[str]] = {}
    for kind, names in scan.passed_over.items():
        for name in names:
            suffix = suffix_of(name)[:12] or "no suffix"
            kinds.setdefault(suffix if kind == UNRELATED else kind, []).append(name)
    for kind, names in sorted(kinds.items(), key=lambda item: (-len(item[1]), item[0])):
        example = f", such as {min(names)}" if len(names) > 1 else f": {names[0]}"
        yield f"{counted(len(names), 'file')} ({kind}{example})"
