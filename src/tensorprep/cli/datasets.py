"""The commands `ls`, `show`, `diff` and `report`."""

import json
import textwrap
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal

from tensorprep import api
from tensorprep.cli import options as o
from tensorprep.cli.output import emit
from tensorprep.cli.recipe import as_yaml, save_recipe
from tensorprep.errors import UsageError, counted, some
from tensorprep.flows.explain import history
from tensorprep.flows.explain.diff import diff as diff_versions
from tensorprep.flows.explain.reporting import headlines, make_report
from tensorprep.flows.explain.terminal import headline, print_remarks, print_table, say
from tensorprep.hiding import HIDDEN
from tensorprep.storage.backend.files import atomic_write
from tensorprep.storage.store import Store

_ROWS_SHOWN = 10
_ROW_CHANGES = ("added", "removed", "edited", "renamed", "relabelled", "resplit")
_HASHES = ("weights", "code", "files", "schema", "tokenizer")

Version = Annotated[str | None, typer.Argument(help="A version's id or tag.")]


def ls(store: o.Store = None, as_json: o.Json = False) -> None:
    """List the store's datasets."""
    opened = Store(store)
    found = {"store": str(opened.root), "datasets": history.list_datasets(opened)}
    emit(found, as_json, _print_datasets)


def show(
    dataset: o.Dataset,
    rows: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Print the first N rows instead.")
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write its pipeline file and your steps' code there."),
    ] = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Show a version: its steps, fitted values, sizes, rows left out, pipeline and history."""
    name, _, version = dataset.partition("@")
    found = history.describe(Store(store), name, version)
    if rows:
        from tensorprep.tasks.data.cells import first_rows

        found["first_rows"] = first_rows(api.open(dataset, store=store), rows)
    if save:
        found["saved"] = save_recipe(found, save)
    emit(found, as_json, _print_parts if rows or save else _print_version)


def diff(
    dataset: o.Dataset,
    old: Version = None,
    new: Version = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Compare two versions; by default the latest with the one before it."""
    name, _, first = dataset.partition("@")
    versions = [given.removeprefix(f"{name}@") for given in (first, old, new) if given]
    if len(versions) > 2:
        raise UsageError(f"Name two versions at most: tensorprep diff {name} OLD NEW")
    old, new = [*versions, None, None][:2]
    emit(diff_versions(Store(store), name, old, new), as_json, _print_diff)


