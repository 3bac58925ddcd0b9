"""The `tensorprep` command."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from tensorprep.cli import datasets, files, pipelines, servers, upkeep
from tensorprep.cli.output import fail
from tensorprep.errors import TensorprepError
from tensorprep.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    pipelines.run,
    pipelines.plan,
    pipelines.init,
    servers.serve,
    servers.ui,
    datasets.ls,
    datasets.show,
    datasets.diff,
    datasets.tag,
    datasets.report,
    upkeep.verify,
    upkeep.gc,
    files.inspect,
    files.export,
):
    app.command(short_help=command.__doc__)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorprep {__version__}")
        raise typer.Exit


@app.callback()
def _tensorprep(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Cached, incremental preprocessing for PyTorch."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # Importing torch and Prefect makes a million lasting objects, which need no collecting.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="tensorprep")
    except TensorprepError as error:
        fail(error, as_json="--json" in sys.argv)
