"""Write a commented pipeline file that does what running its source directly would do."""

import json
import os
from pathlib import Path
from typing import Any

from tensorprep.errors import UsageError, explained
from tensorprep.flows.explain.reading import reading
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tensorprep.flows.spec.pipeline import Pipeline
from tensorprep.flows.spec.pipeline_file import SUFFIXES
from tensorprep.storage.backend.remote import is_url
from tensorprep.tasks.models.card import DEFAULT_IMAGE_MODEL, DEFAULT_TEXT_MODEL
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import arrange

_LOADERS = """\
loaders:                # defaults for loaders(); changing them recomputes nothing
  batch_size: 64
  # column: load        # by default the last step
"""


def write_pipeline(source: str, path: Path | None, options: Options) -> dict[str, Any]:
    """The file's path, and how the source was read."""
    job = Job(Pipeline(source=source), options)
    path = path or Path(f"{job.name}.yaml")
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"A pipeline file's name ends in .yaml, and {path} does not.")
    if path.exists():
        raise UsageError(f"{path} exists already. Name another file with --output.")
    scan = job.scan()

    def relative(target: str) -> str:
        if is_url(target):
            return _quoted(target)
        return _quoted(os.path.relpath(target, path.resolve().parent))

    lines = [
        "# A tensorprep pipeline. Paths are relative to this file.",
        f"name: {_quoted(job.name)}",
        f"store: {relative(str(job.store.root))}" if options.store else "# store: .tensorprep",
        "",
        "source:",
        f"  path: {relative(job.origin)}",
        *([f"  label: {_quoted(options.label)}"] if options.label else []),
        *([f"  text: {_quoted(options.text)}"] if options.text else []),
        *_columns(scan),
        *_classes(scan),
        "",
        "# split: {val_from_train: 0.1}   # the source has its own splits; this can add val"
        if scan.splits is not None
        else "split: {train: 0.8, val: 0.1, test: 0.1, seed: 0}   # growth never moves a row",
        "",
        "steps:                  # each step gives one column, and reads the step above",
        *_steps(scan, options.model),
        "",
        _LOADERS,
    ]
    with explained(f"write {path}"), path.open("x", encoding="utf-8") as file:
        file.write("\n".join(lines))
    lines = reading(scan, arrange(scan, None, SplitSpec()), None)
    return {"path": str(path), "reading": lines, "notes": scan.notes, "warnings": scan.warnings}


def _classes(scan: Scan) -> list[str]:
    if not 0 < len(scan.classes) <= 30:
        return []
    return [f"  # classes: {_quoted(scan.classes)}   # pins the class numbers"]


def _columns(scan: Scan) -> list[str]:
    kinds = scan.schema.get("columns", ())
    columns = [f"    {_quoted(name)}: {kind}" for name, kind in kinds if not name.endswith("]")]
    return (
        ["  columns:              # number, category, date or ignore", *columns] if columns else []
    )


def _steps(scan: Scan, model: str | None) -> list[str]:
    model = model or {"images": DEFAULT_IMAGE_MODEL, "text": DEFAULT_TEXT_MODEL}.get(scan.modality)
    lines = ["  load: {}"]
    if scan.modality == "images":
        lines[0] += "              # size, crop and filter are the model's unless set here"
    if model and scan.modality != "text":
        lines += ["  normalise:", "    stats: model        # or fit, or {mean: [...], std: [...]}"]
    elif not model:
        lines += ["  normalise:", "    stats: fit          # on the training rows"]
        lines += ["    # freeze: true      # keep the fit as rows are added, until --refit"]
    if model:
        lines += [
            "  embed:",
            f"    model: {_quoted(model)}",
            "    # precision: bf16   # faster on a GPU",
        ]
    if scan.modality == "images":
        lines += [
            "  # big: {use: embed, input: normalise, model: timm/resnet50.a1_in1k}   # a branch"
        ]
    return lines


def _quoted(value: object) -> str:
    # JSON is YAML too, but YAML takes some characters for line breaks or refuses them.
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
