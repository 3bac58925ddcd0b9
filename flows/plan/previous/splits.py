"""Keep rows in the splits that they had, or say that an edit would move them."""

from dataclasses import replace

import numpy as np

from tensorprep.errors import UsageError, counted, some
from tensorprep.flows.plan.previous.pairing import Pairing, paired
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.table import SPLITS, TEST, VAL, Table
from tensorprep.storage.joins import find
from tensorprep.storage.keys import Array, Positions
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.split_spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import copy_keys, split_keys

FEW_EDITS = 10  # so many edited rows are corrections, and draw their splits like new ones
_REDRAW = "`keep_splits: false`"


def with_kept_splits(job: Job, scan: Scan, table: Table) -> Table:
    """Under `keep_splits`, give known rows, their copies and their groups the previous splits."""
    if job.keep_splits and scan.is_split_by_time:
        raise UsageError(
            "`keep_splits` is for drawn splits, and these go by time. Remove it; dates for val and "
            "test move no row."
        )
    if not (job.keep_splits and _are_drawn(job, scan) and (pairing := paired(job, scan, table))):
        return table
    if _changed_split_settings(job):
        raise UsageError(
            "`split:` has changed, but `keep_splits: true` holds every row where it is. Undo that "
            f"change, or draw all splits anew with {_REDRAW} (--no-keep-splits) for one run."
        )
    if _is_unrecognised(job, scan, pairing):
        raise UsageError(_unrecognised(pairing))
    rows = _drawn_rows(job, scan, pairing)
    splits, keys = table.splits.copy(), split_keys(scan)
    kept = pairing.old.splits[pairing.before[rows]]
    fellows = find(keys, keys[rows])  # a new row of a known group, or a new copy
    joins = (fellows >= 0) & _may_be_drawn(job, scan)
    splits[joins] = kept[fellows[joins]]
    is_tied = scan.groups is not None or copy_keys(scan) is not None
    if is_tied and len(torn := np.flatnonzero(splits[rows] != kept)):
        row = rows[torn[0]]
        raise UsageError(
            f"{table.ids[row]} and {table.ids[rows[fellows[row]]]} must share a split, but did "
            f"not in the previous version. Exclude one, or draw all splits anew with {_REDRAW}."
        )
    splits[rows] = kept
    return replace(table, splits=splits)


def leak_by_redrawing(job: Job, scan: Scan, table: Table) -> str | None:
    """Say how rows would change their splits, though no setting asks for that."""
    if job.keep_splits is not None or not _are_drawn(job, scan) or _asks_for_other_splits(job):
        return None
    is_rekeyed = draws_by_other_keys(job)
    if (scan.groups is not None and not is_rekeyed) or not (pairing := paired(job, scan, table)):
        return None
    if job.has_left_its_source and not _have_like_columns(pairing):  # it is other data
        return None
    if _is_unrecognised(job, scan, pairing) and not job.has_left_its_source:
        return _unrecognised(pairing)
    old, before, rows = pairing.old, pairing.before, _drawn_rows(job, scan, pairing)
    if not is_rekeyed:
        is_edited, half = old.keys[before[rows]] != table.keys[rows], len(old) // 2
        if may_be_renumbered(job, scan):
            is_edited |= old.splits[before[rows]] != table.splits[rows]
        rows = rows[is_edited]
        if len(rows) <= (min(FEW_EDITS, half) if pairing.new_columns else FEW_EDITS):
            return None
    was = old.splits[before[rows]]
    if not len(moved := np.flatnonzero(was != table.splits[rows])):
        return None
    at = moved[was[moved].argmax()]
    where = "the pipeline" if job.maker else "a pipeline file, or pass --keep-splits to each run"
    return (
        f"{_cause(job, pairing, len(rows))}, so {counted(len(moved), 'row')} would move to another "
        f"split, such as {table.ids[rows[at]]} ({SPLITS[was[at]]} -> "
        f"{SPLITS[table.splits[rows[at]]]}). To move none, put `keep_splits: true` into {where}. "
        f"If these are other rows, or may move, use {_REDRAW} (--no-keep-splits) for one run."
    )


