"""YOLO's text files, one for each image, and the files that name their classes."""

import re
from dataclasses import dataclass, field
from typing import Any

from tensorprep.errors import Reject, UsageError, some
from tensorprep.tasks.sources.base.encodings import read_text
from tensorprep.tasks.sources.objects.annotation import (
    Annotation,
    Object,
    Parsed,
    bounds,
    class_name,
)
from tensorprep.tasks.sources.paths.files import File
from tensorprep.tasks.sources.paths.split_words import SPLIT_OF_WORD

_NAMES = re.compile(r".*\.(names|labels|ya?ml)|_?(classes|labels|names)\.txt", re.IGNORECASE)
_MOST_OUTSIDE = 0.5  # of a side; tools overshoot a little, and pixels by far more
_MAX_CLASS = 100_000


@dataclass
class Config:
    """Without names, a class is named by its number."""

    names: dict[int, str] = field(default_factory=dict)
    splits: dict[str, int] = field(default_factory=dict)  # by folder or list
    has_keypoints: bool = False

    def parse(self, path: str) -> Parsed:
        try:
            lines = enumerate(read_text(path, None)[0].split("\n"), 1)
            objects = [self._object(n, cells) for n, line in lines if (cells := _cells(line))]
            return Parsed([Annotation.of(objects, "unit")])
        except UsageError:
            return Parsed([Annotation(problem="the file is not text")])
        except Reject as reason:
            return Parsed([Annotation(problem=str(reason))])

    def _object(self, line: int, cells: list[str]) -> Object:
        try:
            number, *places = map(float, cells)
        except ValueError:
            raise Reject(f"line {line} is not all numbers") from None
        if len(places) < 4 or not (0 <= number < _MAX_CLASS and number.is_integer()):
            raise Reject(f"line {line} is not a class's number with a box or a polygon")
        if self.names and number not in self.names:
            raise Reject(f"line {line} has the class {number:g}, which has no name")
        is_polygon = len(places) > 5 and not (len(places) % 2 or self.has_keypoints)
        places = places if is_polygon else places[:4]  # a confidence or keypoints may follow
        if not all(-_MOST_OUTSIDE <= place <= 1 + _MOST_OUTSIDE for place in places):
            raise Reject(f"line {line} does not give its places as shares from 0 to 1")
        name = self.names.get(int(number), str(int(number)))
        if is_polygon:
            return Object(name, bounds([places]), [places])
        x, y, width, height = places
        return Object(name, [x - width / 2, y - height / 2, x + width / 2, y + height / 2])


def is_config(file: File) -> bool:
    return _NAMES.fullmatch(file.name) is not None


def read_config(files: list[File], classes: list[str] | None) -> tuple[Config, list[File]]:
    """And the files that it comes from. `classes` stand in if there are none."""
    found = {file: config for file in filter(is_config, files) if (config := _config(file)).names}
    if len({tuple(sorted(config.names.items())) for config in found.values()}) > 1:
        raise UsageError(
            f"{some(file.id for file in found)} name different classes. Point at the folder of "
            "one, or list the others in the source's `ignore:`."
        )
    usual = Config(dict(enumerate(classes or ())))
    return max(found.values(), key=lambda config: len(config.splits), default=usual), [*found]


def _config(file: File) -> Config:
    import yaml

    text = read_text(file.path, None)[0]
    try:
        if file.suffix not in (".yaml", ".yml"):
            return Config(_numbered([line for line in text.split("\n") if line.strip()]))
        if not re.search(r"(^|[{,]\s*)\W?names\W?\s*:", text, re.MULTILINE):
            return Config()
        content = yaml.load(text, yaml.BaseLoader)  # all as text: `no` and `007` are names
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
    return dict(sorted((int(number), class_name(name)) for number, name in pairs))


def _cells(line: str) -> list[str]:
    """Commas part the cells only where nothing else does."""
    cells = re.split(r",?[\s;]+", line := line.partition("#")[0].strip())
    return (
        [cell.replace(",", ".") for cell in cells]
        if len(cells) > 4
        else re.findall(r"[^\s,;]+", line)
    )
