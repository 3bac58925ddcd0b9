"""Print results and errors. Stdout carries a command's result, and nothing else."""

import json
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from rich.console import Console

from tensorprep.errors import TensorprepError
from tensorprep.flows.explain.terminal import make_console, say
from tensorprep.tasks.core.runtime.tracebacks import own_traceback


def emit(result: Any, as_json: bool, render: Callable[[Console, Any], None]) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        render(make_console(), result)


def print_error(error: TensorprepError, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"error": str(error)}))
    say(make_console(stderr=True), f"Error: {error}", "red")


def fail(error: TensorprepError, *, as_json: bool, debug: bool) -> NoReturn:
    console, users_part = make_console(stderr=True), own_traceback(error)
    if debug and (users_part or error.__cause__):
        say(console, users_part or "".join(traceback.format_exception(error.__cause__)).rstrip())
    print_error(error, as_json=as_json)
    if users_part and not debug:
        say(console, "`tensorprep run --debug` shows the traceback.")
    sys.exit(error.exit_code)