def draws_by_other_keys(job: Job) -> bool:
    """Whether the latest version drew its splits otherwise, so that unedited rows move too."""
    before = job.previous_settings
    return bool(
        before.get("keep_splits") or (before and before["source"].get("id") != job.source.id)
    )


def may_be_renumbered(job: Job, scan: Scan) -> bool:
    """Whether a table's splits follow a counter of its rows, which their keys leave out."""
    split = job.pipeline.split
    is_steady = not ((split and split.stratify) or _changed_split_settings(job))
    return "columns" in scan.schema and scan.draw_keys is not None and is_steady


def _are_drawn(job: Job, scan: Scan) -> bool:
    return scan.splits is None or bool(_may_be_drawn(job, scan).any())


def _may_be_drawn(job: Job, scan: Scan) -> Array:
    """Return a mask of the rows that have no split yet, or of which val is drawn."""
    split = job.pipeline.split
    if scan.splits is not None and split and split.val_from_train and VAL not in scan.splits:
        return np.asarray(scan.splits != TEST)
    return scan.is_unsplit


def _drawn_rows(job: Job, scan: Scan, pairing: Pairing) -> Positions:
    """Return the paired rows whose splits are drawn, and not given by the source."""
    rows = pairing.rows
    if scan.splits is None:
        return rows
    was = pairing.old.splits[pairing.before[rows]]
    return np.asarray(
        rows[_may_be_drawn(job, scan)[rows] & (scan.is_unsplit[rows] | (was != TEST))]
    )


def _changed_split_settings(job: Job) -> set[str]:
    now = (job.pipeline.split or SplitSpec()).as_recorded()
    before = job.previous_settings.get("split", now)
    return {name for name in now | before if now.get(name) != before.get(name)}


def _asks_for_other_splits(job: Job) -> bool:
    """Whether the settings ask for a new draw. Other shares alone do not, as they move few rows."""
    if not (before := job.previous_settings):
        return False
    changed = _changed_split_settings(job)
    are_grouped_alike = all(
        before["source"].get(name) == getattr(job.source, name) for name in ("group", "pattern")
    )
    is_redrawn = {"seed", "stratify"} & changed or (changed and before.get("keep_splits"))
    return bool(is_redrawn) or not are_grouped_alike


def _have_like_columns(pairing: Pairing) -> bool:
    old, new = pairing.old_columns, pairing.new_columns
    return 2 * len({*old} & {*new}) >= min(len(old), len(new)) > 0


def _is_unrecognised(job: Job, scan: Scan, pairing: Pairing) -> bool:
    """Whether the source may hold its old rows with other values, though few are found."""
    fewer = min(len(pairing.old), len(pairing.before))
    # Unrelated texts and arrays in memory share the default name.
    is_same_file = (
        job.source.data is None and job.previous and job.previous.source == job.source.place
    )
    is_alike = (
        _have_like_columns(pairing) if pairing.new_columns else is_same_file or job.keep_splits
    )
    is_by_content = scan.ids_are_positions and scan.groups is None and pairing.old.splits.any()
    return bool(is_alike and is_by_content and fewer > max(2 * len(pairing.rows), FEW_EDITS))


def _unrecognised(pairing: Pairing) -> str:
    return (
        f"Only {len(pairing.rows):,} of the previous version's {len(pairing.old):,} rows can be "
        "recognised. If the others are still there with other values, test rows would move into "
        "train: make that edit in a run of its own, without adding, removing or sorting rows, and "
        f"with `keep_splits: true`. If the rows have been replaced, use {_REDRAW} "
        "(--no-keep-splits)."
    )


def _cause(job: Job, pairing: Pairing, edited: int) -> str:
    old, new = pairing.old_columns, pairing.new_columns
    if job.previous_settings.get("keep_splits"):
        return "The previous version kept its splits, and this run would draw them anew"
    if draws_by_other_keys(job):
        return "Splits follow the source's `id:`, which has changed"
    if old != new:
        names = [name for name in [*new, *old] if (name in old) != (name in new)]
        return f"Splits follow the rows' values, and the columns differ ({some(names) or 'order'})"
    return f"Splits follow the rows' values, which have changed in {counted(edited, 'row')}"