def report(
    dataset: o.Dataset,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The .html file. Default: NAME-report.html."),
    ] = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Write an HTML page of duplicates, doubtful labels, outliers, drift and a map of the rows."""
    name, _, version = dataset.partition("@")
    opened, path = Store(store), output or Path(f"{name}-report.html")
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"A report's name ends in .html, and {path} does not.")
    found, page = make_report(opened, name, opened.find_run(name, version))
    with atomic_write(path) as file:
        file.write(page)
    lines = "\n".join([*headlines(found), f"Wrote {path} ({decimal(len(page))})."])
    emit(found | {"path": str(path)}, as_json, lambda console, _: say(console, lines))


def _print_datasets(console: Console, found: dict[str, Any]) -> None:
    if not found["datasets"]:
        say(console, f"There are no datasets in {found['store']}. Make one with `tensorprep run`.")
        return
    rows = [
        (
            d["name"],
            d["version"],
            d["rows"],
            decimal(d["bytes"]),
            d["versions"],
            f"failed {_local(d['failure']['time'])}" if d["failure"] else _local(d["last_run"]),
        )
        for d in found["datasets"]
        if "problem" not in d
    ]
    if rows:
        print_table(console, ["name", "latest", ">rows", ">size", ">versions", "last run"], rows)
    for dataset in found["datasets"]:
        if "problem" in dataset:
            say(console, f"{dataset['name']}: {dataset['problem']}", "yellow")
        if failure := dataset.get("failure"):
            say(console, f"{dataset['name']}: {_failure(failure)}", "red")


def _failure(failure: dict[str, Any]) -> str:
    runs = "The last run" if failure["runs"] == 1 else f"The last {failure['runs']:,} runs"
    return f"{runs} failed ({_local(failure['time'])}): {failure['error']}"


def _print_parts(console: Console, found: dict[str, Any]) -> None:
    say(console, headline(found), "bold")
    for row in (row for rows in found.get("first_rows", {}).values() for row in rows):
        say(console, f"\n{row['id']}", "bold")
        width = max(map(len, row))
        for name, text in (item for item in row.items() if item[0] != "id" and item[1]):
            say(console, f"  {name:{width}}  {' '.join(text.split())}")
    for path in found.get("saved", ()):
        is_whole = HIDDEN not in Path(path).read_text(errors="replace")
        say(
            console,
            f"Wrote {path}" + f". Fill in the secrets that it shows as {HIDDEN}." * (not is_whole),
        )


def _print_version(console: Console, found: dict[str, Any]) -> None:
    say(console, headline(found), "bold")
    if found["failure"]:
        say(console, _failure(found["failure"]), "red")
    say(console, f"Source: {found['source']}")
    if found["classes"]:
        say(console, f"Classes: {some((f'{c} {n:,}' for c, n in found['classes'].items()), 20)}")
    steps = [
        (
            name,
            ", ".join(step["inputs"]) or "source",
            _stored_as(name, step, found),
            decimal(step["bytes"]),
            _settings(step),
        )
        for name, step in found["steps"].items()
    ]
    console.print()
    print_table(console, ["step", "input", "rows", ">size", "settings"], steps)
    for name, step in found["steps"].items():
        if fitted := step["fitted"]:
            values = [
                f"; {part} {some((f'{value:.4g}' for value in fitted[part]), 8)}"
                for part in ("mean", "std")
                if part in fitted
            ]
            say(console, f"{name} is fitted on {counted(fitted['rows'], 'row')}{''.join(values)}")
    print_remarks(console, found)
    if found["settings"]:
        origin = f", from {found['pipeline']}" if found["pipeline"] else ""
        say(console, f"\nIts pipeline{origin}:", "bold")
        say(console, textwrap.indent(as_yaml(found["settings"], _ROWS_SHOWN), "  ").rstrip())
    if found["code"]:
        say(console, f"The code of its steps is in {some(found['code'])}; --save writes that out.")
    if not found["history"]:
        return
    versions = [
        (v["version"], _local(v["created"]), v["rows"], ", ".join(v["tags"]), v["reason"])
        for v in found["history"]
    ]
    console.print()
    print_table(console, ["version", "made", ">rows", "tags", "computed because"], versions)


def _stored_as(name: str, step: dict[str, Any], found: dict[str, Any]) -> str:
    if dropped := found["dropped"].get(name):
        return f"drops {dropped['count']:,}"
    form: str = step["form"] or ("made on reading" if step["kept"] else "not kept")
    form += f" in {step['table']}" if step["table"] not in (None, name) else ""
    return form + (f", {counted(step['epochs'], 'epoch')}" if step["epochs"] else "")


def _settings(step: dict[str, Any]) -> str:
    settings = {"model": step["model"]} | step["params"]
    settings |= settings.pop("arguments", {})
    shown = {name: v for name, v in settings.items() if name not in _HASHES and v is not None}
    return json.dumps(shown, ensure_ascii=False)[1:-1].replace('"', "")


def _print_diff(console: Console, found: dict[str, Any]) -> None:
    say(console, f"{found['name']}: {found['old']} -> {found['new']}", "bold")
    for change in _ROW_CHANGES:
        if rows := found[change]:
            say(
                console,
                f"{counted(len(rows), 'row')} {change.replace('resplit', 'in another split')}:",
            )
        _print_changes(console, rows)
    for column, cells in found["metadata"].items():
        if isinstance(cells, str):
            say(console, f"Metadata {column}: {cells}")
        else:
            say(console, f"{counted(len(cells), 'row')} with another {column}:")
            _print_changes(console, cells)
    for field, ids in found["fields"].items():
        say(console, f"Field {field}: edited in {counted(len(ids), 'row')}")
    for table, change in found["tables"].items():
        say(console, f"Table {table}: {change['added']:,} added, {change['removed']:,} removed")
    for step, change in found["steps"].items():
        say(console, f"Step {step}: {change}")
    if not any(found[change] for change in (*_ROW_CHANGES, "metadata", "tables", "steps")):
        same = found["old"] == found["new"]
        say(console, "No difference." if same else "Only the order of rows or classes differs.")


def _print_changes(console: Console, rows: list[Any]) -> None:
    for row in rows[:_ROWS_SHOWN]:
        if isinstance(row, dict):
            was, now = ("(empty)" if row[side] is None else row[side] for side in ("from", "to"))
            row = f"{row['id']}: {was} -> {now}" if "id" in row else f"{was} -> {now}"
        say(console, f"  {row}")
    if len(rows) > _ROWS_SHOWN:
        say(console, "  ... --json lists them all.")


def _local(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"
