"""The commands `verify` and `gc`."""

from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal

from tensorprep.cli import options as o
from tensorprep.cli.output import emit
from tensorprep.errors import counted, some
from tensorprep.flows.cleanup import clean_up, cleanup_lines
from tensorprep.flows.explain.terminal import say
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.gc import DEFAULT_GRACE, DEFAULT_KEEP
from tensorprep.storage.upkeep.verify import verify as verify_store


def verify(store: o.Store = None, as_json: o.Json = False) -> None:
    """Reread the whole store, and name each damaged or missing file."""
    (opened := Store(store)).require_present()
    emit(found := verify_store(opened), as_json, _print_problems)
    raise typer.Exit(0 if found["ok"] else 1)


def gc(
    keep: Annotated[
        int, typer.Option(help="Newest versions to keep of each dataset, besides tagged ones.")
    ] = DEFAULT_KEEP,
    grace: Annotated[
        str, typer.Option(metavar="TIME", help="Younger files stay; such as 0, 30m or 2d.")
    ] = DEFAULT_GRACE,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")] = False,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Drop old versions, merge small artifacts, and remove what nothing needs."""
    done = clean_up(store, keep, grace, dry_run)
    emit(done, as_json, lambda console, _: say(console, "\n".join(cleanup_lines(done))))


def _print_problems(console: Console, found: dict[str, Any]) -> None:
    for problem in found["problems"]:
        say(console, f"{problem['path']}: {problem['problem']}", "yellow")
        say(console, f"  affects {some(problem['versions'], 10) or 'no version'}")
    checked = f"Checked {counted(found['files'], 'file')} ({decimal(found['bytes'])})"
    if found["ok"]:
        say(console, f"{checked}: all are sound.")
    else:
        say(console, f"{checked}: {counted(len(found['problems']), 'problem')}.", "bold")
        say(console, "A run rebuilds the rows that its source still has. gc drops older versions.")
