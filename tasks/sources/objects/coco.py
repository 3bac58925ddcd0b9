"""COCO's JSON files, each with the objects of many images."""

import json
import math
import os
from collections import Counter, defaultdict
from functools import partial
from typing import Any, TypeAlias, cast

from tensorprep.errors import Reject, UsageError, counted
from tensorprep.tasks.codecs.objects.annotation import (
    MALFORMED,
    Annotation,
    Parsed,
    bounds,
    class_name,
    distinct,
    stated_size,
)
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.spec import AnnotationSpec
from tensorprep.tasks.sources.objects.annotated import AnnotatedSource
from tensorprep.tasks.sources.objects.boxes import Reading, Written, evidence_of, reading_of
from tensorprep.tasks.sources.objects.entries import NO_SUCH_IMAGE, Entries, Entry
from tensorprep.tasks.sources.objects.finding import image_path, named_in

_Image: TypeAlias = tuple[list[Written], list[int] | None]

_ORDER = "xywh"


class CocoSource(AnnotatedSource):
    """Images with JSON files that each name many of them."""

    name, suffix, wanted = "coco", ".json", "annotations in COCO's JSON"
    refuses = frozenset({"label", "fields", "keypoints", "difficult"})

    @staticmethod
    def entries(files: list[File], spec: AnnotationSpec, cache: PartCache) -> Entries:
        entries = Entries(files, partial(_parse, spec.encoding, spec.boxes), cache)
        entries.schema = {"marks_crowds": True}
        return entries

    def find(self, images: list[File], others: list[File]) -> tuple[Entries, dict[str, Entry]]:
        files = [file for file in others if file.name.lower().endswith((".json", ".json.gz"))]
        # COCO's own keypoints and stuff lie beside its instances, and have boxes too.
        instances = [file for file in files if file.name.lower().startswith("instances")]
        folders = {file.id.removesuffix(file.name) for file in instances}
        apart = [file for file in files if file.id.removesuffix(file.name) not in folders]
        entries = self.entries(sorted(instances + apart), self.spec, self.cache)
        entries.pass_over("other JSON", (f.id for f in files if not entries.by_file.get(f)))
        return entries, named_in(entries, [image.id for image in images])


def _parse(encoding: str | None, order: str | None, path: str) -> Parsed:
    text = read_text(path, encoding, has_lines=False)[0]
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        if '"images"' not in text and '"annotations"' not in text:
            return Parsed()
        raise UsageError(f"{path} is not valid JSON: {error}. Save it again.") from None
    del text
    try:
        return _parsed(content, path, order) if _has_objects(content) else Parsed()
    except (*MALFORMED, Reject) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UsageError(
            f"{path} is not in COCO's format: {cause}. Each image needs an id and a file_name, "
            "each category an id and a name, and each annotation an image_id."
        ) from None


def _has_objects(content: Any) -> bool:
    if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
        return False
    found = content["annotations"]
    return not found or any("bbox" in each or "segmentation" in each for each in found)


def _parsed(content: dict[str, Any], path: str, order: str | None) -> Parsed:
    names = _names(content, path)
    by_image = defaultdict(list)
    for annotation in content["annotations"]:
        by_image[_id(annotation["image_id"])].append(annotation)
    ids = [_id(image["id"]) for image in content["images"]]
    if len(set(ids)) < len(ids):
        twice = Counter(ids).most_common(1)[0][0]
        raise UsageError(f"Two images in {path} have the id {twice}. Give each its own.")
    pairs = zip(ids, content["images"], strict=True)
    images = [(image, _written(image, by_image.pop(at, []), names)) for at, image in pairs]
    evidence = evidence_of([written for _, written in images if not isinstance(written, str)])
    reading = reading_of(Counter(evidence), _ORDER, order, os.path.basename(path))
    parsed = Parsed([_annotation(*image, reading) for image in images], [*names.values()])
    parsed.notes = reading.note(_ORDER, os.path.basename(path))
    if strays := sum(map(len, by_image.values())):
        parsed.skip(NO_SUCH_IMAGE, strays)
        parsed.warnings.append(
            f"Not used: {counted(strays, 'annotation')} in {path}, whose image_id no image has, "
            f"such as {min(by_image)}."
        )
    return parsed


def _id(given: Any) -> str:
    """Return an id as text, whether a tool wrote 7, 7.0 or "7"."""
    return str(int(given) if isinstance(given, float) else given)


def _names(content: dict[str, Any], path: str) -> dict[str, str]:
    """Return each category's name by its id, in the order of the ids."""
    names: dict[str, str] = {}
    for category in content["categories"]:
        number, name = _id(category["id"]), class_name(category["name"])
        if names.setdefault(number, name) != name:
            raise UsageError(
                f"The categories '{names[number]}' and '{name}' in {path} both have the id "
                f"{number}. Give each its own, in its annotations too."
            )
    # Roboflow lists a group of classes as category 0, which may be named like one of them.
    is_group = any(c.get("supercategory") == names.get("0", "") for c in content["categories"])
    is_repeated = is_group and [*names.values()].count(names.get("0", "")) > 1
    if is_repeated and all(_id(each.get("category_id")) != "0" for each in content["annotations"]):
        del names["0"]
    return distinct(dict(sorted(names.items(), key=lambda item: (len(item[0]), item[0]))))


def _written(image: dict[str, Any], given: list[Any], names: dict[str, str]) -> _Image | str:
    """Return an image's objects and its size, or why they cannot be read."""
    try:
        size = stated_size(image.get("width"), image.get("height"))
        return [_object(each, names) for each in given], size
    except Reject as reason:
        return str(reason)
    except MALFORMED:
        return "a bbox, a segmentation or the image's size is malformed"


def _annotation(image: dict[str, Any], written: _Image | str, reading: Reading) -> Annotation:
    name = image_path(image.get("file_name") or image["coco_url"])
    if isinstance(written, str):
        return Annotation(name, problem=written)
    try:
        return reading.annotation(*written, name)
    except Reject as reason:
        return Annotation(name, problem=str(reason))


def _object(given: dict[str, Any], names: dict[str, str]) -> Written:
    if (category := _id(given.get("category_id"))) not in names:
        raise Reject(f"the category_id {category} is none of the categories")
    outline = given.get("segmentation") or None
    if isinstance(outline, dict):
        outline = {"size": [*map(int, outline["size"])], "counts": outline["counts"]}
    elif outline:
        polygons = outline if isinstance(outline[0], list) else [outline]
        outline = [[*map(float, polygon)] for polygon in polygons if polygon] or None
    numbers = [*map(float, given.get("bbox") or ())] or None
    if not (numbers or isinstance(outline, list)):
        raise Reject("an object has no bbox")
    if len(numbers or bounds(cast(Any, outline))) != 4:
        raise ValueError
    area, more = given.get("area"), given.get("attributes")
    return Written(
        names[category],
        numbers,
        outline,
        bool(int(given.get("iscrowd") or 0)),
        _number(area, math.nan),
        _number(more.get("rotation"), 0) if isinstance(more, dict) else 0,  # as CVAT has it
    )


def _number(given: Any, otherwise: float) -> float:
    try:
        return float(given)
    except (TypeError, ValueError):
        return otherwise
