"""The report as one HTML page, which needs no other file and no network."""

import html
import json
from collections import Counter
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs
from sklearn.manifold import TSNE

from tensorprep.errors import counted
from tensorprep.storage.format.labels import tags_of
from tensorprep.storage.format.table import SPLITS
from tensorprep.tasks.data.cells import clipped, metadata_of
from tensorprep.tasks.report.findings import Findings
from tensorprep.tasks.report.vectors import spread_out

# These bound the page's size, however large the data.
_MAP_POINTS, _MAP_SIDE, _CARD_SIDE = 1500, 56, 112
_GROUPS, _GROUP_ROWS, _SUSPECTS = 36, 3, 40
_CLASSES, _CLASS_ROWS, _COLOURS = 20, 8, 10
_LISTED, _CARD_METADATA = 200, 4


def render(findings: Findings, report: dict[str, Any]) -> str:
    data, points = findings.data, _map(findings)
    jinja = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.filters |= {"counted": counted, "clipped": clipped, "grouped": "{:,}".format}
    template = jinja.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    guesses = report["likelier_labels"]
    spare = [json.dumps(name, ensure_ascii=False) for name in report["spare_copies"][:_LISTED]]
    return template.render(
        report=report,
        listed=_LISTED,
        steps=_steps(findings, None),
        groups=[_group(findings, group) for group in findings.groups[:_GROUPS]],
        suspects=[
            _card(findings, row) | {"guess": guess}
            for row, guess in zip(findings.suspects[:_SUSPECTS], guesses, strict=False)
        ],
        outliers=[_card(findings, row) for row in findings.outliers],
        galleries=_galleries(findings),
        class_counts=_class_counts(findings),
        spare=spare,
        traces=points,
        mapped=min(len(data), _MAP_POINTS),
        plotly=get_plotlyjs() if points else "",
    )


def _card(findings: Findings, row: Any, side: int = _CARD_SIDE) -> dict[str, str]:
    rows, row = findings.rows, int(row)
    card = {"id": clipped(rows.ids[row]), "split": SPLITS[rows.splits[row]]}
    card["label"] = clipped(findings.label(rows.labels[row]))
    meta = [(name, text) for name, text in metadata_of(findings.data, [row])[0].items() if text]
    card["meta"] = clipped("; ".join(f"{n}: {text[:40]}" for n, text in meta[:_CARD_METADATA]))
    return {"picture": "", "text": ""} | card | findings.samples.shown(row, side)


def _group(findings: Findings, group: Any) -> dict[str, Any]:
    # One from each split first, so that a leak shows even in a large group.
    first = group[np.unique(findings.rows.splits[group], return_index=True)[1]]
    shown = list(dict.fromkeys([*first, *group[:_GROUP_ROWS]]))[:_GROUP_ROWS]
    return {
        "cards": [_card(findings, row) for row in shown],
        "more": len(group) - len(shown),
        "exact": findings.is_exact(group),
        "leak": findings.is_leak(group),
        "conflict": findings.is_conflict(group),
    }


def _galleries(findings: Findings) -> list[tuple[str, list[dict[str, str]]]]:
    rows = findings.rows
    classes = list(rows.class_counts())
    members = {} if classes else {"": np.arange(len(rows))}
    for number, name in enumerate(classes[:_CLASSES]):
        if rows.labels.ndim > 1:
            members[name] = (tags := tags_of(rows.labels)).rows[tags.numbers == number]
        else:
            members[name] = np.flatnonzero(rows.labels == number)
    count = _CLASS_ROWS if findings.samples.paint else _CLASS_ROWS // 2
    count *= 1 if classes else 3
    return [
        (name, [_card(findings, row) for row in positions[spread_out(len(positions), count)]])
        for name, positions in members.items()
    ]


def _class_counts(findings: Findings) -> list[tuple[str, list[int]]]:
    rows = findings.rows
    counts = [rows.class_counts(SPLITS.index(split)) for split in rows.split_counts()]
    return [
        (name, [in_split[name] for in_split in counts]) for name in [*rows.class_counts()][:_LISTED]
    ]


def _steps(findings: Findings, above: str | None) -> list[dict[str, Any]]:
    run = findings.data._run
    return [
        run.summary["steps"][name]
        | {"name": name, "model": step.model.get("name", "")}
        | {"below": _steps(findings, name)}
        for name, step in run.steps.items()
        if step.input == above
    ]


def _map(findings: Findings) -> list[dict[str, Any]]:
    """Lay the rows out with t-SNE, as a Plotly trace for each large class and one for the rest."""
    if findings.vectors is None or len(findings.vectors) < 5:
        return []
    rows = spread_out(len(findings.vectors), _MAP_POINTS)
    vectors = findings.vectors[rows]
    if not np.ptp(vectors, axis=0).any():
        return []
    start = "pca" if vectors.shape[1] > 1 else "random"
    tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), max_iter=500, init=start, random_state=0)
    places, cards = (
        tsne.fit_transform(vectors).astype(float).round(2),
        [_card(findings, row, _MAP_SIDE) for row in rows],
    )
    names = [card["label"] if findings.rows.classes else "" for card in cards]
    coloured = sorted(name for name, _ in Counter(filter(None, names)).most_common(_COLOURS))
    traces = []
    for name in ("", *coloured):
        members = [at for at, n in enumerate(names) if (n if n in coloured else "") == name]
        trace = {
            "x": places[members, 0].tolist(),
            "y": places[members, 1].tolist(),
            "cards": [cards[at] for at in members],
        }
        # Plotly reads a few tags in a name, and the entities that stand for their brackets.
        traces += [trace | {"name": html.escape(name[:40], quote=False)}] * bool(members)
    return traces
