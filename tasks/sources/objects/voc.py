"""Pascal VOC's XML files, one for each image."""

import math
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

from tensorprep.errors import Reject, UsageError
from tensorprep.tasks.codecs.objects.annotation import Annotation, Parsed, class_name
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.spec import AnnotationSpec
from tensorprep.tasks.sources.objects.annotated import AnnotatedSource
from tensorprep.tasks.sources.objects.boxes import Reading, Written, evidence_of, reading_of
from tensorprep.tasks.sources.objects.entries import Entries

_ORDER = "xyxy"
_CORNERS, _TURNED = ("xmin", "ymin", "xmax", "ymax"), ("cx", "cy", "w", "h", "angle")


class VocSource(AnnotatedSource):
    """Images, each with an XML file of its name."""

    name, suffix, wanted = "voc", ".xml", "Pascal VOC's .xml files"
    refuses = frozenset({"label", "fields", "keypoints"})

    @staticmethod
    def entries(files: list[File], spec: AnnotationSpec, cache: PartCache) -> Entries:
        def read(reading: Reading) -> Entries:
            return Entries(files, partial(_parse, spec.encoding, spec.difficult, reading), cache)

        entries = read(usual := Reading(_ORDER))
        if (reading := reading_of(entries.evidence, _ORDER, spec.boxes, "the .xml files")) != usual:
            entries = read(reading)
        entries.notes += reading.note(_ORDER, "the .xml files")
        entries.schema = {"marks_difficult": True} if spec.difficult else {}
        return entries


def _parse(encoding: str | None, tells_difficult: bool, reading: Reading, path: str) -> Parsed:
    parsed = Parsed()
    try:
        root = ElementTree.fromstring(read_text(path, encoding)[0].lstrip())
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if root.tag != "annotation":
            raise Reject("the file is no Pascal VOC annotation")
        size = [
            round(_number(root.findtext(f"size/{side}") or "0")) for side in ("width", "height")
        ]
        objects = [_object(each, tells_difficult) for each in root.findall("object")]
        parsed.evidence = evidence_of([image := (objects, size if all(size) else None)])
        annotation = reading.annotation(*image)
    except (ElementTree.ParseError, UsageError) as error:
        annotation = Annotation(problem=f"the file is no whole XML text ({error})")
    except (ValueError, OverflowError):
        annotation = Annotation(problem="a bndbox or the size is not all numbers")
    except Reject as reason:
        annotation = Annotation(problem=str(reason))
    return replace(parsed, annotations=[annotation])


def _object(element: ElementTree.Element, tells_difficult: bool) -> Written:
    """Return an object with its corners as they are written, as torchvision takes them."""
    if element.find("bndbox") is None and element.find("robndbox") is not None:  # roLabelImg's
        x, y, width, height, angle = (
            _number(element.findtext(f"robndbox/{n}") or "") for n in _TURNED
        )
        box, degrees = (
            [x - width / 2, y - height / 2, x + width / 2, y + height / 2],
            math.degrees(angle),
        )
    else:
        box = [_number(element.findtext(f"bndbox/{corner}") or "") for corner in _CORNERS]
        degrees = _number(element.findtext("attributes/attribute[name='rotation']/value") or "0")
    flag = (element.findtext("difficult") or "").strip().lower()
    is_difficult = tells_difficult and flag in ("1", "true")
    return Written(
        class_name(element.findtext("name")), box, degrees=degrees, is_difficult=is_difficult
    )


def _number(text: str) -> float:
    return float(text.replace(",", "."))
