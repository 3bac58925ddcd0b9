"""The commands `tag`, `copy`, `rm`, `verify`, `scrub` and `gc`."""

import sys
from contextlib import redirect_stdout, suppress
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal

from tensorprep.cli import options as o
from tensorprep.cli.output import emit
from tensorprep.errors import CancelledError, UsageError, counted, some
from tensorprep.flows.cleanup import clean_up, cleanup_lines
from tensorprep.flows.explain.terminal import plain, say
from tensorprep.flows.scrub import scrub_store, scrubbed
from tensorprep.storage.format.names import LATEST
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.copying import copy_version
from tensorprep.storage.upkeep.gc import DEFAULT_GRACE, DEFAULT_KEEP
from tensorprep.storage.upkeep.removal import files_of, remove_dataset
from tensorprep.storage.upkeep.verify import verify as verify_store


def tag(
    dataset: o.Dataset,
    tag: Annotated[str, typer.Argument(help="Such as v1; or latest, to go back to that version.")],
    delete: Annotated[bool, typer.Option("--delete", help="Remove the tag.")] = False,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Name a version, which gc then keeps, or make it the latest again."""
    (opened := Store(store)).require_present()
    name, _, version = dataset.partition("@")
    if delete and version:
        raise UsageError(f"Name the dataset alone: tensorprep tag {name} {tag} --delete")
    if delete:
        opened.remove_tag(name, tag)
    tagged = None if delete else opened.set_tag(name, version, tag)
    message = f"{name}@{tag} is {tagged}." if tagged else f"Removed the tag '{tag}' of {name}."
    message += " The next run moves it again." * (tag == LATEST)
    done = {"name": name, "tag": tag, "version": tagged}
    emit(done, as_json, lambda console, _: say(console, message))


def copy(
    dataset: o.Dataset,
    target: Annotated[str, typer.Argument(metavar="STORE", help="A folder or a URL.")],
    name: Annotated[str | None, typer.Option(help="Its name there. Default: the same.")] = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Copy one version to another store, where it becomes the latest."""
    source_name, _, version = dataset.partition("@")
    if not target.strip():
        raise UsageError("Name the folder or the URL of the store to copy to.")
    done = copy_version(Store(store), source_name, version, Store(target), name, scrubbed)
    message = "{name}@{version} is the latest in {store}.".format_map(done)
    message += f" Copied {decimal(done['bytes'])}." if done["files"] else " It had all the rows."
    emit(done, as_json, lambda console, _: say(console, message))


def rm(
    name: Annotated[str, typer.Argument(help="A dataset in the store.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Remove a dataset, with all its versions and tags. gc then frees its rows."""
    if "@" in name:
        raise UsageError(
            "rm takes a whole dataset. For old versions, use `tensorprep gc --keep N`."
        )
    files_of(opened := Store(store), name)
    versions = sorted({run.version for run in opened.runs(name)})
    tags = [tag for tag in opened.tags(name) if tag != LATEST]
    what = f"{name} ({counted(len(versions), 'version')}{f'; tags: {some(tags)}' * bool(tags)})"
    if not (yes or _is_confirmed(f"Remove {what} from {opened.root}?")):
        raise CancelledError("Nothing was removed. To remove without being asked, pass --yes.")
    remove_dataset(opened, name)
    message = f"Removed {what}. `tensorprep gc` frees the rows that no other dataset uses."
    done = {"name": name, "store": str(opened.root), "versions": versions}
    emit(done, as_json, lambda console, _: say(console, message))


def _is_confirmed(question: str) -> bool:
    with suppress(typer.Abort), redirect_stdout(sys.stderr):
        return typer.confirm(plain(question).plain, err=True)
    return False


def verify(store: o.Store = None, as_json: o.Json = False) -> None:
    """Reread the whole store, and name each damaged or missing file."""
    (opened := Store(store)).require_present()
    emit(found := verify_store(opened), as_json, _print_problems)
    raise typer.Exit(0 if found["ok"] else 1)


def scrub(store: o.Store = None, as_json: o.Json = False) -> None:
    """Remove the secrets and the unused code that an earlier release has left in a store."""
    done = scrub_store(Store(store))
    message = "The store holds no such text."
    if done["files"]:
        message = (
            f"Rewrote or removed {counted(len(done['files']), 'file')}. Copies and backups of the "
            "store may still hold that text, so replace any key or password that was in it."
        )
    emit(done, as_json, lambda console, _: say(console, message))


def gc(
    keep: Annotated[
        int, typer.Option(help="Newest versions to keep of each dataset, besides tagged ones.")
    ] = DEFAULT_KEEP,
    grace: Annotated[
        str, typer.Option(metavar="TIME", help="Younger files stay; such as 0, 30m or 2d.")
    ] = DEFAULT_GRACE,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")] = False,
    drop_answers: Annotated[
        bool,
        typer.Option("--drop-answers", help="Also delete paid answers that no kept version uses."),
    ] = False,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Drop old versions, merge small artifacts, and remove what nothing needs."""
    done = clean_up(store, keep, grace, dry_run, drop_answers)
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
