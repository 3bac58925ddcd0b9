"""An image's objects as a field."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tensorprep.errors import Reject, UsageError
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.objects.annotation import Annotation, Object, class_name
from tensorprep.tasks.codecs.objects.outlines import mask_of
from tensorprep.tasks.core.codec import Codec, require_batch
from tensorprep.tasks.core.form import VARIES, Form
from tensorprep.tasks.core.geometry.view import UPRIGHT, View, turned_size
from tensorprep.tasks.core.samples import Samples, unwrapped


class ObjectsCodec(Codec):
    """Decodes objects. The schema's `marks_crowds` and `marks_difficult` each add an output."""

    name = description = "objects"
    default_steps = ("load",)
    is_slow = is_row_wise = True
    options: ClassVar[dict[str, Any]] = {"masks": False, "crowds": True}

    @property
    def form(self) -> Form:
        outputs = {
            "boxes": Form("float32", [VARIES, 4], listed=True),
            "labels": Form("int64", [VARIES], listed=True, content="classes"),
        }
        if self.schema.get("masks"):
            outputs["masks"] = Form("uint8", [VARIES] * 3, listed=True)
        if self.schema.get("marks_crowds") and self.schema.get("crowds", True):
            outputs["iscrowd"] = Form("int64", [VARIES], listed=True)
        if self.schema.get("marks_difficult"):
            outputs["difficult"] = Form("int64", [VARIES], listed=True)
        return Form(listed=True, content="objects", outputs=outputs)

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        try:
            return [Annotation.of(_objects(**row), None).sample for row in given]
        except Reject as reason:
            raise UsageError(f"Cannot transform an image's objects: {reason}.") from None
        except (TypeError, ValueError):
            raise UsageError(
                'Give an image\'s objects as {"boxes": [[left, top, right, bottom], ...], '
                '"labels": ["a class", ...]}.'
            ) from None

    def decode_row(
        self, sample: Any, view: View | None, notice: Callable[[str], None]
    ) -> dict[str, Any]:
        assert view
        text, amendment = unwrapped(sample)
        content = json.loads(text)
        objects = [Object(*values) for values in content["objects"]]
        objects = [each for each in objects if self.schema["crowds"] or not each.is_crowd]
        size, turn, unit = _frame(content["size"], view, amendment.get("upright"))
        corners = np.array([each.box for each in objects]).reshape(-1, 4) * np.tile(unit, 2)
        boxes = view.boxes(corners, turn).astype(np.float32)
        if not (is_seen := (boxes[:, :2] < boxes[:, 2:]).all(1)).all():
            notice("Objects that lie outside the loaded picture were left out of {}.")
        objects = [objects[at] for at in np.flatnonzero(is_seen)]
        row = {"boxes": boxes[is_seen], "labels": [each.name for each in objects]}
        row["iscrowd"] = np.array([each.is_crowd for each in objects], np.int64)
        row["difficult"] = np.array(content.get("difficult") or [0] * len(boxes), np.int64)[is_seen]
        if self.schema["masks"]:
            masks = row["masks"] = np.empty((len(objects), view.down.kept, view.across.kept), "u1")
            for mask, each in zip(masks, objects, strict=True):
                mask[:] = view.pixels(mask_of(_outline(each, unit), *size), turn)
        return row


def _objects(boxes: Any, labels: Any) -> list[Object]:
    if not all(isinstance(name, str) for name in labels):
        raise TypeError
    corners = np.sort(np.asarray(boxes, float).reshape(-1, 2, 2), axis=1).reshape(-1, 4).tolist()
    return [Object(class_name(name), box) for name, box in zip(labels, corners, strict=True)]


def _frame(stated: Any, view: View, is_upright: bool | None) -> tuple[tuple[int, int], int, Array]:
    """Return the size that the places are for, the turn that they need, and their pixel unit."""
    if stated == "unit":
        return view.size, UPRIGHT, np.array(view.size)
    size = (stated[0], stated[1]) if stated else turned_size(view.size, view.turn)
    if (turn := view.turn_for(size)) is None:
        raise Reject(
            f"the places are for {size[0]} x {size[1]} pixels, but the image has "
            f"{view.size[0]} x {view.size[1]}"
        )
    if is_upright is not None:
        turn = UPRIGHT if is_upright else view.turn
        size = turned_size(view.size, turn)
    return size, turn, np.ones(2)


def _outline(shown: Object, unit: Array) -> Any:
    if not shown.outline:
        raise Reject(f"a {shown.name} has no outline, which `masks: true` needs")
    if isinstance(shown.outline, dict):
        return shown.outline
    return [polygon * np.resize(unit, len(polygon)) for polygon in shown.outline]
