"""Key an augment step by its transforms."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.card import Wishes
from tensorprep.tasks.core.form import Form, require_aligned, require_no_records
from tensorprep.tasks.core.operation import Operation, on_tensors
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.settings import listed
from tensorprep.tasks.core.step import Needs, Scope, detail, transient
from tensorprep.tasks.steps.augment.transforms import build_transforms, in_full
from tensorprep.tasks.steps.own import CodeSpec, CodeStep, as_json

if TYPE_CHECKING:
    pass

MAX_EPOCHS = 1000
_MOVING = re.compile("Affine|Aug|Crop|Elastic|Flip|Pad|Perspective|Resize|Rotat|ScaleJ|Size|Zoom")


class AugmentSpec(CodeSpec):
    transforms: Annotated[list[Any], listed, Field(min_length=1)]
    eval: Annotated[list[Any], listed] = Field([], description="For val and test rows.")
    epochs: int = Field(1, gt=0, le=MAX_EPOCHS, description="Copies of the training rows.")
    seed: int = 0


class Augment(CodeStep):
    kind = "augment"
    spec = AugmentSpec
    takes_several = True

    eval: list[Any] | None = None  # None, like `transforms`, if `own_code` holds them
    transforms: list[Any] | None = None
    seed: int
    outputs: list[str] | None = None  # one for each input, if there are several
    has_eval: bool = detail(stored_as="eval")
    moves_pixels: bool = detail(False)  # as far as the transforms' names tell
    epochs: int = transient(1)

    @classmethod
    def from_spec(cls, name: str, spec: AugmentSpec, scope: Scope) -> Self:
        step = cls(name=name, seed=spec.seed, has_eval=bool(spec.eval), epochs=spec.epochs)
        given = {"transforms": spec.transforms} | ({"eval": spec.eval} if spec.eval else {})
        given = {part: in_full(name, items, scope.folder) for part, items in given.items()}
        step, plain = replace(step, moves_pixels=bool(_MOVING.search(str(given)))), as_json(given)
        # Trying the transforms out takes torch, which a plan does without once it has seen them.
        if not (plain and scope.index.get("transforms", digest(plain))):
            for transforms in given.values():
                build_transforms(name, transforms)
            scope.index.put("transforms", {digest(plain): True})
        if plain:
            return replace(step, **plain[0])
        return step.holding(spec.own_code(name, given, {}, scope), scope.index)

    def settle(self, wishes: Wishes) -> Self:
        require_no_records(self.name, self.input_forms)
        if all(form.is_annotation for form in self.input_forms):
            raise UsageError(
                f"The step '{self.name}' has to move '{self.references[0]}' with its image. Give "
                f"it `input: [{self.above[-1].leader or 'image'}, {self.references[0]}]`."
            )
        if self.reads_features and self.moves_pixels and self.transforms:
            raise UsageError(
                f"The transforms of '{self.name}' move pixels, and would mix up a table's columns. "
                "Give it a function of your own."
            )
        outputs = self.outputs_named_by_inputs()
        require_aligned(dict(zip(self.references, self.input_forms, strict=True)))
        return replace(self, outputs=outputs)

    @property
    def form(self) -> Form:
        if not self.outputs:
            return self._made_of(self.given)
        outputs = dict(zip(self.outputs, map(self._made_of, self.input_forms), strict=True))
        return Form(listed=any(form.outputs for form in self.input_forms), outputs=outputs)

    @property
    def needs(self) -> Needs:
        return Needs(epochs=self.epochs, training_only=not self.has_eval)

    def open(self, device: Device, state: State | None) -> Operation:
        from tensorprep.tasks.steps.augment.run import Augmenter, Joint

        # Two augment steps in a row must not make the same draws.
        stream = self.seed, 1 + sum(isinstance(step, Augment) for step in self.above)
        augment = Augmenter(self, stream)
        apply = (
            Joint(self, self.outputs, augment) if self.outputs else on_tensors(self.name, augment)
        )
        # Threads would share the global generators.
        return Operation(apply, augment.batch_size, threadsafe=False)

    def _made_of(self, given: Form) -> Form:
        given = given.moved_by(self.name) if self.moves_pixels or self.outputs else given
        if given.outputs:
            return given
        shape = None if self.has_eval else given.shape
        return Form(
            given.dtype, shape, content=given.content, rate=given.rate, placement=given.placement
        )
