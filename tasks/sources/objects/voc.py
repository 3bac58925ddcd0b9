"""Pascal VOC's XML files, one for each image."""

from xml.etree import ElementTree

from tensorprep.errors import Reject, UsageError
from tensorprep.tasks.sources.base.encodings import read_text
from tensorprep.tasks.sources.objects.annotation import Annotation, Object, Parsed, class_name

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def parse(path: str) -> Parsed:
    try:
        root = ElementTree.fromstring(read_text(path, None)[0].lstrip())
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if root.tag != "annotation":
            raise Reject("the file is no Pascal VOC annotation")
        size = [
            round(_number(root.findtext(f"size/{side}") or "0")) for side in ("width", "height")
        ]
        objects = [_object(own) for own in root.findall("object")]
        return Parsed([Annotation.of(objects, size if all(size) else None)])
    except (ElementTree.ParseError, UsageError) as error:
        return Parsed([Annotation(problem=f"the file is no whole XML text ({error})")])
    except (ValueError, OverflowError):
        return Parsed([Annotation(problem="a bndbox or the size is not all numbers")])
    except Reject as reason:
        return Parsed([Annotation(problem=str(reason))])


def _object(element: ElementTree.Element) -> Object:
    """Its corners are taken as they are written, as torchvision takes them."""
    box = [_number(element.findtext(f"bndbox/{corner}") or "") for corner in _CORNERS]
    return Object(class_name(element.findtext("name")), box)


def _number(text: str) -> float:
    return float(text.replace(",", "."))
