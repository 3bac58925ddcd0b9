"""Print a summary for people. Users' text is never read as markup or as terminal codes."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from tensorprep.errors import counted, some
from tensorprep.storage.format.records import Summary

_MAX_REJECTIONS_SHOWN = 10
_CONTROL_CODES = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def make_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    console = Console(stderr=stderr, quiet=quiet, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # a log is better read with whole lines
    return console


def plain(text: object, style: str = "") -> Text:
    return Text(_CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], str(text)), style)


def say(console: Console, text: object, style: str = "") -> None:
    console.print(plain(text, style), soft_wrap=True)


def print_table(
    console: Console, headings: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Print a table. A column whose heading starts with > is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        if heading.startswith(">"):
            table.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold")
    for row in rows:
        cells = ("?" if cell is None else cell for cell in row)
        table.add_row(*(plain(f"{cell:,}" if isinstance(cell, int) else cell) for cell in cells))
    console.print(table)


def headline(summary: Summary) -> str:
    splits = ", ".join(f"{split} {rows:,}" for split, rows in summary["splits"].items())
    classes = len(summary["classes"])
    in_classes = f", {classes:,} {'class' if classes == 1 else 'classes'}" if classes else ""
    name = "@".join(filter(None, [summary["name"], summary["version"]]))
    rows = (
        "a filter decides the rows" if summary["rows"] is None else counted(summary["rows"], "row")
    )
    if whole := summary.get("preview_of"):
        name, rows = f"{summary['name']}@preview", f"{rows} of {whole:,}"
    tables = "".join(f"; {n:,} in {table}" for table, n in summary.get("tables", {}).items() if n)
    return f"{name}: {rows}{splits and f' ({splits})'}{in_classes}{tables}"


def call_lines(summary: Summary) -> Iterator[str]:
    """Yield a sentence for each external step that has made calls, or is going to."""
    for name, step in summary["steps"].items():
        if step.get("calls", 0) is None:
            yield f"{name} will make one call for each of its rows that has no answer."
        elif calls := step.get("calls"):
            verb = "made" if "retried" in step else "will make"
            retries = f" ({step['retried']:,} to try a row again)" if step.get("retried") else ""
            yield f"{name} {verb} {counted(calls, 'call')}{retries}."


def print_summary(console: Console, summary: Summary) -> None:
    steps = summary["steps"].items()
    say(console, headline(summary), "bold")
    if all("seconds" in step for _, step in steps):
        headings = ["step", ">computed", ">reused", ">time", "why"]
        rows = [(n, s["computed"], s["reused"], _time(s["seconds"]), s["reason"]) for n, s in steps]
        print_table(console, headings, rows)
    else:
        headings = ["step", ">to compute", ">reused", "why"]
        print_table(
            console, headings, [(n, s["computed"], s["reused"], s["reason"]) for n, s in steps]
        )
    for line in call_lines(summary):
        say(console, line)
    if checked := [name for name, step in steps if step.get("spot_checked")]:
        say(console, f"A few reused rows of {some(checked)} were computed again, and agree.")
    if (disk := summary.get("disk")) and disk["needed"]:
        free = "" if disk["free"] is None else f"; {decimal(disk['free'])} is free"
        say(console, f"It needs about {decimal(disk['needed'])} in the store{free}.")
    for name, ways in summary.get("disk", {}).get("images", {}).items():
        say(
            console,
            f"The images of {name} take about {decimal(ways['pixels'])} as pixels, or "
            f"{decimal(ways['encoded'])} with `encoded: true`, which decodes each as it is read.",
        )
    print_remarks(console, summary)
    if report := summary.get("report"):
        say(console, "\n".join([*report["headlines"], f"The report is {report['path']}"]))


def print_remarks(console: Console, summary: Summary) -> None:
    for line in [*summary.get("reading", ()), *summary["notes"]]:
        say(console, line)
    if summary["ignored"] and "reading" not in summary:  # an older run has only the count
        say(console, f"Ignored {counted(summary['ignored'], 'hidden or unrelated file')}.")
    if rejected := summary["rejected"]:
        _print_rows(console, f"Rejected {counted(len(rejected), 'row')}:", rejected, "--json")
    for step, dropped in summary.get("dropped", {}).items():
        if count := dropped["count"]:
            title = f"{step} dropped {counted(count, 'row')}:"
            _print_rows(console, title, dropped["rows"], "show --json")
    for warning in summary["warnings"]:
        say(console, f"Warning: {warning}", "yellow")


def _print_rows(console: Console, title: str, rows: list[dict[str, str]], how: str) -> None:
    say(console, title, "yellow")
    for row in rows[:_MAX_REJECTIONS_SHOWN]:
        say(console, f"  {row['id']}: {row['reason']}")
    if len(rows) > _MAX_REJECTIONS_SHOWN:
        say(console, f"  ... {how} lists them all.")


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else f"{seconds / 60:.0f} min"
