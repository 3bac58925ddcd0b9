"""Say why a step has rows to compute, by comparing with the dataset's previous run."""

import json
from typing import Any

import numpy as np

from tensorprep.errors import counted
from tensorprep.flows.plan.planner import StepPlan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.keys import Keys, find, firsts
from tensorprep.tasks.steps.node import Node

_MEANING_OF_DIGESTS = {
    "weights": "the model's weights changed",
    "code": "its code changed",
    "files": "a file that it reads changed",
}
_ARGUMENT = "arguments."


def cause(job: Job, step: StepPlan, computed: Keys) -> str:
    node = step.node
    if not len(computed):
        return "cached" if node.keep else "not needed"
    if job.previous is None:
        return "first run" if len(computed) == step.distinct else counted(len(computed), "new row")
    steps = job.previous.steps
    name = next((name for name, old in steps.items() if old["key"] == node.key), None)
    if name is None:
        return step_change(node, steps)
    return _row_changes(job, step, name, computed)


def step_change(node: Node, previous: dict[str, Any]) -> str:
    """Why a step's key is none of the previous run's."""
    if node.name not in previous or previous[node.name]["kind"] != node.kind:
        return "new step"
    old = Node.from_record(node.name, previous)
    before, after = _shown_params(old), _shown_params(node)
    if before.get("model") == after.get("model") and _corrections(old) != _corrections(node):
        return "the model is now run as its own library runs it"
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    if "model" in changed:
        changed = [name for name in changed if name != "weights"] if "weights" in changed else []
    if any(name.startswith(_ARGUMENT) for name in changed):  # those are in the code's hash too
        changed = [name for name in changed if name != "code"]
    changes = [
        _MEANING_OF_DIGESTS.get(name) or _change(name, before.get(name), after.get(name))
        for name in changed
    ]
    changes = [change.removeprefix(_ARGUMENT) for change in changes]
    if changes:
        return ", ".join(changes)
    if node.parent and old.parent and node.parent.key != previous[old.parent.name]["key"]:
        if node.parent.name != old.parent.name:
            return f"input: {old.parent.name} -> {node.parent.name}"
        above = step_change(node.parent, previous)
        return above if above.endswith(")") else f"{node.parent.name} changed ({above})"
    if node.fit != old.fit:
        return "refitted on other training rows"
    return "this tensorprep computes the step differently"


def _row_changes(job: Job, step: StepPlan, old_name: str, computed: Keys) -> str:
    old = job.previous_version
    if old is None:
        return f"{counted(len(computed), 'row')} not in the store"
    column, node = old.columns[old_name], step.node
    chosen = np.flatnonzero((find(step.keys, computed) >= 0) & firsts(step.keys))
    work = step.everything[chosen]
    was_held = find(step.keys[chosen], old.keys(column)) >= 0
    is_known = find(work.source.keys[work.rows], old.rows.keys) >= 0
    # A line number is no identity: after an insertion, every later one names another row.
    old_ids = set() if job.scan().ids_are_positions else set(old.rows.ids)
    was_stored = column.kept and column.view == node.view
    lost = "{} lost or damaged in the store" if was_stored else "{} not stored before"
    kinds = {
        lost if node.keep else "{} needed below": was_held,
        f"{{}} for epochs: {column.epochs} -> {node.epochs}": is_known
        & (work.epochs >= max(column.epochs, 1)),
        "{} with another label or split": is_known,
        "edited": np.array([name in old_ids for name in work.ids()], bool),
        "new": np.ones(len(work), bool),
    }
    causes, unexplained = [], np.ones(len(work), bool)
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


def _corrections(node: Node) -> dict[str, Any]:
    return dict(node.extras.get("card", {}).get("corrections", {}))


def _shown_params(node: Node) -> dict[str, Any]:
    card = node.extras.get("card")
    params = dict(node.params)
    params |= {_ARGUMENT + name: value for name, value in params.pop("arguments", {}).items()}
    return params | ({"model": card["name"]} if card else {})


def _change(name: str, old: Any, new: Any) -> str:
    """Of long values only what differs, which the cut might hide."""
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
