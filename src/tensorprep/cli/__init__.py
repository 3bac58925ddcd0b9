"""The `tensorprep` command."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from tensorprep.cli.output import fail
from tensorprep.errors import TensorprepError
from tensorprep.flows.server.signals import sigterm_as_interrupt
from tensorprep.version import __version__

_COMMANDS = {
    "pipelines": ("run", "plan", "init"),
    "servers": ("watch", "serve", "ui"),
    "datasets": ("ls", "show", "diff", "report"),
    "searching": ("search",),
    "upkeep": ("tag", "copy", "rm", "verify", "scrub", "gc"),
    "files": ("inspect", "export"),
}


def make_app(arguments: Sequence[str]) -> typer.Typer:
    """Build the app with just the command that the arguments name, since all would take a while."""
    app = typer.Typer(
        callback=_tensorprep,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    homes = {name: module for module, names in _COMMANDS.items() for name in names}
    for name in homes.keys() & arguments[:1] or homes:
        command = getattr(import_module(f"{__name__}.{homes[name]}"), name)
        app.command(short_help=command.__doc__)(command)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorprep {__version__}")
        raise typer.Exit


def _tensorprep(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Cached, incremental preprocessing for PyTorch."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with sigterm_as_interrupt():
            make_app(sys.argv[1:])(prog_name="tensorprep")
    except TensorprepError as error:
        fail(error, as_json="--json" in sys.argv, debug="--debug" in sys.argv)
