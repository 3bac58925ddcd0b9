"""The list of built-in steps, and how a step is found by its name or made from its record."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tensorprep.errors import TensorprepError, UsageError, suggest
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.table import ROOT
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.steps.augment.plan import Augment
from tensorprep.tasks.steps.chat.plan import Chat
from tensorprep.tasks.steps.custom.plan import Custom
from tensorprep.tasks.steps.decontaminate.plan import Decontaminate
from tensorprep.tasks.steps.dedupe.minhash import MinHash
from tensorprep.tasks.steps.dedupe.plan import Dedupe
from tensorprep.tasks.steps.embed.plan import Embed, with_precision
from tensorprep.tasks.steps.filter import Filter
from tensorprep.tasks.steps.frames import Frames
from tensorprep.tasks.steps.load.plan import Load
from tensorprep.tasks.steps.logprobs.plan import Logprobs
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
    Decontaminate,
    Chat,
    Logprobs,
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
        kinds = {codec.model_step for codec in codecs.values()}
        uses = {spec.use for spec in specs.values() if isinstance(spec.use, str)}
        kind = "embed" if "embed" in uses or len(kinds) > 1 else kinds.pop()
        specs = _with_model(specs, step_class(kind), model)
    return with_precision(specs, precision) if precision else specs


def _with_model(specs: dict[str, StepSpec], kind: type[Step], model: Any) -> dict[str, StepSpec]:
    """Give the model to the step of that kind, which is added if there is none."""
    if isinstance(model, str | os.PathLike) and Path(model).exists():
        model = str(Path(model).resolve())  # relative to the caller, not to the pipeline file
    names, usual = [name for name, spec in specs.items() if isinstance(spec, kind.spec)], kind.kind
    if not names and usual not in specs:
        return specs | {usual: kind.spec.model_validate({"use": usual, "model": model})}
    if len(names) != 1 and usual not in names:
        raise UsageError("It is not clear which step --model is for. Set `model:` in the file.")
    name = names[0] if len(names) == 1 else usual
    unset = dict.fromkeys({"weights", "revision"} & kind.spec.model_fields.keys())
    return specs | {name: specs[name].model_copy(update=unset | {"model": model})}


def _default_name(field: str, use: str) -> str:
    if field == ROOT:
        return use
    return field if step_class(use).reads_source else f"{field}_{use}"


def restored(name: str, records: Mapping[str, StepRecord]) -> Step:
    """Make a step of an earlier run again from its record, with the steps above it."""
    kinds: list[type[Step]] = [*BUILT_IN, Custom, MinHash]

    @cache
    def step(name: str) -> Step:
        record = records[name]
        if not (kind := next((kind for kind in kinds if kind.kind == record.kind), None)):
            raise TensorprepError(f"This tensorprep has no '{record.kind}' step. Upgrade it.")
        parts = (reference.partition(".") for reference in record.references)
        inputs = tuple((step(above), output or None) for above, _, output in parts)
        return kind.from_record(record, name=name, inputs=inputs)

    return step(name)
