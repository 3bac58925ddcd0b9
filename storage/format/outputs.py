"""What kind of values an artifact's rows have, going by the names of its tensors."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias, cast

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.format.artifact import Layout

DATA, TARGETS, NAMED = "data", "targets", "outputs"
IMAGE_FILES = f"{DATA}.files"  # in place of the values of ragged images
WIDE = "read_as"  # an empty tensor beside narrowed ragged values, with the dtype that they had
Kind: TypeAlias = Literal["tensor", "utf8", "bytes", "json", "values"]  # ragged rows have values
_LISTS = {"utf8": "text", "bytes": "bytes", "json": "records"}


class Output(NamedTuple):
    kind: Kind
    dtype: str
    shape: tuple[int, ...]  # of a row; -1 where rows may differ

    def __str__(self) -> str:
        if self.kind in _LISTS:
            return _LISTS[self.kind]
        return f"{self.dtype}{list(self.shape)}".replace("-1", "?")


def outputs_of(layout: Layout) -> dict[str, Output]:
    """Describe each output in an artifact, by its path: "data", "outputs.NAME" or "targets"."""
    found = {}
    for name, (dtype, shape, _) in layout.items():
        path, _, part = name.rpartition(".")
        if name in (DATA, TARGETS) or path == NAMED:
            found[name] = Output("tensor", dtype, tuple(shape[1:]))
        elif name == IMAGE_FILES:
            found[path] = Output("values", dtype, (-1,) * 3)
        elif part in (*_LISTS, "values"):
            rank = layout[f"{path}.shapes"][1][1] if part == "values" else 0
            read_as = layout.get(f"{path}.{WIDE}", [dtype])[0]
            found[path] = Output(cast(Kind, part), str(read_as), (-1,) * rank)
    return found


def output_names(layout: Layout) -> list[str]:
    return [path.partition(".")[2] for path in outputs_of(layout) if "." in path]


def holds_records(layout: Layout, output: str | None = None) -> bool:
    """Whether the values, or one output, are records or a part of records."""
    return f"{DATA}.json" in layout or f"{path_of(output)}.json" in layout


def path_of(output: str | None) -> str:
    return DATA if output is None else f"{NAMED}.{output}"


def group_of(group: str | None, names: Iterable[str]) -> dict[str, str]:
    """Map the short name of each output in a group to its full one: `boxes` to `objects.boxes`."""
    start = "" if group is None else f"{group}."
    return {name.removeprefix(start): name for name in names if name.startswith(start)}


def describe_form(layout: Layout) -> str:
    """Describe the outputs, dtypes and shapes that all rows of a step must share."""
    outputs = outputs_of(layout)
    named = ", ".join(f"{name}: {outputs[path_of(name)]}" for name in sorted(output_names(layout)))
    targets = f" with targets of {outputs[TARGETS]}" if TARGETS in outputs else ""
    return (f"{{{named}}}" if named else str(outputs.get(DATA))) + targets


def require_output(step: str, output: str | None, names: Iterable[str]) -> None:
    if output is not None and output not in (names := list(names)) and not group_of(output, names):
        remedy = suggest(output, names) if names else f"It has one value; name it as '{step}'."
        raise UsageError(f"The step '{step}' has no output '{output}'. {remedy}")
