"""Things about a plan that a user should hear of."""

from collections.abc import Iterator

import numpy as np

from tensorprep.errors import counted, nearly_the_same, some
from tensorprep.flows.explain.drift import drift, too_many_removed
from tensorprep.flows.plan.plan import Plan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.table import ROOT, SPLITS, TRAIN, VAL, Table
from tensorprep.storage.joins import repeats
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.sources.base.scan import Scan, split_anew
from tensorprep.tasks.sources.base.spec import SplitSpec


def reason_to_fail(plan: Plan) -> str | None:
    by_table = (_too_many_rejected(plan, table) for table in plan.rejected)
    problem = next(filter(None, by_table), None) or _nothing_left(plan)
    return problem or (too_many_removed(plan) if plan.graph.whole is None else None)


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
    """Those of a preview are about all of the source."""
    job, scan, whole = plan.job, plan.graph.scan, plan.graph.whole
    rows = plan.version.rows if whole is None else whole
    warnings = [*scan.warnings, *_splits(job, scan, rows), *_classes(job, rows), *_fields(plan)]
    warnings += [warning for step in plan.steps.values() for warning in _step(job, step.node)]
    return [*warnings, *_non_finite(plan), *(drift(plan) if whole is None else ())]


def _fields(plan: Plan) -> Iterator[str]:
    read = {node.needs.field for node in plan.graph.nodes if not node.inputs}
    for name in (name for name in plan.graph.codecs if name not in read):
        yield f"No step reads the field '{name}'. Add `{name}: {{use: load}}`, or remove it."


def _non_finite(plan: Plan) -> Iterator[str]:
    """For the steps that bring some in. A source tells of its own; a table has empty cells."""
    shares: dict[str, float] = {}
    for name, step in plan.steps.items():
        node, bad = step.node, np.flatnonzero(step.non_finite)
        above = max((shares[given.node.name] for given in node.inputs), default=0)
        is_cells = node.step.form.columns is not None
        own = 0 if is_cells else len(bad) / max(len(step.keys), 1)
        shares[name] = own if node.stores_rows else above
        if node.input and own > above:
            yield (
                f"The step '{name}' gives NaN or infinity in {len(bad):,} of "
                f"{counted(len(step.keys), 'row')}, such as {step.everything[bad[:1]].ids()[0]}."
            )


def _step(job: Job, node: Node) -> Iterator[str]:
    if node.step.own_code and (files := node.step.own_code.undeclared_files()):
        yield (
            f"The step '{node.name}' names {some(files)}, where a change would go unnoticed. "
            "List what it reads in `files:`; if it reads none of them, give it a `version:`."
        )
    if node.step.own_code and (files := node.step.own_code.outdated):
        yield (
            f"The step '{node.name}' runs other code than {some(files)} now holds, so the version "
            "cannot give its code back. If you have edited that file, import it again."
        )
    old = job.previous.steps.get(node.name) if job.previous and not job.options.refit else None
    is_frozen = node.fit and node.needs.frozen and not node.needs.model
    if is_frozen and old and old.is_frozen and old.key != node.key:
        yield (
            f"The step '{node.name}' has another fit than before, since its input or settings "
            "have changed. Undo that to get the frozen one back."
        )


def _splits(job: Job, scan: Scan, rows: Table) -> Iterator[str]:
    own, wanted = scan.splits, job.pipeline.split or SplitSpec()
    shares = [split for split in SPLITS if own is None and getattr(wanted, split)]
    shares += ["val"] * bool(wanted.val_from_train)
    present = rows.split_counts()
    if empty := [split for split in shares if split not in present]:
        yield f"No row falls in {' or '.join(empty)}, so there is no loader for it."
    yield from _classes_left_out(rows, [split for split in present if split in shares], wanted)
    if own is not None and job.pipeline.split:
        if VAL in own or not wanted.val_from_train:
            remedy = "" if VAL in own else " Its `val_from_train` adds a val split."
            yield f"The source has its own splits, so `split:` is not used.{remedy}"
    elif own is None and not job.pipeline.split and job.source.is_held_out_folder:
        yield split_anew(job.source.path.name)
    if own is not None or scan.groups is not None:  # else equal rows draw the same split
        later, first = repeats(rows.keys)
        if len(straddling := np.flatnonzero(rows.splits[later] != rows.splits[first])):
            at = straddling[0]
            yield (
                f"Exact duplicates straddle the splits ({counted(len(straddling), 'row')}), "
                f"such as {rows.ids[later[at]]} and {rows.ids[first[at]]}."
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
    if alike := nearly_the_same(classes):
        yield f"{alike} are separate classes. If they are one, spell them alike."
    in_train = rows.class_counts(TRAIN)
    if absent := [name for name, count in in_train.items() if not count]:
        yield f"These classes have no training rows: {some(absent)}."


def _is_negative(name: str) -> bool:
    return name.startswith("-") and name[1:].isdecimal()
