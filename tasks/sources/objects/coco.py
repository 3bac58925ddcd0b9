"""COCO's JSON files, each with the objects of many images."""

import json
from collections import Counter, defaultdict
from typing import Any

from tensorprep.errors import Reject, UsageError, counted
from tensorprep.tasks.sources.base.encodings import read_text
from tensorprep.tasks.sources.base.walk import text_of
from tensorprep.tasks.sources.objects.annotation import (
    Annotation,
    Object,
    Parsed,
    bounds,
    class_name,
)
from tensorprep.tasks.sources.paths.files import File

_MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError, OverflowError)


def is_json(file: File) -> bool:
    return file.name.lower().endswith((".json", ".json.gz"))


def annotation_files(files: list[File]) -> list[File]:
    """COCO's own keypoints and stuff lie beside its instances, and have boxes too."""
    found = [*filter(is_json, files)]
    instances = [file for file in found if file.name.lower().startswith("instances")]
    folders = {file.id.removesuffix(file.name) for file in instances}
    return sorted(instances + [f for f in found if f.id.removesuffix(f.name) not in folders])


def parse(path: str) -> Parsed:
    text = read_text(path, None, has_lines=False)[0]
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        if '"images"' not in text and '"annotations"' not in text:
            return Parsed()
        raise UsageError(f"{path} is not valid JSON: {error}. Save it again.") from None
    del text
    try:
        return _parsed(content, path) if _has_objects(content) else Parsed()
    except (*_MISSHAPEN, Reject) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UsageError(
            f"{path} is not in COCO's format: {cause}. Each image needs an id and a file_name, "
            "each category an id and a name, and each annotation an image_id."
        ) from None


def _has_objects(content: Any) -> bool:
    if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
        return False
    found = content["annotations"]
    return not found or any("bbox" in own or "segmentation" in own for own in found)


def _parsed(content: dict[str, Any], path: str) -> Parsed:
    names = {_id(own["id"]): class_name(own["name"]) for own in content["categories"]}
    by_image = defaultdict(list)
    for own in content["annotations"]:
        by_image[_id(own["image_id"])].append(own)
    ids = [_id(image["id"]) for image in content["images"]]
    if len(set(ids)) < len(ids):
        twice = Counter(ids).most_common(1)[0][0]
        raise UsageError(f"Two images in {path} have the id {twice}. Give each its own.")
    pairs = zip(ids, content["images"], strict=True)
    parsed = Parsed([_annotation(image, by_image.pop(at, []), names) for at, image in pairs])
    parsed.classes = [names[number] for number in sorted(names, key=lambda n: (len(n), n))]
    if strays := sum(map(len, by_image.values())):
        parsed.warnings.append(
            f"Not used: {counted(strays, 'annotation')} in {path}, whose image_id no image has, "
            f"such as {min(by_image)}."
        )
    return parsed


def _id(given: Any) -> str:
    """Tools write 7, 7.0 or "7"."""
    return str(int(given) if isinstance(given, float) else given)


def _annotation(image: dict[str, Any], given: list[Any], names: dict[str, str]) -> Annotation:
    name = text_of(str(image.get("file_name") or image["coco_url"]).strip()).replace("\\", "/")
    try:
        size = [int(float(image.get(side) or 0)) for side in ("width", "height")]
        return Annotation.of(
            [_object(own, names) for own in given], size if all(size) else None, name
        )
    except Reject as reason:
        return Annotation(name, problem=str(reason))
    except _MISSHAPEN:
        return Annotation(name, problem="a bbox, a segmentation or the image's size is malformed")


def _object(given: dict[str, Any], names: dict[str, str]) -> Object:
    if (category := _id(given.get("category_id"))) not in names:
        raise Reject(f"the category_id {category} is none of the categories")
    outline = given.get("segmentation") or None
    if isinstance(outline, dict):
        outline = {"size": [*map(int, outline["size"])], "counts": outline["counts"]}
    elif outline:
        polygons = outline if isinstance(outline[0], list) else [outline]
        outline = [[*map(float, own)] for own in polygons if own] or None
    if given.get("bbox"):
        left, top, width, height = map(float, given["bbox"])
        box = [left, top, left + width, top + height]
    elif isinstance(outline, list):
        box = bounds(outline)
    else:
        raise Reject("an object has no bbox")
    return Object(names[category], box, outline, bool(int(given.get("iscrowd") or 0)))
