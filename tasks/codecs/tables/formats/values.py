"""Make a table of Python values: records, columns or a data frame."""

import datetime
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from tensorprep.errors import UsageError
from tensorprep.tasks.codecs.tables.formats.raw_table import Cells, RawTable, make_table
from tensorprep.tasks.codecs.tables.formats.settings import column_name


def table_of_values(
    name: str, values: Any, lines: Sequence[int] | None = None, texts: Sequence[str] = ()
) -> RawTable:
    """From a list of dicts, a dict of lists, a data frame or a Hugging Face Dataset."""
    if hasattr(values, "with_format"):
        arrow = values.with_format("arrow")[:]
        return table_of_arrow(
            name, arrow.replace_schema_metadata(values.features.arrow_schema.metadata), texts
        )
    if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "items"):
        return table_of_arrow(name, pa.table(values), texts)
    if isinstance(values, list):
        rows = [{column_name(key): value for key, value in row.items()} for row in values]
        titles = dict.fromkeys(key for row in rows for key in row)
        values = {title: [row.get(title) for row in rows] for title in titles}
    columns = [_cells(cells) for _, cells in values.items()]
    if len({len(cells) for cells in columns}) > 1:
        raise UsageError(f"The columns of {name} differ in length. Give each a value for each row.")
    numbers = np.arange(len(columns[0]) if columns else 0) + 1 if lines is None else np.array(lines)
    return make_table(name, list(values), columns, numbers, drop_blank=False, texts=texts)


def _cells(values: Iterable[Any]) -> Cells:
    values = list(values)
    with suppress(ValueError, TypeError, OverflowError):
        cells = pa.array(values, from_pandas=True)
        # Arrow would make floats of large ids that stand beside one.
        if not pa.types.is_floating(cells.type) or not any(isinstance(v, bool) for v in values):
            return cells
    if any(isinstance(value, list) for value in values):
        lists = (v if isinstance(v, list) or v is None else [v] for v in values)
        return pa.array([v and [*map(text_of_value, v)] for v in lists], pa.list_(pa.string()))
    return pa.array([text_of_value(value) for value in values], pa.string())


def text_of_value(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool | Mapping):
        return json.dumps(value, default=str)
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace("nan", "")
    return "" if value is None else str(value).encode(errors="replace").decode()


def table_of_arrow(name: str, arrow: Any, texts: Sequence[str]) -> RawTable:
    lines = np.arange(arrow.num_rows) + 1
    table = make_table(
        name, arrow.column_names, arrow.columns, lines, drop_blank=False, texts=texts
    )
    table.class_names = hub_class_names(arrow.schema)
    return table


def hub_class_names(schema: Any) -> dict[str, list[str]]:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        named = {title: f["names"] for title, f in features.items() if "names" in f}
        return {column_name(title): [*map(str, names)] for title, names in named.items()}
    return {}
