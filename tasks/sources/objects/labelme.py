"""LabelMe's JSON files, one for each image."""

import base64
import io
import json
import math
from functools import partial
from typing import Any

import numpy as np

from tensorprep.errors import Reject, UsageError
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.objects import shapes
from tensorprep.tasks.codecs.objects.annotation import Annotation, Parsed
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.spec import AnnotationSpec
from tensorprep.tasks.sources.objects.annotated import AnnotatedSource
from tensorprep.tasks.sources.objects.entries import Entries

_IGNORED = "__ignore__"  # LabelMe's label for a region that is no object


class LabelMeSource(AnnotatedSource):
    """Images, each with a JSON file of its name."""

    name, suffix, wanted = "labelme", ".json", "LabelMe's .json files"
    refuses = frozenset({"label", "fields", "boxes", "keypoints", "difficult"})

    @staticmethod
    def entries(files: list[File], spec: AnnotationSpec, cache: PartCache) -> Entries:
        return Entries(files, partial(_parse, spec.encoding), cache)


def _parse(encoding: str | None, path: str) -> Parsed:
    try:
        content = json.loads(read_text(path, encoding, has_lines=False)[0])
    except (ValueError, RecursionError, UsageError) as error:
        return Parsed([Annotation(problem=f"the file is no whole JSON text ({error})")])
    if not (isinstance(content, dict) and isinstance(content.get("shapes"), list)):
        return Parsed([Annotation(problem="the file is no LabelMe annotation")])
    drawn = ((shape["label"], shape.get("group_id"), _shape(shape)) for shape in content["shapes"])
    width, height = content.get("imageWidth"), content.get("imageHeight")
    return Parsed([shapes.annotation_of(drawn, width, height)])


def _shape(given: dict[str, Any]) -> shapes.Shape | str:
    kind, points = given.get("shape_type") or "polygon", given["points"]
    match _IGNORED if given["label"] == _IGNORED else kind:
        case "polygon":
            return shapes.polygon(points)
        case "rectangle":
            return shapes.box(points)
        case "circle":  # its centre, and a point on its rim
            return shapes.ellipse(points[0], [math.dist(*points)] * 2)
        case "mask":
            return shapes.patch(_pixels(given["mask"]), *map(int, points[0]))
        case other:
            return str(other)


def _pixels(encoded: str) -> Array:
    """Return which pixels are marked in a PNG file that is given in base 64."""
    from tensorprep.tasks.codecs.images.formats import BAD_CONTENT, open_image  # a rerun needs none

    try:
        image = open_image(io.BytesIO(base64.b64decode(encoded)), "PNG", "a mask")
        shapes.require_small(*image.size)
        return np.asarray(np.atleast_3d(np.asarray(image))[..., :3].any(2))
    except BAD_CONTENT:
        raise Reject("a mask is no whole PNG file") from None
