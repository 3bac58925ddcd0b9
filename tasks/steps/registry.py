"""The list of built-in steps, and how a step is found by its name or made from its record."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from tensorprep.errors import TensorprepError, suggest
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.table import ROOT
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.steps.augment.plan import Augment
from tensorprep.tasks.steps.custom.plan import Custom
from tensorprep.tasks.steps.dedupe.plan import Dedupe
from tensorprep.tasks.steps.embed.plan import Embed, with_model, with_precision
from tensorprep.tasks.steps.filter import Filter
from tensorprep.tasks.steps.frames import Frames
from tensorprep.tasks.steps.load.plan import Load
from tensorprep.tasks.steps.normalise.plan import Normalise
from tensorprep.tasks.steps.own import is_own_code
from tensorprep.tasks.steps.pool import Pool
from tensorprep.tasks.steps.sound.spectrogram import Spectrogram
from tensorprep.tasks.steps.sound.windows import Windows
from tensorprep.tasks.steps.text.chunk import Chunk
from tensorprep.tasks.steps.text.tokenise import Tokenise
from tensorprep.tasks.steps.tiles import Tiles

# Those that `use:` can name.
BUILT_IN: list[type[Step]] = [
    Load,
    Normalise,
    Augment,
    Embed,
    Tokenise,
    Filter,
    Dedupe,
    Chunk,
    Tiles,
    Windows,
    Spectrogram,
    Frames,
    Pool,
]


def step_class(use: Any) -> type[Step]:
    if is_own_code(use):
        return Custom
    if known := next((step for step in BUILT_IN if step.kind == use), None):
        return known
    raise ValueError(
        f"unknown step '{use}'. {suggest(str(use), (step.kind for step in BUILT_IN))} "
        'For your own, write `use: "module:function"`.'
    )


def step_specs(
    given: dict[str, StepSpec] | None,
    codecs: dict[str, Codec],
    model: Any,
    precision: str | None = None,
) -> dict[str, StepSpec]:
    """Return a pipeline's steps, or its fields' default ones, with --model and --precision."""
    is_annotated = any(codec.form.is_annotation for codec in codecs.values())
    specs = given or {
        _default_name(field, use): step_class(use).spec(use=use)
        for field, codec in codecs.items()
        for use in codec.usual_steps[: 1 if is_annotated and codec.form.has_any_size else None]
    }
    if model not in (None, ""):
        if is_annotated and not given:  # the last step, which a new one would read, may be no image
            specs["embed"] = step_class("embed").spec(use="embed", input=next(iter(specs)))
        specs = with_model(specs, model)
    return with_precision(specs, precision) if precision else specs


def _default_name(field: str, use: str) -> str:
    if field == ROOT:
        return use
    return field if step_class(use).reads_source else f"{field}_{use}"


def restored(name: str, records: Mapping[str, StepRecord]) -> Step:
    """Make a step of an earlier run again from its record, with the steps above it."""
    kinds: list[type[Step]] = [*BUILT_IN, Custom]

    @cache
    def step(name: str) -> Step:
        record = records[name]
        if not (kind := next((kind for kind in kinds if kind.kind == record.kind), None)):
            raise TensorprepError(f"This tensorprep has no '{record.kind}' step. Upgrade it.")
        parts = (reference.partition(".") for reference in record.references)
        inputs = tuple((step(above), output or None) for above, _, output in parts)
        return kind.from_record(record, name=name, inputs=inputs)

    return step(name)
