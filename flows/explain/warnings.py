"""Find the reasons to stop a run before its work, and the warnings about a plan that is right."""

from collections.abc import Iterator

import numpy as np

from tensorprep.errors import counted, nearly_the_same, some
from tensorprep.flows.explain.drift import drift, rows_mixed_up, too_many_removed
from tensorprep.flows.plan.exclusion import misspelt_exclusion
from tensorprep.flows.plan.fits import replaces_frozen_fit
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.backend.scratch import picked
from tensorprep.storage.format.table import ROOT, SPLITS, TRAIN, VAL, Table
from tensorprep.storage.joins import repeats
from tensorprep.storage.keys import Keys, Positions
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.settings import quoted
from tensorprep.tasks.sources.base.scan import UNSPLIT, Scan, split_anew
from tensorprep.tasks.sources.base.split_spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import copy_keys
from tensorprep.tasks.sources.base.strata import leaders_of

_MOST_TO_PASTE = 200


def reason_to_fail(plan: Plan) -> str | None:
    """Return the message with which the run must stop, or None if it may go on."""
    by_table = (_too_many_rejected(plan, table) for table in plan.rejected)
    problem = next(filter(None, by_table), None) or _nothing_left(plan)
    if problem or plan.graph.whole is not None:  # a preview publishes nothing
        return problem
    checks = (
        too_many_removed,
        rows_mixed_up,
        _frozen_fit_lost,
        _classes_alike,
        _copies_in_two_groups,
    )
    problem = next(filter(None, (check(plan) for check in checks)), None)
    return problem or misspelt_exclusion(plan.graph.scan)


def _frozen_fit_lost(plan: Plan) -> str | None:
    for node in (step.node for step in plan.steps.values()):
        if replaces_frozen_fit(plan.job, node):
            return (
                f"The frozen fit of '{node.name}' does not belong to its input or settings as they "
                "are now. Undo that change to keep the fit, or run once with --refit to replace it."
            )
    return None


def _classes_alike(plan: Plan) -> str | None:
    classes = plan.version.rows.classes
    words = (name for name in classes if len(name) > 1)  # A and a are two letters
    if plan.job.source.classes is not None or not (alike := nearly_the_same(words)):
        return None
    return (
        f"The classes {alike} may be one. If so, spell them alike. If they are two, give the "
        f"source `classes: {quoted(classes)}`."
    )


def _copies_in_two_groups(plan: Plan) -> str | None:
    """Refuse copies in groups of different splits, which would put a test row's copy into train."""
    scan, rows = plan.graph.scan, plan.version.rows
    may_be_dropped = any(
        s.node.needs.rows == "filter" and not s.is_done for s in plan.steps.values()
    )
    if not scan.is_unsplit.all() or scan.groups is None or may_be_dropped:
        return None
    if (keys := copy_keys(scan)) is None:
        return None
    keys = keys[plan.source_rows]
    if not len((straddling := _straddling(keys, rows))[0]):
        return None
    # Of each sample's copies, those in the most held-out split stay.
    leaders, highest = leaders_of(keys), rows.splits.copy()
    np.maximum.at(highest, leaders, rows.splits)
    spare = rows.ids.at(np.flatnonzero(rows.splits < highest[leaders]))
    remedy = f", or add these to `exclude: {quoted(spare)}`" * (len(spare) <= _MOST_TO_PASTE)
    return (
        f"{rows.ids[straddling[0][0]]} is a copy of {rows.ids[straddling[1][0]]}, but their groups "
        f"lie in different splits ({counted(len(spare), 'row')} in all). Give such copies one "
        f"group, or drop them with a `dedupe` step{remedy}."
    )


def _straddling(keys: Keys, rows: Table) -> tuple[Positions, Positions]:
    """Return the rows in another split than the first row with their key, and those first rows."""
    later, first = repeats(keys)
    differs = rows.splits[later] != rows.splits[first]
    return later[differs], first[differs]


def _nothing_left(plan: Plan) -> str | None:
    version = plan.version
    for table in (name for name in plan.sizes if not len(version.table(name))):
        for name, dropped in reversed(version.dropped.items()):
            if dropped and version.columns[name].table == table:
                row, reason = dropped[0]
                remedy = "Loosen that filter" + ", or raise --limit" * bool(plan.job.options.limit)
                return f"No row is left after '{name}'. For {row}, {reason}. {remedy}."
        return f"The step '{table}' gives no rows at all. Check it, and its input."
    return None


def _too_many_rejected(plan: Plan, table: str) -> str | None:
    if not (rows := plan.rejected[table]):
        return None
    rejected, limit = len(rows), plan.job.pipeline.max_rejected
    whole = plan.graph.whole if len(plan.version.rows) else None  # a sample may be rejected whole
    total = len(whole or plan.graph.table) + len(plan.graph.scan.rejected)
    if table != ROOT:
        if table not in plan.sizes:
            return None
        total = plan.sizes[table]
    if limit is None:
        limit = 0.1 if rejected > 10 else 0.5
    if rejected <= limit * total and rejected < total:
        return None
    examples = "".join(f"\n  {name}: {reason}" for name, reason in rows[:5])
    remedy = "Repair or remove them" + (", or raise `max_rejected`" if rejected < total else "")
    return f"{rejected:,} of {counted(total, 'row')} are rejected. {remedy}:{examples}"


