"""Some rows of a version as a table in a notebook, with a picture or a few words for each step."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tensorprep.errors import counted
from tensorprep.tasks.data.cells import Cells, tables_of
from tensorprep.tasks.data.opened import Opened
from tensorprep.tasks.data.pictures import column_painters, data_url

_ROWS, _PREVIEW_ROWS, _SIDE = 8, 24, 96


def as_html(data: Opened) -> str:
    template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template)
    return page.render(
        tables=[_table(name, table) for name, table in tables_of(data).items()], side=_SIDE
    )


def _table(name: str, data: Opened) -> dict[str, Any]:
    count = min(_PREVIEW_ROWS if data._run.is_preview and not name else _ROWS, len(data))
    last = count - 1 if data._store.catalog.is_remote else len(data) - 1  # downloads are dear
    positions, painters = np.linspace(0, last, count).astype(int).tolist(), column_painters(data)
    splits = ", ".join(f"{split} {rows:,}" for split, rows in data._rows.split_counts().items())
    shown = f"; {count} are shown" * (count < len(data))
    rows = [
        [(text, n in painters and data_url(painters[n](row, _SIDE))) for n, text in cells.items()]
        for row, cells in zip(positions, Cells(data, data.columns).rows(positions), strict=True)
    ]
    return {
        "title": name or data._title,
        "about": f"{counted(len(data), 'row')} ({splits}){shown}",
        "headings": ["id", "label", "split", *data.columns],
        "rows": rows,
    }
