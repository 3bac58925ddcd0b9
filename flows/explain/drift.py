"""Warn of how a version differs from the dataset's previous one, or say why the run must stop."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import ValidationError

from tensorprep.errors import TransientError, UsageError, counted, some
from tensorprep.flows.explain.change import Change, change_of
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.plan.previous.exclusions import stale_exclusions
from tensorprep.flows.plan.previous.splits import (
    FEW_EDITS,
    draws_by_other_keys,
    leak_by_redrawing,
    may_be_renumbered,
)
from tensorprep.flows.spec.job import IN_CODE, Job
from tensorprep.hiding import with_hidden_arguments
from tensorprep.storage.backend.scratch import joined, picked, where
from tensorprep.storage.format.ids import Ids, as_ids
from tensorprep.storage.format.table import ROOT, SPLITS, Table
from tensorprep.storage.format.version import Version
from tensorprep.storage.joins import contains, find, firsts
from tensorprep.storage.keys import Keys, Positions, text_keys
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.split_spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import whole_row_keys
from tensorprep.tasks.sources.registry import AnySourceSpec
from tensorprep.tasks.sources.scanning import scan_source

_USUAL_LOSS = 0.1
_PLACE = ("path", "url", "database", "data")


def drift(plan: Plan) -> Iterator[str]:
    """Yield the warnings about the differences from the previous version."""
    job, version, scan = plan.job, plan.version, plan.graph.scan
    if not job.previous or job.previous.version == version.id:
        return
    is_other_source = job.maker in (None, IN_CODE) and job.has_left_its_source
    if maker := job.other_maker or (is_other_source and job.previous.source):
        yield (
            f"The name '{job.name}' changes hands: {maker} made its latest version so far, and "
            "those settings no longer apply. To keep both, run that again, and this with --name."
        )
    if loss := _loss(plan, _USUAL_LOSS):
        yield f"{loss} If the source is not whole, mend it and run again."
    if change := change_of(plan):
        yield from _read_otherwise(scan, job.previous.summary, change.old, version)
        yield from _changed_rows(scan, change.old.rows, change.new)


def too_many_removed(plan: Plan) -> str | None:
    limit = plan.job.max_removed
    if not (loss := _loss(plan, limit)):
        return None
    return (
        f'{loss} That is over `max_removed: {limit:g}`, so "latest" stays. Mend the source. If '
        "they are meant to go, run once with --max-removed 1 (in Python, max_removed=1)."
    )


def rows_mixed_up(plan: Plan) -> str | None:
    """Say how an edit of the source has undone an exclusion, or would redraw rows' splits."""
    job, scan, table = plan.job, plan.graph.scan, plan.graph.table
    is_same_file = job.maker not in (None, IN_CODE) and not job.other_maker
    if not job.previous or job.previous.version == plan.version.id:
        return None
    is_same_data = is_same_file or not job.has_left_its_source
    if is_same_data and (problem := stale_exclusions(job, scan, table)):
        return problem
    if not (change := change_of(plan)):
        return None
    # Most runs only add rows, and need not read all of the previous version.
    gone = len(_gone(change, table.keys))
    is_edited = gone > min(FEW_EDITS, job.previous.summary["rows"] // 2)
    may_move = is_edited or draws_by_other_keys(job) or may_be_renumbered(job, scan)
    return leak_by_redrawing(job, scan, table) if may_move else None


def _loss(plan: Plan, allowed: float) -> str | None:
    """Say how many rows have gone, if it is more than the `allowed` share.

    Rows that an edit of the pipeline leaves out do not count as gone.
    """
    job, version, scan = plan.job, plan.version, plan.graph.scan
    if not job.previous or job.previous.version == version.id or job.has_left_its_source:
        return None
    change = change_of(plan)
    before = job.previous.summary["rows"] + (len(_filtered(change.old)) if change else 0)
    old = change.old.rows if change else None
    are_named = not (scan.ids_are_positions or job.previous.ids_are_positions)
    left_out = [*_filtered(version), *_newly_excluded(plan), *_rejected_by_an_edit(plan)]
    lost: Sequence[str] = []
    if change and are_named:
        changed = change.old.rows.ids.take(_gone(change, version.rows.keys))
        lost = _unnamed(changed, change.new.ids, left_out)
    # Where a row has no name, an edit cannot be told from a removal.
    gone = max(before - len(version.rows) - len(left_out), len(lost))
    if gone <= allowed * before or (change and _is_other_data(plan, change)):
        return None
    is_regapped = (
        job.previous_settings.get("split", {}) != (job.pipeline.split or SplitSpec()).as_recorded()
    )
    if unedited := _scan_as_before(job, always=is_regapped and scan.is_split_by_time):
        ids = as_ids(unedited.ids)
        if old and are_named:
            lost = _unnamed(old.ids.take(where(~contains(whole_row_keys(unedited), old.keys))), ids)
        if (gone := min(gone, max(before - len(ids), len(lost)))) <= allowed * before:
            return None
    share, example = f"{gone / before:.0%}", f", such as {lost[0]}" if lost else ""
    return f"{gone:,} of the previous version's {before:,} rows have gone ({share}){example}."


def _gone(change: Change, keys: Keys) -> Positions:
    """Return the change's old rows that lack one of the `keys`, which include its new rows'."""
    old = change.old.rows.keys
    rows = where(~contains(change.new.keys, old))
    return picked(rows, ~contains(keys, picked(old, rows)))


def _unnamed(old: Ids, ids: Ids, others: Sequence[str] = ()) -> Sequence[str]:
    """Return the old ids that are neither among the `ids` nor among the `others`."""
    if not old:
        return []
    return old.take(where(~contains(joined([ids.keys(), text_keys(others)]), old.keys())))


def _newly_excluded(plan: Plan) -> set[str]:
    return {*plan.graph.scan.excluded_rows} - {*plan.job.previous_settings.get("exclude", ())}


def _rejected_by_an_edit(plan: Plan) -> set[str]:
    """Return the ids of the rows that steps have begun to reject, if a step is new or edited."""
    assert plan.job.previous
    previous = plan.job.previous
    known = [with_hidden_arguments(step.settings) for step in previous.steps.values()]
    if all(with_hidden_arguments(node.settings) in known for node in plan.graph.nodes):
        return set()
    by_steps = {*plan.rejected[ROOT]} - {*plan.graph.scan.rejected}
    return {name for name, _ in by_steps} - {row["id"] for row in previous.summary["rejected"]}


def _is_other_data(plan: Plan, change: Change) -> bool:
    """Whether the source is in memory or in a new place, and most of its rows are new."""
    source, previous = plan.job.source, plan.job.previous
    if previous and source.data is None and source.place == previous.source:
        return False
    known = change.shared + contains(change.old.rows.keys, change.new.keys).sum()
    return bool(2 * known < len(plan.version.rows))


def _scan_as_before(job: Job, *, always: bool) -> Scan | None:
    """Scan the source with the latest version's settings. Return None if they are unchanged."""
    if not (settings := job.previous_settings.get("source")):
        return None
    with suppress(ValidationError, UsageError, TransientError):
        here = {} if "parts" in settings else {"path": "."}
        place = {name: getattr(job.source, name) for name in _PLACE if here}
        source = AnySourceSpec.model_validate(settings | here).model_copy(update=place)
        source = _with_passwords(source.located(job.pipeline.path_to), job.source)
        if always or source.model_dump() != job.source.model_dump():
            return scan_source(source, job.store.index, job.pipeline.folder)
    return None


def _with_passwords(recorded: AnySourceSpec, present: AnySourceSpec) -> AnySourceSpec:
    passwords = {origin.database: origin.password for origin in present.origins()}
    for origin in recorded.origins():
        origin.password = passwords.get(origin.database)
    return recorded


def _filtered(version: Version) -> list[str]:
    """Return the ids of the source's rows that filters have dropped."""
    by_filter = (
        rows for name, rows in version.dropped.items() if version.columns[name].table == ROOT
    )
    return [name for rows in by_filter for name, _ in rows]


def _read_otherwise(
    scan: Scan, summary: dict[str, Any], old: Version, new: Version
) -> Iterator[str]:
    """Warn if an older release made the previous version, and read the source differently."""
    if "reading" in summary:
        return
    said = {*summary["notes"], *summary["warnings"]}
    news = [line for line in [*scan.notes, *scan.warnings] if line not in said]
    if mended := sorted({row["id"] for row in summary["rejected"]}.intersection(new.rows.ids)):
        news.append(f"Rows that were rejected can be read: {some(mended)}.")
    elif _holds_all(new.rows, old.rows) and "layout" not in scan.schema:
        return  # an array's layout may have changed without any row's key
    if not news and scan.splits is not None:
        news = [f"Splits come from {scan.splits_from}."]
    if news:
        yield (
            "An older tensorprep made the previous version, and this one reads the source "
            f"otherwise, which changes its rows. What is new: {' '.join(news[:3])}"
        )


def _holds_all(new: Table, old: Table) -> bool:
    """Whether `new` has every row of `old`, with the same content, split and kind of label."""
    at = find(old.keys, new.keys)
    is_alike = old.labels.shape[1:] == new.labels.shape[1:] and set(old.classes) <= set(new.classes)
    moved = at.min() < 0 or (new.splits[at] != old.splits)[firsts(old.keys)].any()
    return is_alike and bool(old.classes) == bool(new.classes) and not moved


def _changed_rows(scan: Scan, old: Table, new: Table) -> Iterator[str]:
    numbers = {name: number for number, name in enumerate(new.classes)}
    shifts = [
        f"{name} {number} -> {numbers[name]}"
        for number, name in enumerate(old.classes)
        if numbers.get(name, number) != number
    ]
    if shifts:
        yield (
            f"Class numbers have shifted since the previous version: {some(shifts)}. "
            "Pin them with the source's `classes:`."
        )
    if not (len(old) and len(new)):
        return
    by_content = find(new.keys, old.keys)
    before = _earlier_positions(old, new, by_content, by_id=not scan.ids_are_positions)
    if len(moved := np.flatnonzero((before >= 0) & (old.splits[before] != new.splits))):
        row = moved[0]
        yield (
            f"{counted(len(moved), 'row')} moved to another split since the previous version, "
            f"such as {new.ids[row]} ({SPLITS[old.splits[before[row]]]} -> "
            f"{SPLITS[new.splits[row]]})."
        )


def _earlier_positions(old: Table, new: Table, by_content: Positions, *, by_id: bool) -> Positions:
    """Return each row's position in `old`, or -1. It is found by id, else by unique content."""
    before = find(new.ids.keys(), old.ids.keys()) if by_id else np.full(len(new), -1)
    repeated = find(np.concatenate([r.keys[~firsts(r.keys)] for r in (old, new)]), old.keys)
    return np.where((before >= 0) | np.isin(by_content, repeated), before, by_content)
