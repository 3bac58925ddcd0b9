"""A run's summary for the Prefect UI: a page, and lines for the log."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence

from slugify import slugify

from tensorprep.errors import counted
from tensorprep.flows.explain.terminal import call_lines, headline, plain
from tensorprep.storage.format.records import Summary

_MAX_TABLE_ROWS = 50
_SURELY_NOT_MARKUP = re.compile(r"[^\W_]([^\W_]|[ ,;()'-]|: |\. |\.$| -> )*")


def summary_markdown(summary: Summary, opening: str) -> str:
    splits = ", ".join(f"{split} {rows:,}" for split, rows in summary["splits"].items())
    version = "preview" if "preview_of" in summary else summary["version"]
    steps = [
        (name, step["computed"], step["reused"], f"{step['seconds']:.1f} s", step["reason"])
        for name, step in summary["steps"].items()
    ]
    parts = [
        f"## {literal(summary['name'])}",
        f"Version `{version}` has **{counted(summary['rows'], 'row')}**: {splits}.",
        summary["pipeline"] and f"Its pipeline is {literal(summary['pipeline'])}",
        opening,
        _table(["Step", "Computed", "Reused", "Time", "Why"], steps),
        *map(literal, call_lines(summary)),
        *(f"**Warning:** {literal(warning)}" for warning in summary["warnings"]),
        "### How the source was read",
        "\n".join(f"- {literal(line)}" for line in [*summary["reading"], *summary["notes"]]),
    ]
    if report := summary.get("report"):
        findings = "\n".join(f"- {literal(line)}" for line in report["headlines"])
        parts += ["### Findings", findings, f"The whole report is {literal(report['path'])}"]
    if rejected := summary["rejected"]:
        rows = [(row["id"], row["reason"]) for row in rejected]
        parts += [f"### Rejected: {counted(len(rows), 'row')}", _table(["Row", "Reason"], rows)]
    for step, dropped in summary["dropped"].items():
        if count := dropped["count"]:
            rows = [(row["id"], row["reason"]) for row in dropped["rows"]]
            parts.append(f"### Dropped by {literal(step)}: {counted(count, 'row')}")
            parts.append(_table(["Row", "Reason"], rows, count))
    if summary["tables"]:
        parts += ["### Tables", _table(["Table", "Rows"], summary["tables"].items())]
    if summary["classes"]:
        parts += ["### Classes", _table(["Class", "Rows"], summary["classes"].items())]
    call = "tp.open({name!r}, store={store!r}, version={version!r})".format_map(
        summary | {"version": version}
    )
    return "\n\n".join(filter(None, [*parts, f"Open it with {literal(call)}"]))


def summary_key(summary: Summary) -> str:
    return slugify(f"{summary['name']} {'preview' if 'preview_of' in summary else 'summary'}")


def log_lines(summary: Summary) -> Iterator[tuple[int, str]]:
    """Yield the summary as lines for the flow run's log, each after its level."""
    yield logging.INFO, headline(summary)
    for name, step in summary["steps"].items():
        counts = f"{step['computed']} computed, {step['reused']} reused"
        yield logging.INFO, f"{name}: {counts} ({step['reason']})"
    yield from ((logging.INFO, line) for line in call_lines(summary))
    for warning in all_warnings(summary):
        yield logging.WARNING, warning


def all_warnings(summary: Summary) -> list[str]:
    """Return the summary's warnings, and one more if any row was rejected."""
    rejected, count = summary["rejected"], counted(len(summary["rejected"]), "row")
    told = [f"Rejected {count}, such as {row['id']}: {row['reason']}." for row in rejected[:1]]
    return [*summary["warnings"], *told]


def literal(value: object) -> str:
    """Return a value as Markdown. Text that might be markup or a link goes into a code span."""
    text = f"{value:,}" if isinstance(value, int) else plain(value).plain.replace("\n", " ")
    if _SURELY_NOT_MARKUP.fullmatch(text) or re.fullmatch(r"\d+\.\d s", text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]], total: int = 0) -> str:
    rows = list(rows)
    cells = [[_cell(value) for value in row] for row in rows[:_MAX_TABLE_ROWS]]
    lines = ["| " + " | ".join(line) + " |" for line in (headings, ["---"] * len(headings), *cells)]
    if more := max(total, len(rows)) - len(cells):
        lines += ["", f"And {more:,} more; `tensorprep show --json` has all."]
    return "\n".join(lines)


def _cell(value: object) -> str:
    # A bar ends a cell even in a code span, unless an odd number of backslashes precede it.
    return re.sub(r"(\\*)\|", r"\1\1\\|", literal(value))
