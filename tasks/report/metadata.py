"""Each column of a version's metadata in a line: how full it is, and what it holds."""

from typing import Any

import pyarrow.compute as pc

from tensorprep.storage.meta.table import Cells
from tensorprep.tasks.data.cells import clipped, in_words
from tensorprep.tasks.data.opened import Opened

_COMMONEST = 6


def summarised(data: Opened) -> list[dict[str, Any]]:
    """Return each column's name, type and number of empty cells, and its values in a few words."""
    return [
        {"name": name, "type": kind, "empty": cells.null_count, "values": _values(cells, kind)}
        for name, kind in data._meta_types.items()
        for cells in [data.meta[name]]
    ]


def _values(cells: Cells, kind: str) -> str:
    while cells.type.num_fields:
        cells = pc.list_flatten(cells)
    counts = pc.value_counts(cells.drop_null())
    if len(counts) > _COMMONEST and kind.endswith(("integer", "number", "date")):
        return "{min} to {max}".format_map(
            {n: in_words(v) for n, v in pc.min_max(cells).as_py().items()}
        )
    commonest = counts.sort("descending", by="counts")[:_COMMONEST].to_pylist()
    told = ", ".join(f"{in_words(each['values'])[:40]} ({each['counts']:,})" for each in commonest)
    return clipped(told) + f" and {len(counts) - _COMMONEST:,} more" * (len(counts) > _COMMONEST)
