"""Settle the size and the crop of pictures, from the user or from the models below."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field

from tensorprep.errors import UsageError
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Step, detail, transient
from tensorprep.tasks.models.inputs import side_or_pair

NATIVE = "native"
GEOMETRY: dict[str, Any] = {"size": 224, "crop": 1.0, "squash": False, "filter": "bicubic"}

_unquoted = BeforeValidator(lambda v: int(v) if isinstance(v, str) and v.isdecimal() else v)
Side: TypeAlias = Annotated[int, Field(gt=0, le=8192, strict=True), _unquoted]
Filter: TypeAlias = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]


class SizeSpec(StepSpec):
    size: Side | tuple[Side, Side] | Literal["native"] | None = Field(
        None, description="A side, [height, width], or native."
    )
    buckets: Side | None = Field(None, description="Keep the aspect, with sides in such steps.")
    crop: float | None = Field(None, ge=0.1, le=1, description="The central share that is kept.")
    squash: bool | None = Field(None, description="Give up the aspect ratio instead of the edges.")
    filter: Filter | None = None

    def geometry(self) -> dict[str, Any]:
        given = self.model_dump(include={*GEOMETRY, "buckets"})
        return given | ({"size": side_or_pair(self.size)} if isinstance(self.size, tuple) else {})


class Sizing(Step):
    """The base of the steps that make pictures, and so have a size, a crop and a filter."""

    processor: dict[str, Any] | None = None  # the recipe of the model's own
    size: int | list[int] | str | None = None
    buckets: int | None = None
    crop: float | None = None
    squash: bool | None = None
    filter: str | None = None
    floor: bool | None = None
    dtype: str = detail()
    shape: list[int] = detail()
    typical_bytes: int = transient(0)

    def settle(self, wishes: Wishes) -> Self:
        given = {name: value for name, value in self.settings().items() if name in GEOMETRY}
        is_whole = (
            (wishes.is_expanded or wishes.is_followed)
            and not (given or wishes.models)
            and self.form.has_any_size
        )
        if self.buckets or self.size == NATIVE or is_whole:
            return self._ragged(given, wishes)
        if wanted := self._processor_inputs(given, wishes):
            unset: dict[str, Any] = dict.fromkeys(GEOMETRY)
            bare = replace(self, processor=wanted["processor"], **unset)
            if "packed" not in wanted:
                return bare._sized(3, wanted["size"])
            width = sum(math.prod(form["shape"]) for form in wanted["packed"].values())
            return replace(bare, dtype="float32", shape=[width])
        has_any_size = self.form.has_any_size
        if not (has_any_size or (self.size and len(self.shape) == 3 and VARIES not in self.shape)):
            for setting in given:
                arrays = "" if self.size else ", and needs `size` for arrays of them"
                raise UsageError(
                    f"`{setting}` of the step '{self.name}' is for images{arrays}; these rows are "
                    f"{self.form}. Remove it."
                )
            return self
        given |= {n: wishes.agreed(n, usual) for n, usual in GEOMETRY.items() if n not in given}
        if not has_any_size and given["filter"] not in ("bilinear", "bicubic"):
            raise UsageError("Arrays are resized with `filter: bilinear` or `filter: bicubic`.")
        floor = set(wishes.of("floor").values()) == {True} or None
        return replace(self, **given, floor=floor)._sized(self.shape[0], given["size"])

    @property
    def form(self) -> Form:
        resized, listed = self.size not in (None, NATIVE), self.size == NATIVE
        return Form(self.dtype, self.shape, None, resized, listed, self.typical_bytes)

    def _ragged(self, given: dict[str, Any], wishes: Wishes) -> Self:
        """Settle the step for images that each keep their own size, or their own aspect ratio."""
        name, setting = self.name, "buckets" if self.buckets else "size: native"
        if not self.form.has_any_size:
            raise UsageError(f"`{setting}` of the step '{name}' is for image files. Remove it.")
        if packed := wishes.of("packed"):
            model = wishes.models[next(iter(packed))].name
            raise UsageError(f"{model} sizes its own images. Remove `{setting}` from '{name}'.")
        step = replace(self, shape=[3, VARIES, VARIES], typical_bytes=0)
        if not self.buckets:
            for other in given.keys() - {"size"}:
                raise UsageError(f"The step '{name}' resizes nothing. Remove its `{other}`.")
            return replace(step, size=NATIVE)
        if not isinstance(self.size, int) or self.buckets > self.size:
            raise UsageError(
                f"`buckets` of the step '{name}' needs a `size` that is one number, and no "
                "smaller, as in {size: 512, buckets: 64}."
            )
        return replace(step, **GEOMETRY | given, typical_bytes=3 * self.size**2)

    def _sized(self, channels: int, size: int | list[int]) -> Self:
        sides = [size, size] if isinstance(size, int) else size
        return replace(self, size=side_or_pair(size), shape=[channels, *sides])

    def _processor_inputs(self, given: dict[str, Any], wishes: Wishes) -> dict[str, Any]:
        """Return the inputs of the model below if its processor is to load images, or {}."""
        if not (processors := wishes.of("processor")):
            return {}
        name, card = self.name, wishes.models[first := next(iter(processors))]
        takes_rows = self.dtype == "uint8" and self.shape[:-2] in ([1], [3])
        is_as_wanted = given.items() <= card.inputs.items() and "any_size" not in card.inputs
        is_shared = any(processors.get(embed) != processors[first] for embed in wishes.of("stats"))
        if takes_rows and not is_shared and (is_as_wanted or not given):
            return card.inputs
        is_packed = bool(wishes.of("packed"))
        if given and not is_packed:  # the user's own geometry
            return {}
        if is_shared:
            remedy = f"Give it a step of its own, as `{first}_load: {{use: load}}`"
        elif not takes_rows:
            remedy = "Give it uint8 images" + ("" if is_packed else f", or set `size:` on '{name}'")
        else:
            remedy = f"Remove `{next(iter(given))}` from '{name}'"
        raise UsageError(f"{card.name} needs its library's own processor in '{name}'. {remedy}.")
