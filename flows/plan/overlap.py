"""Decide which steps' tasks may run at the same time in one process."""

from itertools import product

from tensorprep.tasks.core.node import Node


def may_overlap(one: Node, other: Node) -> bool:
    """Whether no code in a task of either step can disturb that of the other.

    Code that seeds a global generator, or the like, takes turns under one lock. Code that is
    `unlocked` does not, so it must not run beside that, nor beside code that shares its objects.
    """
    return all(_are_apart(*pair) for pair in product(_guarded(one), _guarded(other)))


def _guarded(node: Node) -> list[Node]:
    """Return the steps whose tasks run the user's code in this process, or draw random numbers."""
    if node.needs.parallel:
        return []
    return [inside for inside in node.task_nodes if inside.step.own_code or inside.needs.epochs]


def _are_apart(one: Node, other: Node) -> bool:
    if not (one.needs.unlocked and other.needs.unlocked):
        return one.needs.unlocked == other.needs.unlocked
    if one.needs.external and other.needs.external:  # each is called many times at once anyway
        return True
    assert one.step.own_code and other.step.own_code
    return not one.step.own_code.shares_objects_with(other.step.own_code)
