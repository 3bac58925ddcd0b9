"""What is known of a column's rows before they are computed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tensorprep.errors import UsageError

TEXT, BYTES = "text", "bytes"
VARIES = -1
_TYPICAL_TEXT_BYTES = 256

# "classes" are numbers to users. In a batch and in the store, a row is a text of their names.
# A "record" is lists and dicts to users. In a batch and in the store, it is the bytes of its JSON.
Content: TypeAlias = Literal[
    "mask", "objects", "classes", "record", "sound", "spectrogram", "video", "volume"
]


class Placement(NamedTuple):
    """Where the pixels of a picture, or the marks for it, lie in the image that was read."""

    region: Any  # the part of the image that is shown
    size: Any
    movers: tuple[str, ...] = ()  # the steps that have moved them since
    marks: Literal["pixels", "boxes"] | None = None

    def fits(self, picture: "Placement") -> bool:
        """Whether these marks lie right on that picture. A mask may have another scale than it."""
        is_to_scale = self.marks != "boxes" or self.size == picture.size
        return (self.region, self.movers) == (picture.region, picture.movers) and is_to_scale


@dataclass(frozen=True)
class Form:
    """The dtype, shape and meaning of one row. None stands for what is unknown.

    A side may be VARIES, or 0 in an image that has yet to be sized.
    """

    dtype: str | None = None  # a name of torch's, TEXT or BYTES
    shape: list[int] | None = None
    columns: list[list[str]] | None = None  # each name and type, if it holds a table's raw cells
    resized: bool = False  # whether `load` has given images their size
    listed: bool = False  # users get a list, even where all rows have one shape
    typical_bytes: int = 0  # if the shape does not tell
    content: Content | None = None  # where it matters what the numbers stand for
    rate: int | None = None  # of a sound
    placement: Placement | None = None
    outputs: dict[str, "Form"] | None = None  # by name; one with outputs itself is a group

    def of(self, output: str | None) -> "Form":
        """Return the form of one named output, or this form for None."""
        if output is None:
            return self
        name, dot, rest = output.partition(".")
        return (self.outputs or {}).get(name, Form()).of(rest if dot else None)

    def placed(self, placement: Placement | None) -> "Form":
        """Return this form with another placement, which its outputs get too."""
        outputs = self.outputs and {n: form.placed(placement) for n, form in self.outputs.items()}
        return replace(self, placement=placement, outputs=outputs)

    def moved_by(self, step: str) -> "Form":
        old = self.placement
        return self.placed(old and old._replace(movers=(*old.movers, step)))

    @property
    def flat(self) -> dict[str, "Form"]:
        """The forms of its outputs, by the names they are stored under, such as `objects.boxes`."""
        found: dict[str, Form] = {}
        for name, output in (self.outputs or {}).items():
            found |= {f"{name}.{part}": form for part, form in output.flat.items()} or {
                name: output
            }
        return found

    @property
    def output_names(self) -> list[str] | None:
        """The stored names of its outputs, or None unless all of them are known."""
        is_known = self.outputs and all(form.dtype for form in self.flat.values())
        return list(self.flat) if is_known or self.dtype else None

    @property
    def class_outputs(self) -> list[str]:
        """The names of the outputs that hold classes. "" stands for unnamed values that do."""
        parts = self.flat or {"": self}
        return [name for name, form in parts.items() if form.content == "classes"]

    @property
    def has_any_size(self) -> bool:
        return 0 in (self.shape or ())

    @property
    def gives_pictures(self) -> bool:
        """Whether a field gives pictures, which take size and statistics from a model."""
        return self.has_any_size or self.content == "video"

    @property
    def is_annotation(self) -> bool:
        """Whether the rows mark places in an image, and so have to move with that image."""
        return self.content in ("mask", "objects")

    @property
    def is_volume(self) -> bool:
        """Whether the rows are volumes or their masks, whose last three axes lie in space."""
        return self.content == "volume" or (self.content == "mask" and len(self.shape or ()) == 3)

    def sides_for(self, sides: list[int], rank: int, asker: str, column: str) -> list[int]:
        """Return a side for each axis that is cut in rows of this rank. One side stands for all."""
        is_flat = self.content in ("video", "mask") or self.placement is not None
        known = 3 if self.is_volume else 2 if is_flat else None
        if len(sides) == 1:
            sides = sides * (known or (3 if rank > 3 else 2))
        if len(sides) > rank or len(sides) != (known or len(sides)):
            axes = known or min(rank, 2)
            raise UsageError(
                f"{asker} has {len(sides)} sides, but a row of '{column}' has {axes} axes in "
                f"space. Give it {axes}, as in {(sides + [1] * axes)[:axes]}."
            )
        return sides

    @property
    def nbytes(self) -> int:
        """Approximate bytes for each row, or 0 if that is unknown."""
        if self.dtype == TEXT:
            return max(self.typical_bytes, _TYPICAL_TEXT_BYTES)
        if self.dtype in (None, BYTES) or self.shape is None or VARIES in self.shape:
            return self.typical_bytes
        return math.prod(self.shape) * np.dtype(str(self.dtype).replace("bfloat", "float")).itemsize

    def __str__(self) -> str:
        if self.outputs:
            return f"{{{', '.join(self.outputs)}}}"
        if self.content == "record":
            return "a record"
        if self.dtype in (TEXT, BYTES):
            return "a text" if self.dtype == TEXT else "bytes"
        sides = ", ".join("?" if side == VARIES else str(side) for side in self.shape or ())
        rate = f" at {self.rate:,} Hz" if self.rate else ""
        return f"{self.dtype}[{sides.replace(', 0, 0', ', H, W')}]{rate}"


def require_aligned(forms: dict[str, Form]) -> None:
    """Raise an error unless each mask or box among these columns fits one of their pictures."""
    placed = {name: form.placement for name, form in forms.items() if form.placement}
    pictures = {name: placement for name, placement in placed.items() if not placement.marks}
    for name, placement in placed.items():
        if placement.marks and pictures and not any(map(placement.fits, pictures.values())):
            picture, theirs = next(iter(pictures.items()))
            cause = "it follows a load of another size or crop. Name the right one in `follows:`"
            if movers := sorted({*placement.movers} ^ {*theirs.movers}):
                cause = (
                    f"the step '{movers[0]}' moves the pixels of only one. Move both in one step, "
                    "as `augment` does with `input: [image, mask]`, and read its outputs"
                )
            raise UsageError(f"'{name}' does not fit '{picture}': {cause}.")
    if len(pictures) < len(placed):
        require_one_grid(forms)


def require_one_grid(forms: dict[str, Form]) -> None:
    """Raise an error unless the same voxel is the same place in all volumes among these columns."""
    grids = {f.placement.region: n for n, f in forms.items() if f.placement and f.is_volume}
    if len(names := [*grids.values()]) > 1:
        raise UsageError(
            f"'{names[0]}' and '{names[1]}' may lie on different grids. Give the load of one "
            "`follows:` with the other's name, which resamples it there."
        )


def require_no_records(step: str, forms: Iterable[Form]) -> None:
    """Raise an error if any input of a step that takes none holds records."""
    if any(form.content == "record" for form in forms):
        raise UsageError(
            f"The step '{step}' takes no records. Give it a field with a dotted name, such as "
            "`doc.body`, or a step of your own that makes a text or a tensor of each record."
        )
