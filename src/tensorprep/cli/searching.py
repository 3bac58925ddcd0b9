"""The command `search`."""

import json
import os
import sys
from contextlib import redirect_stdout, suppress
from typing import Annotated, Any

import typer
from rich.console import Console

from tensorprep import api
from tensorprep.cli import options as o
from tensorprep.cli.output import emit
from tensorprep.flows.explain.terminal import print_table, say
from tensorprep.tasks.sources.arrays.formats import open_arrays

_METADATA_SHOWN = 4  # columns; --json has all


def search(
    dataset: o.Dataset,
    query: Annotated[
        str, typer.Argument(help="A row's id, a file, a text, or a vector as [1, 2] or in a .npy.")
    ],
    k: Annotated[int, typer.Option("-k", help="How many rows to find.")] = 5,
    column: Annotated[str | None, typer.Option(help="Default: a column of embeddings.")] = None,
    code: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Where `show --save` put your steps.")
    ] = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Find the rows whose vectors are nearest to a query's, by cosine."""
    from tensorprep.tasks.data.cells import Cells, metadata_of
    from tensorprep.tasks.data.nearest import nearest

    opened = api.open(dataset, store=store, code=code)
    with redirect_stdout(sys.stderr):  # users' steps may print
        is_id = opened._rows.ids.position(query) >= 0
        data, column, pairs = nearest(opened, query if is_id else _parsed(query), k, column)
    found = dict(pairs)
    texts = [name for name in data.columns if data[name].dtype is str][:1]
    cells = Cells(data, texts).rows(positions := [*map(data._rows.ids.position, found)])
    rows = [
        {"id": row["id"], "similarity": found[row["id"]], "label": row["label"]}
        | {"split": row["split"]}
        | ({"text": row[texts[0]]} if texts else {})
        | ({"meta": meta} if meta else {})
        for row, meta in zip(cells, metadata_of(data, positions), strict=True)
    ]
    emit(
        {"name": data.name, "version": data.version, "column": column, "rows": rows},
        as_json,
        _print_rows,
    )


def _parsed(query: str) -> Any:
    if query.lower().endswith((".npy", ".pt")) and os.path.isfile(query):
        return open_arrays(query, trust=False)
    with suppress(ValueError):
        if isinstance(given := json.loads(query), list | dict):
            return given
    return query


def _print_rows(console: Console, found: dict[str, Any]) -> None:
    meta = [name for row in found["rows"][:1] for name in row.get("meta", ())][:_METADATA_SHOWN]
    rows = [
        row.get("meta", {}) | row | {"similarity": f"{row['similarity']:.4f}"}
        for row in found["rows"]
    ]
    names = [
        name
        for name in dict.fromkeys(["id", "similarity", "label", "split", *meta, "text"])
        if any(row.get(name) for row in rows)
    ]
    cells = [[" ".join(row[name].split()) for name in names] for row in rows]
    say(console, "The nearest rows of {name}@{version}, by '{column}':".format_map(found), "bold")
    print_table(console, names, cells)
