"""Find the model of an embed step, and key the step by its weights."""

from __future__ import annotations

import math
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from pydantic import Field, PositiveInt, field_validator

from tensorprep.errors import UsageError, missing_extra
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.format.state import State
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.card import Card, Wishes
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.form import TEXT, VARIES, Form, require_no_records
from tensorprep.tasks.core.operation import Fitter, Operation, as_texts
from tensorprep.tasks.core.runtime.devices import CPU, Device
from tensorprep.tasks.core.settings import StepSpec, quoted
from tensorprep.tasks.core.step import Needs, Scope, detail, transient
from tensorprep.tasks.core.user_code import UserCode
from tensorprep.tasks.models import timm_models
from tensorprep.tasks.models.card import DEFAULT_MODELS, TEXT_LIBRARY
from tensorprep.tasks.models.describe import WrongKindError, describe
from tensorprep.tasks.steps.embed.usage import usage_of
from tensorprep.tasks.steps.own import CodeSpec, CodeStep, is_own_code, possible_keys, resolved

if TYPE_CHECKING:
    from tensorprep.storage.batch import Batch
    from tensorprep.tasks.steps.embed.engines import Engine

Precision: TypeAlias = Literal["fp32", "bf16", "fp16", "int8"]

_CALIBRATION_ROWS = 16
_TEXTS_IN_A_TASK = 2048
_TEXTS_SORTED = 256  # enough for many to have the same length
_TEXT_BYTES_AT_ONCE = 2**17  # some seconds' work for a CPU


class EmbedSpec(CodeSpec):
    model: Any = Field(None, description="A model's name or folder, or an nn.Module.")
    weights: Path | None = Field(None, description="A file of weights to use with that model.")
    revision: str | None = Field(None, description="A commit, tag or branch on the Hub.")
    precision: Precision = "fp32"
    runtime: Literal["auto", "torch"] = Field("auto", description="auto may use ONNX Runtime.")
    batch_size: PositiveInt | None = Field(None, description="By default chosen for the device.")
    truncate: bool = Field(False, description="Embed only the start of a long text.")

    @field_validator("model", mode="before")
    @classmethod
    def _path_as_text(cls, given: Any) -> Any:
        if given == "":
            raise ValueError("is empty")
        return os.fspath(given) if isinstance(given, os.PathLike) else given


