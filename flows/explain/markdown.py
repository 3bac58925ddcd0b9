"""A run's summary as a page for the Prefect UI."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageOps

from tensorprep.errors import counted
from tensorprep.flows.explain.terminal import plain
from tensorprep.storage.format.records import Summary
from tensorprep.tasks.loaders.data import Data
from tensorprep.tasks.report.pictures import data_url, painter

_MAX_TABLE_ROWS = 50
_THUMBNAILS, _ACROSS, _THUMBNAIL_SIDE = 10, 5, 136
_SURELY_NOT_MARKUP = re.compile(r"[^\W_]([^\W_]|[ ,;()'-]|: |\. |\.$| -> )*")


def summary_markdown(summary: Summary, data: Data) -> str:
    splits = ", ".join(f"{split} {rows:,}" for split, rows in summary["splits"].items())
    steps = [
        (name, step["computed"], step["reused"], f"{step['seconds']:.1f} s", step["reason"])
        for name, step in summary["steps"].items()
    ]
    parts = [
        f"## {literal(summary['name'])}",
        f"Version `{summary['version']}` has **{counted(summary['rows'], 'row')}**: {splits}.",
        _thumbnails(data),
        _table(["Step", "Computed", "Reused", "Time", "Why"], steps),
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
    call = f"tp.open({data.name!r}, store={summary['store']!r}, version={data.version!r})"
    return "\n\n".join(filter(None, [*parts, f"Open it with {literal(call)}"]))


def literal(value: object) -> str:
    """Text that might be markup goes in a code span, where not even a web address is special."""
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


def _thumbnails(data: Data) -> str:
    """Rows from all over the data, if they have pictures."""
    if data._store.catalog.is_remote or not (paint := painter(data)):  # ten downloads are too dear
        return ""
    rows = np.unique(np.linspace(0, len(data) - 1, _THUMBNAILS).astype(int)).tolist()
    side, gap = _THUMBNAIL_SIDE, 4
    sheet = Image.new("RGB", (_ACROSS * side, -(-len(rows) // _ACROSS) * side), "white")
    for at, row in enumerate(rows):
        picture = ImageOps.pad(paint(row, side - gap), (side - gap,) * 2, color="white")
        sheet.paste(picture, (at % _ACROSS * side + gap // 2, at // _ACROSS * side + gap // 2))
    return f"![Samples]({data_url(sheet)})"
