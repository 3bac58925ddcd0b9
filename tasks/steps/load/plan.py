"""Settle the size and the crop of loaded rows, from the user or from the models below."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import BeforeValidator, Field

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.format.table import ROOT
from tensorprep.tasks.core.operation import Operation
from tensorprep.tasks.core.spec import StepSpec
from tensorprep.tasks.core.step import Needs, Scope, Step, detail, transient
from tensorprep.tasks.core.wishes import Wishes
from tensorprep.tasks.form import VARIES, Form
from tensorprep.tasks.models.inputs import side_or_pair
from tensorprep.tasks.sources.base.codec import Codec
from tensorprep.tasks.sources.registry import codec_named

if TYPE_CHECKING:
    import torch

NATIVE = "native"
_FORMAT_1_CODECS = ("arrays", "images", "table", "text")  # their other settings tell them apart
_GEOMETRY: dict[str, Any] = {"size": 224, "crop": 1.0, "squash": False, "filter": "bicubic"}

_unquoted = BeforeValidator(lambda v: int(v) if isinstance(v, str) and v.isdecimal() else v)
Side: TypeAlias = Annotated[int, Field(gt=0, le=8192, strict=True), _unquoted]
Filter: TypeAlias = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]


class LoadSpec(StepSpec):
    field: str | None = Field(None, description="By default the step's name, else the first.")
    size: Side | tuple[Side, Side] | Literal["native"] | None = Field(
        None, description="A side, [height, width], or native."
    )
    buckets: Side | None = Field(None, description="Keep the aspect, with sides in such steps.")
    crop: float | None = Field(None, ge=0.1, le=1, description="The central share that is kept.")
    squash: bool | None = Field(None, description="Give up the aspect ratio instead of the edges.")
    filter: Filter | None = None


class Load(Step):
    kind = "load"
    spec = LoadSpec
    reads_source = True

    schema: dict[str, Any] | None
    read_as: str | None = None  # the codec's name: the same bytes may be a text, or not
    codec_version: int | None = None  # from 2 on
    processor: dict[str, Any] | None = None  # the recipe of the model's own
    size: int | list[int] | str | None = None
    buckets: int | None = None
    crop: float | None = None
    squash: bool | None = None
    filter: str | None = None
    floor: bool | None = None
    field: str = detail(ROOT)
    titles: list[str] = detail([])
    modality: str = detail()
    dtype: str = detail()
    shape: list[int] = detail()
    dialect: dict[str, Any] = detail({})
    profiles: bool = detail(False)  # the first release applied none
    typical_bytes: int = transient(0)

    @classmethod
    def from_spec(cls, name: str, spec: LoadSpec, scope: Scope) -> Self:
        codec, geometry = scope.codec, spec.model_dump(include=set(_GEOMETRY))
        if isinstance(spec.size, tuple):
            geometry["size"] = side_or_pair(spec.size)
        geometry["buckets"] = spec.buckets
        form: dict[str, Any] = {"dtype": codec.form.dtype, "shape": codec.form.shape}
        read: dict[str, Any] = {"dialect": codec.dialect, "profiles": codec.profiles}
        read |= {"field": scope.field, "typical_bytes": codec.typical_bytes}
        read["titles"] = list(scope.titles)
        read["read_as"] = None if codec.name in _FORMAT_1_CODECS else codec.name
        read["codec_version"] = codec.version if codec.version > 1 else None
        return cls(
            name=name, schema=codec.settings, modality=codec.name, **geometry, **form, **read
        )

    @classmethod
    def template(cls, field: Form, model: str | None) -> list[str]:
        hint = "              # size, crop and filter are the model's unless set here"
        return ["load: {}" + hint * field.has_any_size]

    def settle(self, wishes: Wishes) -> Self:
        given = {name: value for name, value in self.settings().items() if name in _GEOMETRY}
        is_whole = wishes.is_expanded and not (given or wishes.models) and self.form.has_any_size
        if self.buckets or self.size == NATIVE or is_whole:
            return self._ragged(given, wishes)
        if wanted := self._processor_inputs(given, wishes):
            unset: dict[str, Any] = dict.fromkeys(_GEOMETRY)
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
                    f"{self.dtype}{self.shape}. Remove it."
                )
            return self
        given |= {n: wishes.agreed(n, usual) for n, usual in _GEOMETRY.items() if n not in given}
        if not has_any_size and given["filter"] not in ("bilinear", "bicubic"):
            raise UsageError("Arrays are resized with `filter: bilinear` or `filter: bicubic`.")
        floor = set(wishes.of("floor").values()) == {True} or None
        return replace(self, **given, floor=floor)._sized(self.shape[0], given["size"])

    @property
    def form(self) -> Form:
        resized, listed = self.size not in (None, NATIVE), self.size == NATIVE
        columns = self.codec.form.columns
        return Form(self.dtype, self.shape, columns, resized, listed, self.typical_bytes)

    @property
    def needs(self) -> Needs:
        return Needs(rejects=True, field=self.field, slow=self.codec.is_slow)

    @property
    def made_from(self) -> str:
        return f"raw {self.modality}"

    @property
    def codec(self) -> Codec:
        return codec_named(self.modality)(self.schema or {}, self.dialect, self.profiles)

    def details(self) -> dict[str, Any]:
        return super().details() | {"row_bytes": self.form.nbytes}  # the first release reads it

    def open(self, device: torch.device, state: State | None) -> Operation:
        from tensorprep.tasks.steps.load.run import Decoder

        return Operation(Decoder(self, self.codec))

    def _ragged(self, given: dict[str, Any], wishes: Wishes) -> Self:
        """Each image keeps its own size, or its aspect."""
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
        return replace(step, **_GEOMETRY | given, typical_bytes=3 * self.size**2)

    def _sized(self, channels: int, size: int | list[int]) -> Self:
        sides = [size, size] if isinstance(size, int) else size
        return replace(self, size=side_or_pair(size), shape=[channels, *sides])

    def _processor_inputs(self, given: dict[str, Any], wishes: Wishes) -> dict[str, Any]:
        """The inputs of the model below, if its library's own processor is to load the images."""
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
