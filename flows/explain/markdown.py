"""A run's summary as a page for the Prefect UI."""

import base64
import io
import re
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from tensorprep.errors import counted
from tensorprep.flows.explain.terminal import plain
from tensorprep.storage.format.records import Summary
from tensorprep.tasks.loaders.data import Data

_MAX_TABLE_ROWS = 50
_THUMBNAILS, _THUMBNAIL_SIDE = 10, 80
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
    """Rows from all over the first column, if it holds pictures."""
    if data._store.catalog.is_remote or not data.columns:  # they would cost ten downloads
        return ""
    column = data[data.columns[0]]
    if column.dtype != torch.uint8 or len(column.shape) != 4 or column.shape[1] not in (1, 3):
        return ""
    rows = np.unique(np.linspace(0, len(column) - 1, _THUMBNAILS).astype(int))
    strip = torch.cat([_thumbnail(column[row]) for row in rows], dim=2).permute(1, 2, 0)
    Image.fromarray(strip.numpy()).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return f"![Samples](data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()})"


def _thumbnail(image: Tensor) -> Tensor:
    width = min(round(_THUMBNAIL_SIDE * image.shape[2] / image.shape[1]), 2 * _THUMBNAIL_SIDE)
    size = _THUMBNAIL_SIDE, max(width, 1)
    return interpolate(image[None], size, mode="bilinear", antialias=True)[0].expand(3, -1, -1)
