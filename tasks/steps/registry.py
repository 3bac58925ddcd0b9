"""Each kind of step."""

from collections.abc import Mapping
from typing import Any

from tensorprep.errors import TensorprepError, suggest
from tensorprep.storage.format.records import StepRecord
from tensorprep.tasks.core.spec import StepSpec
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.sources.base.codec import Codec
from tensorprep.tasks.steps.augment.plan import Augment
from tensorprep.tasks.steps.custom.plan import Custom
from tensorprep.tasks.steps.embed.plan import Embed, with_model
from tensorprep.tasks.steps.load.plan import Load
from tensorprep.tasks.steps.normalise.plan import Normalise
from tensorprep.tasks.steps.own import is_own_code

# Those that `use:` can name.
BUILT_IN: list[type[Step]] = [
    Load,
    Normalise,
    Augment,
    Embed,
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


def step_specs(given: dict[str, StepSpec] | None, codec: Codec, model: Any) -> dict[str, StepSpec]:
    """A pipeline's steps, or else its field's, under the --model option."""
    specs = given or {use: step_class(use).spec(use=use) for use in codec.default_steps}
    return specs if model in (None, "") else with_model(specs, model)


def restored(name: str, records: Mapping[str, StepRecord]) -> Step:
    """A step of an earlier run, with those above it."""
    record = records[name]
    known: list[type[Step]] = [*BUILT_IN, Custom]
    if not (step := next((step for step in known if step.kind == record.kind), None)):
        raise TensorprepError(f"This tensorprep has no '{record.kind}' step. Upgrade it.")
    above = restored(record.input, records) if record.input else None
    return step.from_record(record, name=name, above=(above, *above.above) if above else ())
