"""The commands `inspect` and `export`, on single tensor files."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.tree import Tree

from tensorprep import api
from tensorprep.cli import options as o
from tensorprep.cli.output import emit
from tensorprep.errors import some
from tensorprep.flows.explain.terminal import plain, say
from tensorprep.storage.tensor_files.inspection import inspect_file

_MAX_LINE = 110


def inspect(
    file: Annotated[Path, typer.Argument(help="Any file made by torch.save.")],
    store: o.UnusedStore = None,
    as_json: o.Json = False,
) -> None:
    """Show a .pt file's tree, shapes, dtypes and metadata, without reading its tensors."""
    emit(inspect_file(file), as_json, _print_file)


def export(
    dataset: o.Dataset,
    out: Annotated[str, typer.Argument(help="The file to write, or a folder to put it in.")],
    column: Annotated[str | None, typer.Option(help="Default: the loaders' column.")] = None,
    target: Annotated[
        str | None, typer.Option(help="Default: the loaders' target. '' gives the labels.")
    ] = None,
    file_format: Annotated[
        str | None,
        typer.Option(
            "--format", help="pt, pt.gz, npz, safetensors or parquet. Default: by OUT, else pt."
        ),
    ] = None,
    epoch: Annotated[int, typer.Option(help="Which copy of an augmented column to write.")] = 0,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Write one column as one file, with its targets, ids, classes and fitted values."""
    from tensorprep.tasks.export import export

    done = export(api.open(dataset, store=store), out, column, file_format, epoch, target)
    targets = f"'{done['target']}'" if done["target"] else "the labels"
    message = f"Wrote {done['path']} ({decimal(done['bytes'])}), with {targets} as its targets."
    emit(done, as_json, lambda console, _: say(console, message))


def _print_file(console: Console, found: dict[str, Any]) -> None:
    tree = Tree(plain(f"{found['path']} ({decimal(found['bytes'])})", "bold"))
    content = found["content"]
    branches = (
        content if isinstance(content, dict) and not _is_tensor(content) else {"content": content}
    )
    for name, value in branches.items():
        _grow(tree, name, value)
    if found["metadata"] is not None:
        _grow(tree, "metadata", found["metadata"])
    console.print(tree)
    if found["needs_code"]:
        say(console, f"Loading it would call: {some(found['needs_code'])}.", "yellow")


def _grow(tree: Tree, name: str, value: Any) -> None:
    line = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    items = list(value.values()) if isinstance(value, dict) else value
    is_nested = isinstance(items, list) and any(isinstance(item, dict) for item in items)
    if _is_tensor(value):
        device = "" if value["device"] == "cpu" else f" on {value['device']}"
        tree.add(plain(f"{name}: {value['dtype']}{value['shape']}{device}"))
    elif is_nested or (isinstance(value, dict) and value):
        branch = tree.add(plain(name))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _grow(branch, str(key), item)
    else:
        tree.add(plain(f"{name}: {line if len(line) <= _MAX_LINE else line[:_MAX_LINE] + '...'}"))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["dtype", "shape", "device"]
