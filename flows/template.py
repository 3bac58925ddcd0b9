"""Write a commented pipeline file that does what running its source directly would do."""

import os
from pathlib import Path
from typing import Any

from tensorprep.errors import UsageError, explained
from tensorprep.flows.explain.reading import reading
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tensorprep.flows.spec.pipeline import FILE_SUFFIXES, Pipeline
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.format.table import ROOT
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.settings import quoted
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.split_spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import arrange
from tensorprep.tasks.sources.registry import codec_of
from tensorprep.tasks.sources.scanning import scan_source
from tensorprep.tasks.steps.registry import step_class, step_specs

_LOADERS = """\
loaders:                # defaults for loaders(); changing them recomputes nothing
  batch_size: 64
  # column: load        # by default the last step
"""


_DETECTION_LOADERS = """\
loaders:                # batches as torchvision's detection models take them
  column: image
  target: objects
  batch_size: 8
"""


def write_pipeline(source: str, path: Path | None, options: Options) -> dict[str, Any]:
    """Write the file. Return its path, and the lines that say how the source was read."""
    job = Job.of(Pipeline(source=source), options, publishes=False)
    path = path or Path(f"{job.name}.yaml")
    if path.suffix.lower() not in FILE_SUFFIXES:
        raise UsageError(f"A pipeline file's name ends in .yaml, and {path} does not.")
    if path.exists():
        raise UsageError(f"{path} exists already. Name another file with --output.")
    scan = scan_source(job.source, job.store.index, job.pipeline.folder)
    codecs = {basis: codec_of(field) for basis, field in scan.by_basis.items()}
    codec = next(iter(codecs.values()))

    def relative(target: str) -> str:
        if is_url(target):
            return quoted(target)
        return quoted(os.path.relpath(target, path.resolve().parent))

    lines = [
        "# A tensorprep pipeline. Paths are relative to this file.",
        f"name: {quoted(job.name)}",
        f"store: {relative(str(job.store.root))}" if options.store else "# store: .tensorprep",
        "",
        "source:",
        f"  path: {relative(job.source.place)}",
        *([f"  label: {quoted(options.label)}"] if options.label else []),
        *([f"  text: {quoted(options.text)}"] if options.text else []),
        *([f"  type: {quoted(options.type)}"] if options.type else []),
        *_columns(codec),
        *_classes(scan),
        "",
        "# split: {val_from_train: 0.1}   # the source has its own splits; this can add val"
        if scan.splits is not None
        else "split: {train: 0.8, val: 0.1, test: 0.1, seed: 0}   # few rows? add `stratify: true`",
        "",
        "steps:                  # each step gives one column, and reads the step above",
        *(_steps(codec, options.model) if ROOT in codecs else _annotated(options.model)),
        "",
        _LOADERS if ROOT in codecs else _DETECTION_LOADERS,
    ]
    with explained(f"write {path}"), path.open("x", encoding="utf-8") as file:
        file.write("\n".join(lines))
    forms = {basis: field.form for basis, field in codecs.items()}
    lines = reading(scan, codecs, arrange(scan, None, SplitSpec()), None, forms)
    return {"path": str(path), "reading": lines, "notes": scan.notes, "warnings": scan.warnings}


def _classes(scan: Scan) -> list[str]:
    if not 0 < len(scan.classes) <= 30:
        return []
    return [f"  # classes: {quoted(scan.classes)}   # pins the class numbers"]


def _columns(codec: Codec) -> list[str]:
    kinds = codec.form.columns or ()
    columns = [f"    {quoted(name)}: {kind}" for name, kind in kinds if not name.endswith("]")]
    return (
        ["  columns:              # number, category, date or ignore", *columns] if columns else []
    )


def _steps(codec: Codec, model: str | None) -> list[str]:
    kinds = [step_class(spec.use) for spec in step_specs(None, {ROOT: codec}, model).values()]
    lines = [line for kind in kinds for line in kind.template(codec.form, model)]
    if codec.model_step != Codec.model_step and not model:
        lines += [f"# {line}" for line in step_class(codec.model_step).template(codec.form, None)]
    return [f"  {line}" for line in lines]


def _annotated(model: str | None) -> list[str]:
    """Return the steps for images with objects, the one source with fields but no `fields:`."""
    size = "" if model else ", size: native"
    return [
        f"  image: {{use: load{size}}}   # or `size: 640`; the objects follow",
        "  objects: {use: load}   # `masks: true` adds their masks",
        *[f"  embed: {{input: image, model: {quoted(model)}}}"] * bool(model),
    ]
