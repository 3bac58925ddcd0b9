"""Find the pages in which a plan's version differs from the previous one, and read only those."""

from typing import NamedTuple

import numpy as np

from tensorprep.flows.plan.plan import Plan
from tensorprep.storage.backend.scratch import where
from tensorprep.storage.format.table import ROOT, Table
from tensorprep.storage.format.version import Version
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import Keys


class Change(NamedTuple):
    """The rows of both versions, without the pages that the two have in common."""

    old: Version
    new: Table
    shared: int  # the rows that are in neither


def change_of(plan: Plan) -> Change | None:
    rows, shared = plan.version.rows, _shared_pages(plan)
    if (old := plan.job.previous_version(shared)) is None:
        return None
    if not (shared and plan.paging):
        return Change(old, rows, 0)
    differs = np.zeros(len(rows), bool)
    for page in plan.paging.rows:
        differs[page.rows] = page.name not in shared
    return Change(old, new := rows.take(where(differs)), len(rows) - len(new))


def previous_with(plan: Plan, table: str, basis: str, keys: Keys) -> Version | None:
    """Return the pages of the previous version that may hold these keys, or their rows' ids."""
    if (shared := _shared_pages(plan)) and plan.paging:
        rows = where(contains(keys, plan.version.table(table).bases[basis]))
        rows = rows if table == ROOT else plan.version.ancestors(table, ROOT)[rows]
        ends = np.searchsorted(rows, [page.rows.stop for page in plan.paging.rows])
        pages = zip(plan.paging.rows, np.diff(ends, prepend=0), strict=True)
        shared -= {page.name for page, count in pages if count}
    return plan.job.previous_version(shared)


def _shared_pages(plan: Plan) -> frozenset[str]:
    if not (plan.paging and (previous := plan.job.previous_manifest)):
        return frozenset()
    return frozenset(previous.shared_with([page.name for page in plan.paging.rows]))
