"""YOLO's text files, one for each image, and the files that name their classes."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, cast

from tensorprep.errors import Reject, UsageError, some
from tensorprep.tasks.codecs.objects.annotation import Annotation, Parsed, class_name, distinct
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.sources.base.spec import AnnotationSpec
from tensorprep.tasks.sources.base.split_words import SPLIT_OF_WORD
from tensorprep.tasks.sources.objects import yolo_lines
from tensorprep.tasks.sources.objects.boxes import MOST_OUTSIDE, UNIT, Reading, Written, evidence_of

_NAMES = re.compile(r".*\.(names|labels|ya?ml)|_?(classes|labels|names)\.txt", re.IGNORECASE)
_MAX_CLASS = 100_000
_LINES_JUDGED = 16  # of a file's long ones
ORDER = "cxcywh"


@dataclass
class Config:
    """Without names, a class is named by its number."""

    names: dict[int, str] = field(default_factory=dict)
    splits: dict[str, int] = field(default_factory=dict)  # by folder or list
    has_keypoints: bool = False

    def parse(self, form: yolo_lines.Form, reading: Reading, path: str) -> Parsed:
        evidence = Counter[str]()
        try:
            texts = enumerate(read_text(path, None)[0].split("\n"), 1)
            lines = [self._line(n, cells) for n, text in texts if (cells := _cells(text))]
            long = [places for *_, places in lines if len(places) > yolo_lines.LONGEST_BOX]
            evidence = yolo_lines.evidence_of(long[:_LINES_JUDGED])
            objects = [_object(*line, form) for line in lines]
            evidence.update(evidence_of([(objects, UNIT)]))
            annotation = reading.annotation(objects, UNIT)
        except UsageError:
            annotation = Annotation(problem="the file is not text")
        except Reject as reason:
            annotation = Annotation(problem=str(reason))
        return Parsed([annotation], evidence=dict(evidence))

    def _line(self, line: int, cells: list[str]) -> tuple[int, str, list[float]]:
        """Its number, its class, and the numbers after that."""
        try:
            number, *places = map(float, cells)
        except ValueError:
            raise Reject(f"line {line} is not all numbers") from None
        if len(places) < 4 or not (0 <= number < _MAX_CLASS and number.is_integer()):
            raise Reject(f"line {line} is not a class's number with a box or a polygon")
        if self.names and number not in self.names:
            raise Reject(f"line {line} has the class {number:g}, which has no name")
        return line, self.names.get(int(number), str(int(number))), places


def _object(line: int, name: str, places: list[float], form: yolo_lines.Form) -> Written:
    is_polygon = len(places) > yolo_lines.LONGEST_BOX and form != "boxes"
    if is_polygon and form == ("odd", "even")[len(places) % 2]:
        raise Reject(f"line {line} has a number more or less than the other polygons")
    places = places[: len(places) // 2 * 2 if is_polygon else 4]  # a confidence may follow
    if not all(-MOST_OUTSIDE <= place <= 1 + MOST_OUTSIDE for place in places):
        raise Reject(f"line {line} does not give its places as shares from 0 to 1")
    return Written(name, None, [places]) if is_polygon else Written(name, places)


def is_config(file: File) -> bool:
    return _NAMES.fullmatch(file.name) is not None


def read_config(files: list[File], source: AnnotationSpec) -> tuple[Config, list[File]]:
    """And the files that it comes from. The source's `classes:` stand in if there are none."""
    configs = ((file, _config(file, source.encoding)) for file in filter(is_config, files))
    found = {file: config for file, config in configs if config.names}
    if len({tuple(sorted(config.names.items())) for config in found.values()}) > 1:
        raise UsageError(
            f"{some(file.id for file in found)} name different classes. Point at the folder of "
            "one, or list the others in the source's `ignore:`."
        )
    usual = Config(dict(enumerate(source.classes or ())))
    return max(found.values(), key=lambda config: len(config.splits), default=usual), [*found]


def _config(file: File, encoding: str | None) -> Config:
    import yaml

    text = read_text(file.path, encoding)[0]
    try:
        if file.suffix not in (".yaml", ".yml"):
            return Config(_numbered([line for line in text.split("\n") if line.strip()]))
        if not re.search(r"(^|[{,]\s*)\W?names\W?\s*:", text, re.MULTILINE):
            return Config()
        content = yaml.load(text, yaml.BaseLoader)  # all as text: `no` and `007` are names
        parts = {key.value: part for key, part in cast(Any, yaml.compose(text)).value}
        if isinstance(content["names"], dict) and len(parts["names"].value) > len(content["names"]):
            raise Reject("two classes have one number")
        splits: dict[str, int] = {}
        for word, split in reversed(SPLIT_OF_WORD.items()):  # train wins a folder that they share
            places = own if isinstance(own := content.get(word, ""), list) else [own]
            splits |= {place: split for place in places if place and isinstance(place, str)}
        return Config(_numbered(content["names"]), splits, "kpt_shape" in content)
    except (yaml.YAMLError, Reject, ValueError, TypeError, LookupError, AttributeError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"Cannot read the classes in {file.path}: {cause}. Repair it.") from None


def _numbered(names: Any) -> dict[int, str]:
    if isinstance(names, str):  # the path of another file
        return {}
    pairs = [*(names.items() if isinstance(names, dict) else enumerate(names))]
    if not all(isinstance(name, str) for _, name in pairs):
        raise Reject("a class has no name")
    return distinct(dict(sorted((int(number), class_name(name)) for number, name in pairs)))


def _cells(line: str) -> list[str]:
    """Commas part the cells only where nothing else does."""
    cells = re.split(r",?[\s;]+", line := line.partition("#")[0].strip())
    return (
        [cell.replace(",", ".") for cell in cells]
        if len(cells) > 4
        else re.findall(r"[^\s,;]+", line)
    )
