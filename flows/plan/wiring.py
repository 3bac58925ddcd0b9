"""Resolve what each step reads, and check that those inputs go together."""

from itertools import combinations
from typing import NamedTuple, TypeAlias

from tensorprep.errors import UsageError, some, suggest
from tensorprep.storage.format.outputs import require_output
from tensorprep.storage.format.table import ROOT
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.steps.registry import step_class


class Reference(NamedTuple):
    step: str
    output: str | None


Inputs: TypeAlias = dict[str, list[Reference]]


def inputs_of(specs: dict[str, StepSpec]) -> Inputs:
    inputs: Inputs = {}
    for name, spec in specs.items():
        kind = step_class(spec.use)
        if kind.reads_source and spec.input:
            raise UsageError(f"The step '{name}' reads the source. Remove its `input:`.")
        if not (kind.reads_source or inputs):
            raise UsageError(f"The first step, '{name}', has no input. Put `load: {{}}` above it.")
        columns = [above for above in inputs if step_class(specs[above].use).has_column]
        given = [] if kind.reads_source else spec.input or columns[-1:]
        if len(given) > 1 and not kind.takes_several:
            raise UsageError(
                f"The step '{name}' takes one input. Join the {len(given)} in a step of your own."
            )
        inputs[name] = [_reference(name, text, columns, specs) for text in given]
    read = {reference.step for references in inputs.values() for reference in references}
    for name, spec in specs.items():
        if not spec.keep and name not in read:
            raise UsageError(f"No step reads '{name}', so it needs `keep: true` to be of any use.")
    return inputs


def field_of(name: str, spec: StepSpec, fields: list[str]) -> str:
    """Return the field that a `load` step reads, which is the basis of its keys."""
    if (field := getattr(spec, "field", None)) and field not in fields:
        remedy = suggest(field, fields) if fields else "Name them in the source's `fields:`."
        raise UsageError(f"The source has no field '{field}' for the step '{name}'. {remedy}")
    return ROOT if len(fields) < 2 else field or (name if name in fields else fields[0])


def leader_of(name: str, specs: dict[str, StepSpec], fields: dict[str, Form]) -> str | None:
    """Return the step whose images a mask or objects follow. `fields` has each load's form."""
    shapes = {step: form.shape or [] for step, form in fields.items()}
    images = [step for step, shape in shapes.items() if len(shape) == 3 and VARIES not in shape]
    if fields[name].is_volume:
        volumes = (step for step, form in fields.items() if form.content == "volume")
        images = [step for step in volumes if not getattr(specs[step], "follows", None)]
    chosen = getattr(specs[name], "follows", None)
    if not (fields[name].is_annotation or (chosen and fields[name].is_volume)):
        images = []
    if chosen:
        if chosen not in images:
            raise UsageError(
                f"The step '{name}' cannot follow '{chosen}'. `follows:` leads from the load of "
                f"a mask or of objects to that of an image. {suggest(chosen, images)}"
            )
        return str(chosen)
    images = [step for step in images if fields[step].has_any_size] or images
    if len(images) > 1:
        raise UsageError(
            f"The step '{name}' could follow any of {some(images)}. Give it `follows: {images[0]}`."
        )
    return next(iter(images), None)


def require_fitting_inputs(node: Node) -> None:
    name, rows, above = node.name, node.needs.rows, [given.node for given in node.inputs]
    for given in node.inputs:
        if (known := given.node.step.form.output_names) is not None:
            require_output(given.node.name, given.output, known)
    for one, other in combinations(above, 2):
        paths = sorted((one.result.tables, other.result.tables), key=len)
        if paths[0] != paths[1][: len(paths[0])]:
            raise UsageError(
                f"The step '{name}' reads '{one.name}' and '{other.name}', whose rows are in the "
                f"unrelated tables '{one.result.table}' and '{other.result.table}'. Put a `pool` "
                "step below one of them."
            )
        if one.epochs and other.epochs and one.epochs != other.epochs:
            raise UsageError(
                f"The step '{name}' reads {one.epochs} epochs of '{one.name}' and {other.epochs} "
                f"of '{other.name}'. Give both the same `epochs`."
            )
    if wanted := node.needs.epochs:
        for epochs in {other.epochs for other in above} - {0, wanted}:
            raise UsageError(
                f"The step '{name}' reads {epochs} epochs. Give it `epochs: {epochs}`."
            )
    if rows == "pool" and above[0].result.table == ROOT:
        raise UsageError(
            f"The step '{name}' averages children, and '{above[0].name}' has none. Put it below "
            "`chunk`, `tiles` or a step of yours that expands."
        )
    if rows != "map" and node.epochs:
        raise UsageError(
            f"The step '{name}' cannot read augmented rows, which differ from epoch to epoch. Put "
            "the augment step below it."
        )
    if rows != "map" and not node.keep:
        raise UsageError(f"The step '{name}' decides which rows there are, and needs `keep: true`.")
    for other in node.task_nodes[1:] if node.needs.external else ():
        if other.inputs and not other.needs.view:  # its values might differ the next time
            raise UsageError(
                f"The answers of '{name}' are recorded by its input, so that has to be stored. "
                f"Give '{other.name}' `keep: true`."
            )
    for other in above:
        is_whole = other.stores_rows or (other.is_readable and rows != "pool")
        if other.result.table != node.work.table and not is_whole:
            remedy = "`save_as: float32`" if other.keep and other.needs.view else "`keep: true`"
            raise UsageError(
                f"The step '{name}' reads '{other.name}' from another table, so that has to be "
                f"stored. Give it {remedy}."
            )


def require_room_for(helper: str, name: str, specs: dict[str, StepSpec], above: Node) -> None:
    """Raise an error unless a step's helper has a name to itself, and an input that is stored."""
    if helper in specs:
        raise UsageError(
            f"The step '{name}' needs the name '{helper}'. Rename the step that has it."
        )
    if not above.stores_rows:
        raise UsageError(f"The step '{name}' reads '{above.name}' twice. Give that `keep: true`.")


def _reference(name: str, text: str, columns: list[str], specs: dict[str, StepSpec]) -> Reference:
    step, dot, output = text.partition(".")
    if step in columns:
        return Reference(step, output if dot else None)
    if step in specs and not step_class(specs[step].use).has_column:
        raise UsageError(f"The input of '{name}' is '{step}', which only drops rows. Name another.")
    if cycle := _cycle(name, step, specs):
        raise UsageError(f"These steps read each other in a cycle: {cycle}. Change an `input:`.")
    remedy = f"Move '{step}' up." if step in specs else suggest(step, columns)
    raise UsageError(
        f"The input of '{name}' must be a step above it, and '{step}' is not. {remedy}"
    )


def _cycle(name: str, start: str, specs: dict[str, StepSpec]) -> str | None:
    names, paths = list(specs), {start: [name, start]}
    for step in (waiting := [start] * (start in specs)):
        if step == name:
            return " -> ".join(paths[step])
        spec, at = specs[step], names.index(step)
        usual = [] if step_class(spec.use).reads_source else names[at - 1 : at]
        for above in (text.partition(".")[0] for text in spec.input or usual):
            if above in specs and above not in paths:
                paths[above] = [*paths[step], above]
                waiting.append(above)
    return None
