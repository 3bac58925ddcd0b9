"""Settle how a field is decoded: with its codec's options, at a size, or after its image."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.format.table import ROOT
from tensorprep.tasks.codecs.registry import codec_named
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.form import VARIES, Form, Placement
from tensorprep.tasks.core.operation import Operation
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import listed
from tensorprep.tasks.core.step import FEW_ROWS, ImageBytes, Needs, Scope, detail, transient
from tensorprep.tasks.steps.load.sizing import GEOMETRY, NATIVE, Side, SizeSpec, Sizing

_FORMAT_1_CODECS = ("arrays", "images", "table", "text")  # their other settings tell them apart
_OPTIONS = {"rate": "audio", "seconds": "audio", "masks": "objects", "crowds": "objects"}
_OPTIONS |= {"spacing": "volumes", "clip": "volumes"}
_FOLLOWED = (*GEOMETRY, "buckets", "floor")
_MOST_ROWS = 16  # in a batch of rows whose size nothing foretells
_SMALL_BYTES = 2**16
_TYPICAL_MASKS = 8
_MOST_COLOURS = 4

_Millimetres = Annotated[float, Field(ge=1e-6, le=1e6)]


class LoadSpec(SizeSpec):
    size: Side | tuple[Side, Side] | tuple[Side, Side, Side] | Literal["native"] | None = Field(  # type: ignore[assignment]
        None, description="A side, [height, width], a volume's three sides, or native."
    )
    encoded: bool = Field(False, description="Store images of `size: native` as files.")
    field: str | None = Field(None, description="By default the step's name, else the first.")
    follows: str | None = Field(None, description="The load whose pixels its rows are laid on.")
    masks: bool | None = Field(None, description="Give each object's mask too.")
    crowds: bool | None = Field(None, description="If false, COCO's crowds are left out.")
    rate: int | None = Field(None, ge=100, le=384_000, description="Of audio, in Hz.")
    seconds: float | None = Field(None, ge=0.01, le=3600, description="Cut or pad audio to that.")
    spacing: Annotated[list[_Millimetres], listed] | None = Field(
        None, description="Resample volumes to voxels of these sides, in mm."
    )
    clip: list[float] | None = Field(None, description="A volume's least and greatest value.")

    @field_validator("spacing")
    @classmethod
    def _for_each_axis(cls, spacing: list[float] | None) -> list[float] | None:
        if spacing is not None and len(spacing) not in (1, 3):
            raise ValueError("takes one number or three, as in [1, 1, 2.5]")
        return spacing and spacing * (3 // len(spacing))

    @field_validator("clip")
    @classmethod
    def _rising(cls, clip: list[float] | None) -> list[float] | None:
        if clip is not None and not (len(clip) == 2 and clip[0] < clip[1]):
            raise ValueError("takes the least and the greatest value, as in [-1000, 400]")
        return clip


class Load(Sizing):
    kind = "load"
    spec = LoadSpec
    reads_source = True

    schema: dict[str, Any] | None
    read_as: str | None = None  # the codec's name: the same bytes may be a text, or not
    codec_version: int | None = None  # None for version 1
    follows: list[int] | None = None  # the shape of the images as they are read
    encoded: bool | None = None
    field: str = detail(ROOT)
    titles: list[str] = detail([])
    modality: str = detail()
    dialect: dict[str, Any] = detail({})
    profiles: bool = detail(False)  # whether ICC profiles are applied; old versions lack it
    is_from_old_release: bool = detail(True)  # see `Codec`
    followed: list[str] = detail([])  # the step of those images, and its field
    options: dict[str, Any] = transient({})

    @classmethod
    def from_spec(cls, name: str, spec: LoadSpec, scope: Scope) -> Self:
        codec, options = scope.codec, spec.model_dump(include={*_OPTIONS}, exclude_none=True)
        for option in sorted(options.keys() - codec.options.keys()):
            raise UsageError(
                f"`{option}` of the step '{name}' is for {_OPTIONS[option]}, but it reads "
                f"{codec.description}. Remove that setting."
            )
        if codec.form.is_volume and spec.size:
            options |= _volume_size(name, spec, codec.form)
            spec = spec.model_copy(update={"size": None})
        elif isinstance(spec.size, tuple) and len(spec.size) == 3:
            raise UsageError(f"The `size` of '{name}' has three sides, which is for volumes.")
        read: dict[str, Any] = {"dtype": codec.form.dtype, "shape": codec.form.shape or []}
        read |= {"dialect": codec.dialect, "profiles": codec.profiles, "options": options}
        read |= {"field": scope.field, "typical_bytes": codec.typical_bytes}
        read |= {
            "titles": list(scope.titles),
            "is_from_old_release": False,
            "encoded": spec.encoded or None,
        }
        read["read_as"] = None if codec.name in _FORMAT_1_CODECS else codec.name
        read["codec_version"] = codec.version if codec.version > 1 else None
        return cls(name=name, schema=codec.settings, modality=codec.name, **spec.geometry(), **read)

    @classmethod
    def template(cls, field: Form, model: str | None) -> list[str]:
        hint = "              # size, crop and filter are the model's unless set here"
        return ["load: {}" + hint * field.has_any_size]

    def settle(self, wishes: Wishes) -> Self:
        step = (self._with_options(wishes) if self.codec.options else self)._placed(wishes)
        if self.encoded and not step._has_whole_images:
            raise UsageError(
                f"`encoded` of the step '{self.name}' is for image files with `size: native`. "
                "Set that size, or remove `encoded`."
            )
        return step

    def image_bytes(self, samples: Iterable[Any]) -> ImageBytes | None:
        if not self._has_whole_images:
            return None
        from tensorprep.tasks.steps.load.run import weighed

        return weighed(samples, is_encoded=bool(self.encoded))

    @property
    def form(self) -> Form:
        sized, read = super().form, self.codec.form
        rest: dict[str, Any] = {"content": read.content, "rate": read.rate, "outputs": read.outputs}
        form = replace(sized, columns=read.columns, listed=sized.listed or read.listed, **rest)
        is_placed = len(self.shape) == 3 or self.follows or read.is_volume
        return form.placed(self._placement) if is_placed else form

    @property
    def needs(self) -> Needs:
        codec = self.codec
        images = self.followed[1:] * (codec.follows_samples or 0 in (self.follows or ()))
        return Needs(
            rejects=True,
            field=self.field,
            samples=(self.field, *images),
            hashes_samples=codec.hashes_samples,
            task_rows=FEW_ROWS if codec.is_slow else None,
        )

    @property
    def leader(self) -> str | None:
        return next(iter(self.followed), None)

    @property
    def made_from(self) -> str:
        return f"raw {self.modality}"

    @property
    def codec(self) -> Codec:
        kind, is_old = codec_named(self.modality), self.is_from_old_release
        return kind(self.schema or {}, self.dialect, self.profiles, is_from_old_release=is_old)

    def open(self, device: Device, state: State | None) -> Operation:
        from tensorprep.tasks.steps.load.run import Decoder

        if not self.codec.is_row_wise:
            return Operation(Decoder(self, self.codec))
        # Small rows are mostly Python's work, at which two threads are slower than one.
        threadsafe = not 0 < self.form.nbytes < _SMALL_BYTES
        return Operation(Decoder(self, self.codec).row_by_row, None, threadsafe, _MOST_ROWS)

    def warm_up(self, device: Device) -> None:
        if (
            self.codec.is_photo and self.filter
        ):  # it resizes faster than NumPy, which many rows repay
            import_module("torch")

    @property
    def _has_whole_images(self) -> bool:
        return self.size == NATIVE and self.codec.is_photo

    @property
    def _placement(self) -> Placement:
        size = None if self.size == NATIVE else self.size
        aspect = size[0] / size[1] if isinstance(size, list) else 1
        region = self.crop, not self.squash and (self.buckets and size, self.buckets, aspect)
        is_whole = size is None or (self.squash and self.crop == 1)
        placement = Placement(None if is_whole else region, (size, self.buckets))
        if (form := self.codec.form).is_volume:  # each field's volumes lie in a place of their own
            placement = Placement(str([self.followed[1:] or [self.field], self._grid]), None)
        if not (self.follows and form.is_annotation):
            return placement
        return placement._replace(marks="boxes" if form.outputs else "pixels")

    def _with_options(self, wishes: Wishes) -> Self:
        usual = ((n, default) for n, default in self.codec.options.items() if n not in self.options)
        options = {name: wishes.agreed(name, default) for name, default in usual} | self.options
        schema = (self.schema or {}) | {
            n: value for n, value in options.items() if value is not None
        }
        form = (step := replace(self, schema=schema)).codec.form
        return replace(step, shape=form.shape or [])

    def _placed(self, wishes: Wishes) -> Self:
        form = self.codec.form
        if not (form.is_annotation or wishes.leader):
            return super().settle(wishes)
        for setting in (name for name in _FOLLOWED if getattr(self, name) is not None):
            raise UsageError(
                f"The step '{self.name}' follows its image. Set `{setting}` on the image's load."
            )
        if leader := wishes.leader:
            return self._on_volume(leader) if form.is_volume else self._following(leader)
        if form.outputs:
            raise UsageError(
                f"The step '{self.name}' follows an image. Add `image: {{use: load}}`."
            )
        return self

    def _on_volume(self, leader: Load) -> Self:
        if not self._grid.items() <= (grid := leader._grid).items():
            raise UsageError(
                f"The step '{self.name}' follows its volume. Set `spacing` or `size` on "
                f"'{leader.name}' alone."
            )
        return replace(
            self,
            schema=(self.schema or {}) | grid,
            shape=[*self.shape[:-3], *leader.shape[1:]],
            follows=[VARIES] * 3,
            followed=[leader.name, leader.field],
        )

    @property
    def _grid(self) -> dict[str, Any]:
        """The options by which it resamples volumes."""
        return {n: value for n, value in (self.schema or {}).items() if n in ("spacing", "sides")}

    def _following(self, leader: Load) -> Self:
        if leader.processor:
            raise UsageError(
                f"The step '{self.name}' cannot follow a model's own processor. Set `size:` on "
                f"'{leader.name}', or load the images a second time and name that in `follows:`."
            )
        channels, _, last = leader.shape
        if 0 < last <= _MOST_COLOURS < channels:
            raise UsageError(
                f"The step '{self.name}' cannot follow '{leader.name}', whose rows are "
                f"{leader.form}. Save them channels first, or as images."
            )
        geometry = {name: getattr(leader, name) for name in _FOLLOWED}
        form, sides = self.codec.form, leader.shape[1:]
        pixels = (leader.form.nbytes or 3 * 512**2) // 3
        masks = _TYPICAL_MASKS * ("masks" in form.outputs) if form.outputs else 1
        return replace(
            self,
            **geometry,
            follows=leader.codec.form.shape,
            followed=[leader.name, leader.field],
            shape=sides if form.shape else [],
            typical_bytes=max(masks * pixels, 256),
        )


def _volume_size(name: str, spec: LoadSpec, form: Form) -> dict[str, list[int]]:
    """Return a load's `size` as the option of a volume's codec."""
    if spec.size == NATIVE:
        return {}
    if spec.spacing:
        raise UsageError(f"`size` and `spacing` each resample the volumes of '{name}'. Remove one.")
    sides: Any = [spec.size] if isinstance(spec.size, int) else [*(spec.size or ())]
    return {"sides": form.sides_for(sides, 3, f"The `size` of '{name}'", name)}
