"""What a user should hear of how a version differs from the dataset's previous one."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorprep.errors import counted, some
from tensorprep.flows.explain.change import change_of
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.spec.job import IN_CODE, Job
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.backend.scratch import joined, where
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.table import ROOT, SPLITS, Table
from tensorprep.storage.format.version import Version
from tensorprep.storage.joins import contains, find, firsts
from tensorprep.storage.keys import Positions, text_keys
from tensorprep.tasks.sources.base.scan import Scan

_USUAL_LOSS = 0.1


def drift(plan: Plan) -> Iterator[str]:
    job, version, scan = plan.job, plan.version, plan.graph.scan
    if not job.previous or job.previous.version == version.id:
        return
    if maker := _other_maker(job, job.previous):
        yield (
            f"The name '{job.name}' changes hands: {maker} made its latest version so far, and "
            "those settings no longer apply. To keep both, run that again, and this with --name."
        )
    if loss := _loss(plan, _USUAL_LOSS):
        remedy = "If the source is not whole, mend it and run again."
        limit = " `max_removed` makes such a run fail." * (job.pipeline.max_removed is None)
        yield f"{loss} {remedy}{limit}"
    if change := change_of(plan):
        yield from _read_otherwise(scan, job.previous.summary, change.old, version)
        yield from _changed_rows(scan, change.old.rows, change.new, change.shared)


def too_many_removed(plan: Plan) -> str | None:
    limit = plan.job.pipeline.max_removed
    if limit is None or not (loss := _loss(plan, limit)):
        return None
    return (
        f'{loss} That is over `max_removed: {limit:g}`, so "latest" stays. Mend the source, or '
        "raise that setting."
    )


def _loss(plan: Plan, allowed: float) -> str | None:
    job, version = plan.job, plan.version
    if not job.previous or job.previous.version == version.id:
        return None
    before, example = job.previous.summary["rows"], ""
    # Where a row has no name, an edit cannot be told from a removal.
    filtered, change = _filtered(version), change_of(plan)
    before += len(_filtered(change.old)) if change else 0
    gone = before - len(version.rows) - len(filtered)
    are_named = not (plan.graph.scan.ids_are_positions or job.previous.ids_are_positions)
    if change and are_named:
        old = change.old.rows
        if len(changed := where(~contains(version.rows.keys, old.keys))):
            ids = joined([change.new.ids.keys(), text_keys(filtered)])
            if len(lost := changed[~contains(ids, old.ids.take(changed).keys())]):
                gone, example = max(gone, len(lost)), f", such as {old.ids[lost[0]]}"
    if gone <= 0 or gone / before <= allowed:
        return None
    share = f"{gone / before:.0%}"
    return f"{gone:,} of the previous version's {before:,} rows have gone ({share}){example}."


def _filtered(version: Version) -> list[str]:
    """The ids of the source's rows that filters have dropped, and that so have not gone."""
    own = (rows for name, rows in version.dropped.items() if version.columns[name].table == ROOT)
    return [name for rows in own for name, _ in rows]


def _other_maker(job: Job, previous: RunRecord) -> str | None:
    """The pipeline or source that had the name, unless it has only moved."""
    # A record without that entry may come from the file that `init` would write.
    usual = os.path.abspath(f"{job.name}.yaml")
    is_usual = job.maker is None and os.path.exists(usual)
    file = previous.summary.get("pipeline", usual if is_usual else None)
    if file == IN_CODE != job.maker:
        return "a tp.Pipeline"
    if file not in (None, job.maker) and (os.path.exists(file) or job.maker in (None, IN_CODE)):
        return str(file)
    source = previous.source
    is_other = job.maker in (None, IN_CODE) and source != job.source.place
    return source if is_other and (is_url(source) or os.path.exists(source)) else None


def _read_otherwise(
    scan: Scan, summary: dict[str, Any], old: Version, new: Version
) -> Iterator[str]:
    """After an upgrade. What this release does differently, it says in a note or a warning."""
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
    """Each with its content, its split and its kind of label."""
    at = find(old.keys, new.keys)
    is_alike = old.labels.shape[1:] == new.labels.shape[1:] and set(old.classes) <= set(new.classes)
    moved = at.min() < 0 or (new.splits[at] != old.splits)[firsts(old.keys)].any()
    return is_alike and bool(old.classes) == bool(new.classes) and not moved


def _changed_rows(scan: Scan, old: Table, new: Table, shared: int) -> Iterator[str]:
    """Both versions have so many `shared` rows besides."""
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
    is_split_by_content = scan.splits is None and scan.groups is None
    is_rewritten = 2 * (by_content >= 0).sum() + shared < min(len(old), len(new))
    if scan.ids_are_positions and is_split_by_content and is_rewritten:
        yield (
            "Most rows have other values or columns than in the previous version. Splits follow "
            "the content, so old test rows may now be in train. To keep them apart, name an `id:` "
            "or `group:` column, or give the source its own splits."
        )
    if len(moved := np.flatnonzero((before >= 0) & (old.splits[before] != new.splits))):
        row = moved[0]
        yield (
            f"{counted(len(moved), 'row')} moved to another split since the previous version, "
            f"such as {new.ids[row]} ({SPLITS[old.splits[before[row]]]} -> "
            f"{SPLITS[new.splits[row]]})."
        )


def _earlier_positions(old: Table, new: Table, by_content: Positions, *, by_id: bool) -> Positions:
    """Where each row stood before, or -1: by its id, else by its content if that is unique."""
    before = find(new.ids.keys(), old.ids.keys()) if by_id else np.full(len(new), -1)
    repeated = find(np.concatenate([r.keys[~firsts(r.keys)] for r in (old, new)]), old.keys)
    return np.where((before >= 0) | np.isin(by_content, repeated), before, by_content)