class Embed(CodeStep):
    kind = "embed"
    spec = EmbedSpec
    takes_arrays = True
    is_made_first = True  # a network's module may set torch's default dtype

    weights: str  # the card's digest
    precision: str
    resize: bool | None = None
    fp32_stem: bool | None = None  # under bf16, the first convolution keeps its precision
    truncate: bool | None = None
    document: dict[str, str] | None = None  # the prompt and route for rows, unless the default
    piece_samples: int | None = None  # of a sound, if the model hears less than most
    query: dict[str, str] | None = detail()  # the prompt and route for search, unless the rows'
    in_pieces: bool | None = detail()  # for long texts; versions that lack it truncate
    batch_size: int | None = detail()
    runtime: str = detail()
    card: Card = transient()
    run: str = transient()  # between runs, a module may change in ways that a `version` hides

    @classmethod
    def from_spec(cls, name: str, spec: EmbedSpec, scope: Scope) -> Self:
        given = spec.model_dump(include={"precision", "batch_size", "runtime"})
        if is_own_code(spec.model):
            card, given["own_code"] = _own_network(name, spec, scope)
            given["location"] = spec.location(spec.model, scope)
        else:
            card = _named_model(name, spec, scope)
            given |= usage_of(card, scope.index)
            if spec.precision == "bf16" and card.library != TEXT_LIBRARY:
                given["fp32_stem"] = True
        if card.library == TEXT_LIBRARY:
            given |= {"truncate": spec.truncate or None, "in_pieces": not spec.truncate}
        elif spec.truncate:
            raise UsageError(f"`truncate` is for text models. Remove it from '{name}'.")
        return cls(name=name, weights=card.digest, card=card, run=uuid.uuid4().hex, **given)

    @classmethod
    def from_record(cls, record: StepRecord, **transients: Any) -> Self:
        return super().from_record(
            record, card=Card(**record.model), run=uuid.uuid4().hex, **transients
        )

    @classmethod
    def template(cls, field: Form, model: str | None) -> list[str]:
        branch = "# big: {use: embed, input: normalise, model: timm/resnet50.a1_in1k}   # a branch"
        return [
            "embed:",
            f"  model: {quoted(model or DEFAULT_MODELS[_taken(field)])}",
            "  # precision: bf16   # faster on a GPU",
            *[branch] * field.has_any_size,
        ]

    def settle(self, wishes: Wishes) -> Self:
        require_no_records(self.name, self.input_forms)
        if "packed" in self.card.inputs:
            self._require_untouched()
        if self.precision == "int8":
            self._require_onnx()
        if rate := self.card.inputs.get("rate"):
            self._require_sound(rate)
        # Small arrays are stored as they are, and enlarged on their way into the model.
        resizes = "size" in self.card.inputs and not self.origin.form.resized
        return replace(self, resize=resizes or None)

    @property
    def form(self) -> Form:
        return Form("float32", [self.card.width])

    @property
    def needs(self) -> Needs:
        needs = Needs(model=self.card, accelerator=True, low_precision=self.precision != "fp32")
        if self.card.library == TEXT_LIBRARY:
            return replace(needs, task_rows=_TEXTS_IN_A_TASK)
        if self.precision != "int8":
            return needs
        needs = replace(needs, accelerator=False, fit=True, frozen=True)
        return replace(needs, fit_rows=_CALIBRATION_ROWS, fit_version=3)

    def is_same_code(self, code: UserCode, index: Index) -> bool:
        return self.weights in map(digest, possible_keys(code, index))

    def correction(self) -> Callable[[Batch], bool] | None:
        """Return a test for long texts, which an early release cut off and did not average."""
        if not self.in_pieces or self.document:
            return None

        @cache
        def engine() -> Engine:
            return replace(self, precision="fp32")._engine(CPU, None)

        return lambda batch: engine().is_any_long(as_texts(self.name, batch.values))

    def open(self, device: Device, state: State | None) -> Operation:
        from tensorprep.tasks.steps.embed.run import Embedder, text_operation

        in_pieces, texts = bool(self.in_pieces), self._texts_at_once
        if graph := (engine := self._engine(device, state)).text_graph:
            rows = min(_TEXTS_SORTED, texts)
            return text_operation(self.name, graph, self.batch_size, rows, in_pieces=in_pieces)
        if engine.needs_torch:  # before any thread starts, so that each gets one core
            import_module("torch")
        sides = (self.origin.form.shape or [])[-2:]
        pixels = 224**2 if self.resize or VARIES in sides else math.prod(sides)
        embedder = Embedder(self, engine, self.batch_size, pixels, in_pieces=in_pieces)
        rows = min(embedder.rows_wanted, texts) if device.type == "cpu" else embedder.rows_wanted
        return Operation(embedder, rows, embedder.is_threadsafe)

    def warm_up(self, device: Device) -> None:
        if not self.own_code and self.precision != "int8":
            shape = self.given.shape or []
            is_image = len(shape) == 3 and all(side > 0 for side in shape)
            self._engine(device, None).warm_up(shape if is_image else None)

    def fitter(self, codec: Codec) -> Fitter:
        from tensorprep.tasks.steps.embed.engines import Calibration

        return Calibration(self.name, self._engine(CPU, None))

    @property
    def _texts_at_once(self) -> int:
        """The texts in a batch: fewer if they are long, so that rows reach the disk soon."""
        typical = self.given.typical_bytes if self.in_pieces else 0
        return max(_TEXT_BYTES_AT_ONCE // max(typical, 1), 1)

    def _engine(self, device: Device, state: State | None) -> Engine:
        from tensorprep.tasks.steps.embed.engines import Engine, UserNetwork

        network = UserNetwork(self.own_code.target, self.name, self.run) if self.own_code else None
        arguments = {"piece_samples": self.piece_samples} if self.piece_samples else self.document
        how = self.precision, self.runtime, bool(self.resize), device, state, arguments
        return Engine(self.card, network, *how, fp32_stem=bool(self.fp32_stem))

    def _require_onnx(self) -> None:
        is_for_images = self.card.library != "module" and {"size", "processor"} & {
            *self.card.inputs
        }
        if not is_for_images or self.runtime == "torch":
            raise UsageError(
                f"int8 is for named image models in ONNX Runtime. Give '{self.name}' another "
                "`precision`."
            )
        if not all(map(find_spec, ("onnx", "onnxruntime"))):
            raise missing_extra("`precision: int8`", "onnx onnxruntime", "onnx")

    def _require_sound(self, rate: int) -> None:
        if self.given.content not in (None, "sound"):
            raise UsageError(
                f"{self.card.name} takes the sound itself. Give '{self.name}' "
                f"`input: {self.origin.name}`."
            )
        if (given := self.input_rate or rate) != rate:
            raise UsageError(
                f"{self.card.name} takes sound at {rate:,} Hz, not {given:,}. Give "
                f"'{self.above[-1].name}' `rate: {rate}`."
            )

    def _require_untouched(self) -> None:
        first = self.origin
        between = self.above[: self.above.index(first)]
        for step in between:
            if step.settings() != {"stats": self.card.inputs["stats"]}:
                raise UsageError(
                    f"{self.card.name} takes the output of its library's processor, which is no "
                    f"picture for '{step.name}' to change. Give '{self.name}' "
                    f"`input: {first.name}`."
                )


def _taken(form: Form) -> str:
    """Return the kind of model that a field needs: "image", "text" or "sound"."""
    return "text" if form.dtype == TEXT else "sound" if form.content == "sound" else "image"


def for_queries(record: StepRecord) -> StepRecord:
    """Return a step's record with its model's query prompt, if it has one, for a search."""
    if record.kind != Embed.kind or (query := record.details.get("query")) is None:
        return record
    return replace(record, settings=record.settings | {"document": query})


def with_precision(specs: dict[str, StepSpec], precision: str) -> dict[str, StepSpec]:
    embeds = {name: spec for name, spec in specs.items() if isinstance(spec, EmbedSpec)}
    if not embeds:
        raise UsageError("--precision is for models, and no step embeds. Leave it out.")
    changes = {"precision": precision}
    return specs | {name: spec.model_copy(update=changes) for name, spec in embeds.items()}


def _named_model(name: str, spec: EmbedSpec, scope: Scope) -> Card:
    if spec.version or spec.files:
        raise UsageError(f"`version` and `files` of '{name}' are for a module of your own.")
    if spec.weights and not spec.model:
        raise UsageError(f"The step '{name}' has `weights:`; name their architecture in `model:`.")
    form, may_differ = scope.codec.form, scope.is_below_own_code and spec.model
    if form.columns is not None and not may_differ:
        raise UsageError(
            f"The model of '{name}' cannot embed a table's numbers. Name a column with --text."
        )
    if form.is_volume and not may_differ:
        raise UsageError(
            f"The step '{name}' has a model for images, and reads volumes. Give it a 3-D module of "
            "your own as its `model`, or make slices in a step above it."
        )
    usual = _taken(form)
    model = spec.model or DEFAULT_MODELS[usual]
    card = partial(
        describe, model, spec.weights, spec.revision, base=scope.folder, index=scope.index
    )
    try:
        return card(takes=usual)
    except WrongKindError:
        for other in sorted(DEFAULT_MODELS.keys() - {usual}) if may_differ else ():
            with suppress(WrongKindError):
                return card(takes=other)
        raise


def _own_network(name: str, spec: EmbedSpec, scope: Scope) -> tuple[Card, UserCode]:
    from torch import nn

    from tensorprep.tasks.models.checks import fitting_inputs

    network = resolved(spec.model, scope)
    if not isinstance(network, nn.Module) or spec.weights or spec.revision:
        raise UsageError(
            f"The model of '{name}' must be a name, or an nn.Module that has its weights already. "
            "For a function, use it as a step of its own."
        )
    code = spec.own_code(name, network, {}, scope)
    config = getattr(network, "pretrained_cfg", None)  # timm's models say what they expect
    kind, inputs = type(network).__name__, {}
    if isinstance(config, dict):
        inputs = timm_models.inputs(config)
        if not timm_models.is_usual(config) or timm_models.takes_grey(network):
            inputs = fitting_inputs(kind, inputs, timm_models.recipe(network))
    return Card(kind, "module", digest(code.settings(scope.index)), inputs), code
