"""Say why a step has rows to compute, by comparing with the dataset's previous run."""

import json
from itertools import takewhile, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import counted, some
from tensorprep.flows.explain.change import previous_with
from tensorprep.flows.plan.plan import Plan, StepPlan
from tensorprep.hiding import with_hidden_arguments
from tensorprep.storage.backend.scratch import joined, picked
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.table import ROOT
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import as_keys, text_keys
from tensorprep.storage.upkeep.needs import needs_of

_MEANING_OF_DIGESTS = {
    "weights": "the model's weights changed",
    "codec_version": "this tensorprep decodes the rows differently",
    "fp32_stem": "bf16 is now nearer to fp32",
    "tokenizer": "its tokenizer changed",
    "code": "its code changed",
    "files": "a file that it reads changed",
    "generation": "an upgrade changed its values",
}
_PART = "part."


def cause(plan: Plan, step: StepPlan, computed: NDArray[np.bool_]) -> str:
    """Say why the step computes rows. `computed` marks one of each distinct row that it does."""
    job, node, count = plan.job, step.node, int(np.count_nonzero(computed))
    if not count:
        return "cached" if node.keep else "not needed"
    if job.previous is None:
        return "first run" if count == step.distinct else counted(count, "new row")
    steps = job.previous.steps
    alike = (name for name in (node.name, *steps) if name in steps and steps[name].key == node.key)
    name = next(alike, None)
    if name is None:
        return step_change(node.name, {n.name: n.record() for n in node.lineage}, steps)
    return _row_changes(plan, step, name, computed)


def hidden_by(plan: Plan, step: StepPlan) -> str:
    """Say which filters or expansions have to run before the step's rows are known."""
    before = takewhile(lambda other: other is not step, plan.steps.values())
    due = [s.node for s in before if s.node.needs.rows in ("filter", "expand") and not s.is_done]
    tables = {table for node in step.node.lineage for table in node.work.tables}
    names = [node.name for node in due if node.result.table in tables]
    return f"its rows are known after {some(names or ['the steps above'])}"


def step_change(name: str, steps: dict[str, StepRecord], previous: dict[str, StepRecord]) -> str:
    """Say why a step has another key than in the previous run."""
    new, old = steps[name], previous.get(name)
    if old is None or old.kind != new.kind:
        return "new step"
    before, after = _shown_settings(old), _shown_settings(new)
    is_corrected = old.model.get("corrections", {}) != new.model.get("corrections", {})
    if before.get("model") == after.get("model") and is_corrected:
        return "the model is now run as its own library runs it"
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    if changed == ["generation"] and "answers" in new.details:
        return "new answers need a wider type"
    if "model" in changed:
        changed = [name for name in changed if name != "weights"] if "weights" in changed else []
    if "precision" in changed:
        changed = [name for name in changed if name != "fp32_stem"]
    if any(name.startswith(_PART) for name in changed):  # the code's hash covers arguments
        changed = [name for name in changed if name != "code"]
    changes = [
        _MEANING_OF_DIGESTS.get(name) or _change(name, before.get(name), after.get(name))
        for name in changed
    ]
    changes = [change.removeprefix(_PART) for change in changes]
    if changes:
        return ", ".join(changes)
    for now, was in zip_longest(new.references, old.references, fillvalue=""):
        (step, _, output), (old_step, _, old_output) = now.partition("."), was.partition(".")
        if not (now and was) or (steps[step].key, output) != (previous[old_step].key, old_output):
            if now != was:
                return f"input: {', '.join(old.references)} -> {', '.join(new.references)}"
            above = step_change(step, steps, previous)
            return above if above.endswith(")") else f"{step} changed ({above})"
    if new.fit != old.fit:
        is_filter = "rule" in new.details
        return "the rows to compare changed" if is_filter else "refitted on other training rows"
    return "this tensorprep computes the step differently"