def warnings_of(plan: Plan) -> list[str]:
    """Return a plan's warnings. Those of a preview are about the whole source, not the sample."""
    job, scan, whole = plan.job, plan.graph.scan, plan.graph.whole
    rows = plan.version.rows if whole is None else whole
    warnings = [*scan.warnings, *_splits(job, scan, rows), *_duplicates(plan, rows)]
    warnings += [*_classes(job, rows), *_fields(plan)]
    warnings += [warning for step in plan.steps.values() for warning in _step(step.node)]
    return [*warnings, *(drift(plan) if whole is None else ())]


def _fields(plan: Plan) -> Iterator[str]:
    read = {node.needs.field for node in plan.graph.nodes if not node.inputs}
    for name in (name for name in plan.graph.codecs if name not in read):
        yield f"No step reads the field '{name}'. Add `{name}: {{use: load}}`, or remove it."


def _step(node: Node) -> Iterator[str]:
    if node.step.own_code and (files := node.step.own_code.outdated):
        yield (
            f"The step '{node.name}' runs other code than {some(files)} now holds, so the version "
            "cannot give its code back. If you have edited that file, import it again."
        )


def _splits(job: Job, scan: Scan, rows: Table) -> Iterator[str]:
    given, wanted = scan.splits, job.pipeline.split or SplitSpec()
    is_used = given is None or scan.is_split_by_time or UNSPLIT in given
    shares = [split for split in SPLITS if is_used and getattr(wanted, split)]
    shares += ["val"] * bool(wanted.val_from_train)
    present = rows.split_counts()
    if empty := [split for split in shares if split not in present]:
        yield f"No row falls in {' or '.join(empty)}, so there is no loader for it."
    drawn = [split for split in present if split in shares and not scan.is_split_by_time]
    yield from _classes_left_out(rows, drawn, wanted)
    if given is not None and not is_used and job.pipeline.split:
        if VAL in given or not wanted.val_from_train:
            remedy = "" if VAL in given else " Its `val_from_train` adds a val split."
            yield f"The source has its own splits, so `split:` is not used.{remedy}"
    elif given is None and not job.pipeline.split and job.source.is_held_out_folder:
        yield split_anew(job.source.path.name)


def _duplicates(plan: Plan, rows: Table) -> Iterator[str]:
    """Warn of equal rows in different splits, which the source or its groups have put there."""
    scan, keys = plan.graph.scan, rows.keys
    if scan.splits is None and scan.groups is None:  # then copies draw the same split
        return
    if scan.is_split_by_time and not scan.codec.has_copies:  # a series' values may well recur
        return
    if plan.graph.whole is None and (copies := copy_keys(scan)) is not None:
        keys = picked(copies, plan.source_rows)
    later, first = _straddling(keys, rows)
    if len(later):
        yield (
            f"Duplicates straddle the splits ({counted(len(later), 'row')}), "
            f"such as {rows.ids[later[0]]} and {rows.ids[first[0]]}."
        )


def _classes_left_out(rows: Table, drawn: list[str], wanted: SplitSpec) -> Iterator[str]:
    everywhere, gaps = rows.class_counts(), []
    for split in (split for split in drawn if split != "train"):
        counts = rows.class_counts(SPLITS.index(split))
        if absent := [name for name, count in counts.items() if everywhere[name] and not count]:
            gaps.append(f"{split} has no row of {some(absent)}")
    if gaps:
        remedy = (
            "They have too few rows or groups, or the ones meant for it were rejected or filtered."
            if wanted.stratify
            else "Add `stratify: true` to `split:`."
        )
        yield f"A split lacks classes: {'; '.join(gaps)}. {remedy}"


def _classes(job: Job, rows: Table) -> Iterator[str]:
    classes = rows.classes
    are_numbers = all(name.isdecimal() and len(name) < 20 for name in classes)
    if job.source.classes is None and are_numbers and classes != sorted(classes, key=int):
        yield (
            f"The classes are numbered in text order ({some(classes)}), not by value. "
            "Pin their order with the source's `classes:`."
        )
    if job.source.classes is None and "0" in classes and _is_negative(classes[0]):
        yield (
            f"The label {classes[0]} counts as a class, so the label 0 has the number "
            f"{classes.index('0')}. Pin the order with the source's `classes:`, or leave those "
            "rows out if they have no label."
        )
    in_train = rows.class_counts(TRAIN)
    if absent := [name for name, count in in_train.items() if not count]:
        yield f"These classes have no training rows: {some(absent)}."


def _is_negative(name: str) -> bool:
    return name.startswith("-") and name[1:].isdecimal()
