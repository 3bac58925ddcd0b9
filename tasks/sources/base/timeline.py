"""Split rows by their time: train is the past, and val and test follow it."""

import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from tensorprep.errors import UsageError, counted
from tensorprep.storage.format.table import SPLITS, TRAIN, VAL
from tensorprep.storage.keys import Array
from tensorprep.tasks.core.settings import seconds_in
from tensorprep.tasks.sources.base.scan import UNSPLIT, Scan
from tensorprep.tasks.sources.base.split_spec import NOT_BY_TIME, SplitSpec

_EPOCH, _DAY = datetime(1970, 1, 1, tzinfo=UTC), 86_400


def split_by_time(scan: Scan, split: SplitSpec) -> Scan:
    """Return the scan with splits by time, if it has times, and without the rows in the gaps.

    The source's own splits stay, unless the settings name a column, a date or a gap.
    """
    if split.asks_for_time and (scan.times is None or np.isnan(scan.times).any()):
        raise UsageError("`split:` goes by time. Name the rows' column of dates in its `by:`.")
    if (times := scan.times) is None or split.by == NOT_BY_TIME:
        return scan
    are_numbers = bool(scan.meta and scan.meta.types.get(scan.time_from, "date") != "date")
    if are_numbers and split.starts:
        raise UsageError(f"'{scan.time_from}' has numbers, and no dates. Give `split:` shares.")
    shown = "{:.15g}".format if are_numbers else _date
    is_free = (scan.is_unsplit | split.asks_for_time) & ~np.isnan(times)
    splits = np.full(len(times), UNSPLIT, np.uint8) if scan.splits is None else scan.splits.copy()
    starts = _starts(times[is_free], split) if is_free.any() else {}
    splits[is_free] = TRAIN
    for name, start in starts.items():
        splits[is_free & (times >= start)] = SPLITS.index(name)
    is_train = (splits == TRAIN) & ~np.isnan(times)
    if split.val_from_train and VAL not in splits and is_train.any():
        starts = {"val": _start_of_last(times[is_train], split.val_from_train)} | starts
        splits[is_train & (times >= starts["val"])] = VAL
    if not (starts or is_free.any()):
        return scan
    if split.stratify:
        raise UsageError("A split by time cannot be stratified. Remove that, or set `by: none`.")
    if "m" in (split.gap or "") and not np.nansum(times % _DAY):
        raise UsageError(
            f"`gap: {split.gap}` counts minutes, but the rows have days. A month is 30d."
        )
    gap, is_left = seconds_in(split.gap or "0") or 0, np.ones(len(times), bool)
    for start in (start for start in starts.values() if start < math.inf and gap):
        is_left &= ~((start - gap <= times) & (times < start))
    if not np.isin(splits[is_left], [TRAIN, UNSPLIT]).any():
        first, last = shown(np.nanmin(times)), shown(np.nanmax(times))
        raise UsageError(
            f"No row is left for train: '{scan.time_from}' runs from {first} to {last}. Move val "
            "and test later, shorten the `gap`, or draw the splits with `split: {by: none}`."
        )
    told = [f"{name} from {shown(start)}" for name, start in starts.items() if start < math.inf]
    origin = f"the time in '{scan.time_from}'" + f" ({', '.join(told)})" * bool(told)
    if not is_free.all():
        origin = f"{scan.splits_from}, and {origin}"
    scan = replace(scan, splits=splits, splits_from=origin, is_split_by_time=True)
    if not (dropped := int((~is_left).sum())):
        return scan
    notes = [*scan.notes, f"The gap of {split.gap} dropped {counted(dropped, 'row')}."]
    return replace(
        scan.take(np.flatnonzero(is_left)), notes=notes, filtered=scan.filtered + dropped
    )


def _starts(times: Array, split: SplitSpec) -> dict[str, float]:
    """Return the times at which val and test start."""
    val, test = split.shares
    shares = {"val": val and val + test, "test": test}
    return split.starts or {n: _start_of_last(times, share) for n, share in shares.items() if share}


def _start_of_last(times: Array, share: float) -> float:
    """Return the time from which about that share of the rows lies. Equal times stay together."""
    moments, counts = np.unique(times, return_counts=True)
    later = np.append(len(times) - counts.cumsum() + counts, 0)
    nearest = np.abs(later - share * len(times))[1:].argmin() + 1  # the first is for train
    return float(np.append(moments, math.inf)[nearest])


def _date(seconds: float) -> str:
    moment = (_EPOCH + timedelta(seconds=seconds)).replace(tzinfo=None)
    return moment.isoformat(" ").removesuffix(" 00:00:00")
