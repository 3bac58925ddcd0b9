"""Notice when an id in `exclude:` no longer names the row that it named."""

import numpy as np

from tensorprep.errors import some
from tensorprep.flows.plan.previous.pairing import Pairing, paired
from tensorprep.flows.spec.job import Job
from tensorprep.storage.format.table import Table
from tensorprep.storage.joins import contains, find
from tensorprep.storage.keys import as_keys
from tensorprep.tasks.core.settings import quoted
from tensorprep.tasks.sources.base.scan import Scan


def stale_exclusions(job: Job, scan: Scan, table: Table) -> str | None:
    """Say which excluded ids have lost their rows since the previous version, and what to write."""
    known: dict[str, str | None] = job.previous_provenance.get("excluded", {})
    if not known and scan.excluded == job.previous_settings.get("exclude"):  # an older record
        known = dict.fromkeys(scan.excluded_rows)
    now = {name: row.key for name, row in scan.excluded_rows.items()}
    changed = [name for name in scan.excluded if name in known and known[name] != now.get(name)]
    if not (changed and (pairing := paired(job, scan, table))):
        return None
    recorded = {name: key for name in changed if (key := known[name])}
    keys = as_keys(map(bytes.fromhex, recorded.values()))
    # The previous version may have had a copy of an excluded row.
    places = np.where(contains(pairing.old.keys, keys), -1, find(keys, table.keys))
    back = {name: table.ids[at] for name, at in zip(recorded, places, strict=True) if at >= 0}
    meant = {*known.values()}
    doubtful = [name for name in changed if name in now and now[name] not in meant]
    shifted = [
        name
        for name in doubtful
        if scan.ids_are_positions and _has_shifted(scan.excluded_rows[name].place, pairing, table)
    ]
    has_gained_ids = job.previous and job.previous.ids_are_positions and not scan.ids_are_positions
    renamed = [name for name in recorded if has_gained_ids and name not in now]
    if not (stale := [*dict.fromkeys([*back, *shifted, *renamed])]):
        return None
    stay = [name for name in scan.excluded if name not in stale or now.get(name, "") in meant]
    lost = [name for name in stale if name not in back and known[name] not in now.values()]
    ids = sorted({*stay, *back.values()})
    remedy = f"Write `exclude: {quoted(ids)}`"
    if lost:
        remedy = f"{remedy}, and add" if ids else "Give it"
        remedy += f" the new ids of the rows that were {some(lost)}, unless they have gone"
    if scan.ids_are_positions and pairing.new_columns:
        remedy += ". With an `id` column, rows keep their ids"
    return f"Rows have moved, so `exclude:` names other rows than it did ({some(stale)}). {remedy}."


def _has_shifted(place: int, pairing: Pairing, table: Table) -> bool:
    """Whether one of the known rows just before and after `place` has another id than it had."""
    rows = pairing.rows
    beside = rows[max((at := int(np.searchsorted(rows, place))) - 1, 0) : at + 1]
    return not len(beside) or table.ids.at(beside) != pairing.old.ids.at(pairing.before[beside])
