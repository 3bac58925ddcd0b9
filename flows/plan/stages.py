"""Cut the steps into stages, each of which works on one set of rows.

A filter ends a stage. A fit or a pool starts one, since it stands on the rows that are left by
then. A row that any step rejects leaves its own stage and all later ones, but not the earlier
ones. So what a run gives never depends on which rejections the store happened to know.
"""

from itertools import takewhile

from tensorprep.storage.format.table import ROOT
from tensorprep.tasks.core.node import Node


def stages(nodes: list[Node]) -> list[list[Node]]:
    found: list[list[Node]] = [[]]
    for node in _in_order(nodes):
        if stands_on_all_rows(node):
            found.append([])
        found[-1].append(node)
        if node.needs.rows == "filter":
            found.append([])
    return list(filter(None, found))


def stands_on_all_rows(node: Node) -> bool:
    return node.needs.fit or node.needs.rows == "pool"


def _in_order(nodes: list[Node]) -> list[Node]:
    """As listed, but a step that runs inside others' tasks comes just before the first of those."""
    unfiltered = takewhile(lambda node: node.needs.rows != "filter", nodes)
    # The fits of format 1 leave out what any load rejects.
    order = dict.fromkeys(n for n in unfiltered if not n.inputs and n.needs.field == ROOT)
    for node in nodes:
        if node.keep or node.needs.fit:
            order |= dict.fromkeys(reversed(node.task_nodes))
    return [*order, *(node for node in nodes if node not in order)]
