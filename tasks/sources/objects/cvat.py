"""The XML files that CVAT exports as "CVAT for images", each with the objects of many images."""

from functools import partial
from xml.etree import ElementTree

import numpy as np

from tensorprep.errors import Reject, UsageError
from tensorprep.tasks.codecs.objects import shapes
from tensorprep.tasks.codecs.objects.annotation import Annotation, Parsed, class_name
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.spec import AnnotationSpec
from tensorprep.tasks.sources.objects.annotated import AnnotatedSource
from tensorprep.tasks.sources.objects.entries import Entries, Entry
from tensorprep.tasks.sources.objects.finding import image_path, named_in


class CvatSource(AnnotatedSource):
    """Images with the annotations.xml of a job, a task or a project, or with several such files."""

    name, suffix, wanted = "cvat", ".xml", "annotations in CVAT's XML"
    refuses = frozenset({"label", "fields", "boxes", "keypoints", "difficult"})

    @staticmethod
    def entries(files: list[File], spec: AnnotationSpec, cache: PartCache) -> Entries:
        return Entries(files, partial(_parse, spec.encoding), cache)

    def find(self, images: list[File], others: list[File]) -> tuple[Entries, dict[str, Entry]]:
        files = [file for file in others if file.suffix == self.suffix]
        entries = self.entries(files, self.spec, self.cache)
        return entries, named_in(entries, [image.id for image in images], may_lack_suffixes=True)


def _parse(encoding: str | None, path: str) -> Parsed:
    if "<annotations" not in (text := read_text(path, encoding, has_lines=False)[0]):
        return Parsed()
    try:
        root = ElementTree.fromstring(text.lstrip())
        # The points of a skeleton are labels too, which name it as their parent.
        labels = (e for e in root.iterfind("meta/*/labels/label") if not e.findtext("parent"))
        classes = [class_name(label.findtext("name")) for label in labels]
    except (ElementTree.ParseError, Reject) as error:
        raise UsageError(f"Cannot read {path} as CVAT's XML: {error}. Export it again.") from None
    if root.find("track") is not None:
        raise UsageError(
            f'{path} has the tracks of a video. Export it from CVAT as "CVAT for images", with '
            "its images, which gives each frame its own shapes."
        )
    subset = root.findtext("meta/*/subset") or ""
    return Parsed([_annotation(image, subset) for image in root.iterfind("image")], classes)


def _annotation(image: ElementTree.Element, subset: str) -> Annotation:
    groups = (None if (group := e.get("group_id")) in ("", "0") else group for e in image)
    drawn = zip((e.get("label") for e in image), groups, map(_shape, image), strict=True)
    name = image_path(image.get("name", ""))
    found = shapes.annotation_of(drawn, image.get("width"), image.get("height"), name)
    return found._replace(subset=image.get("subset", subset).strip())


def _shape(element: ElementTree.Element) -> shapes.Shape | str:
    given, degrees = element.attrib, float(element.get("rotation") or 0)
    match element.tag:
        case "box":
            return shapes.box([[given["xtl"], given["ytl"]], [given["xbr"], given["ybr"]]], degrees)
        case "polygon":
            return shapes.polygon([point.split(",") for point in given["points"].split(";")])
        case "ellipse":
            return shapes.ellipse([given["cx"], given["cy"]], [given["rx"], given["ry"]], degrees)
        case "mask":  # runs of clear and of marked pixels in turn, row by row within its box
            left, top, width, height = (int(given[n]) for n in ("left", "top", "width", "height"))
            shapes.require_small(width, height)
            if sum(runs := [*map(int, given["rle"].split(","))]) != width * height:
                raise Reject(f"a mask's runs do not fill {width} x {height} pixels")
            pixels = np.repeat(np.arange(len(runs)) % 2 > 0, runs)
            return shapes.patch(pixels.reshape(height, width), left, top)
        case other:
            return other