def _row_changes(plan: Plan, step: StepPlan, old_name: str, computed: NDArray[np.bool_]) -> str:
    """Say why these rows are missing from a step whose key has not changed."""
    rows, node = step.everything[computed], step.node
    contents = picked(rows.table.bases[node.work.basis], rows.positions)
    if (old := previous_with(plan, node.work.table, node.work.basis, contents)) is None:
        return f"{counted(len(rows), 'row')} not in the store"
    column = old.columns[old_name]
    held = [
        need.keys for need in needs_of(old) if need.column == old_name and need.keys is not None
    ]
    held = held or [old.keys(column) if column.rule is None else as_keys([])]
    was_held = contains(joined(held), picked(step.keys, computed))
    table = old.children.get(node.work.table, old.rows)
    basis = column.basis if node.needs.rows != "expand" else node.work.basis
    is_known = contains(table.bases.get(basis, table.keys), contents)
    # A line number is no identity: after an insertion, every later one names another row.
    are_named = node.work.table == ROOT and not plan.graph.scan.ids_are_positions
    dropped = {name for of_filter in old.dropped.values() for name, _ in of_filter}
    is_late = any(c.rule for c in takewhile(lambda c: c is not column, old.columns.values()))
    is_edited, is_let_in = np.zeros((2, len(rows)), bool)
    if are_named:
        old_ids = joined([old.rows.ids.keys(), text_keys(dropped)])
        is_edited = contains(old_ids, rows.table.ids.take(rows.positions).keys())
    if is_late:
        ids = rows.table.ids.take(rows.positions)
        is_let_in[:] = [not dropped.isdisjoint((n, n.partition("#")[0])) for n in ids]
    was_stored = (column.kept or column.rule) and column.view == node.needs.view
    lost = "{} lost or damaged in the store" if was_stored else "{} not stored before"
    kinds = {
        lost if node.keep else "{} needed below": was_held,
        f"{{}} for epochs: {column.epochs} -> {node.epochs}": is_known
        & (rows.epochs >= max(column.epochs, 1)),
        "{} with another label or split": is_known,
        "{} whose files changed": any(above.is_traced for above in node.aligned)
        & contains(table.keys, picked(rows.table.keys, rows.positions)),
        "{} let in by a filter": is_let_in,
        "edited": is_edited,
        "new": np.ones(len(rows), bool),
    }
    causes, unexplained = [], np.ones(len(rows), bool)
    for phrase, applies in kinds.items():
        if count := int((unexplained & applies).sum()):
            is_adjective = "{}" not in phrase
            causes.append(
                counted(count, f"{phrase} row")
                if is_adjective
                else phrase.format(counted(count, "row"))
            )
        unexplained &= ~applies
    return ", ".join(reversed(causes))


def _shown_settings(step: StepRecord) -> dict[str, Any]:
    shown = with_hidden_arguments(step.settings)  # an earlier release stored them
    for group in ("arguments", "schema"):  # users know their parts, and not these words
        shown |= {_PART + name: value for name, value in shown.pop(group, {}).items()}
    return shown | ({"model": step.model["name"]} if step.model else {})


def _change(name: str, old: Any, new: Any) -> str:
    """Describe a changed setting. Of long values it shows only the parts that differ."""
    if any(_shown(value).endswith("...") for value in (old, new)):
        if isinstance(old, dict) and isinstance(new, dict):
            parts = (part for part in old | new if old.get(part) != new.get(part))
            return ", ".join(_change(part, old.get(part), new.get(part)) for part in parts)
        if isinstance(old, list) and isinstance(new, list):
            gone, come = ([x for x in a if x not in b] for a, b in ((old, new), (new, old)))
            if not gone and not come:
                return f"{name} rearranged"
            old, new = gone or None, come or None
    return f"{name}: {_shown(old)} -> {_shown(new)}"


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = "none" if value is None else text.replace('"', "")
    return text if len(text) <= 70 else f"{text[:67]}..."
