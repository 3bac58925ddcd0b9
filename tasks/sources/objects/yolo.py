"""YOLO's text files, one for each image, and the files that name their classes."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, cast

from tensorprep.errors import Reject, UsageError, some
from tensorprep.tasks.codecs.objects.annotation import Annotation, Parsed, class_name, distinct
from tensorprep.tasks.core.files.listing import File, stem_of, suffix_of
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.names import SPLIT_OF_WORD
from tensorprep.tasks.sources.base.spec import AnnotationSpec
from tensorprep.tasks.sources.objects import yolo_lines
from tensorprep.tasks.sources.objects.annotated import AnnotatedSource
from tensorprep.tasks.sources.objects.boxes import (
    MOST_OUTSIDE,
    UNIT,
    Reading,
    Written,
    evidence_of,
    reading_of,
)
from tensorprep.tasks.sources.objects.entries import NO_OBJECTS, Entries, Entry
from tensorprep.tasks.sources.objects.finding import may_meet, named_alike

_NAMES = re.compile(r".*\.(names|labels|ya?ml)|_?(classes|labels|names)\.txt", re.IGNORECASE)
_MAX_CLASS = 100_000
_LINES_JUDGED = 16  # of a file's long ones
_ORDER, _PLACE = "cxcywh", "the .txt files"
_AS_BOXES = "as boxes: "  # before the evidence that long lines give if they turn out to be boxes


class _Config(NamedTuple):
    """What the files beside the labels say. Without names, a class is named by its number."""

    names: dict[int, str]
    splits: dict[str, int] = {}  # by folder or list  # noqa: RUF012
    has_keypoints: bool = False


class YoloSource(AnnotatedSource):
    """Images, each with a text file of its name, unless it shows nothing."""

    name, suffix, wanted = "yolo", ".txt", "YOLO's .txt files"
    refuses = frozenset({"label", "fields", "upright", "difficult"})

    @staticmethod
    def entries(files: list[File], spec: AnnotationSpec, cache: PartCache) -> Entries:
        return _entries(files, _read_config([], spec, cache)[0], spec, cache)

    def find(self, images: list[File], others: list[File]) -> tuple[Entries, dict[str, Entry]]:
        pairs = named_alike([file for file in others if file.suffix == self.suffix], images)
        rest = sorted({*others} - {*pairs.values()})
        config, used = _read_config(rest, self.spec, self.cache)
        entries = _entries([*pairs.values()], config, self.spec, self.cache)
        entries.used, entries.splits = used, config.splits
        by_image = {image.id: entries.by_file[file][0] for image, file in pairs.items()}
        # An image that shows nothing needs no file, but a folder with none at all is not annotated.
        folders = {posixpath.dirname(image.id) for image in pairs}
        bare = (i.id for i in images if i not in pairs and posixpath.dirname(i.id) in folders)
        strays = [file.id for file in rest if file.id not in used] + [*dict(self.listing.rejected)]
        return entries, by_image | _without_objects(bare, strays)


def _without_objects(images: Iterable[str], strays: list[str]) -> dict[str, Entry]:
    """Return an empty entry for each image, or a problem if a file of its name has gone astray."""
    texts, found = defaultdict(list), {}
    for name in (name for name in strays if name.lower().endswith(".txt")):
        texts[stem_of(name).casefold()].append(name)
    for name in images:
        alike = texts[stem_of(name).casefold()] + texts[posixpath.basename(name).casefold()]
        stray = next((other for other in alike if may_meet(name, other)), None)
        problem = stray and f"{stray} may have its objects; repair, move or rename that"
        found[name] = NO_OBJECTS._replace(about=Annotation(problem=problem))
    return found


def _entries(files: list[File], config: _Config, spec: AnnotationSpec, cache: PartCache) -> Entries:
    """Read the files in the usual way, and once more if all of them together call for another."""
    given = (config.has_keypoints or None) if spec.keypoints is None else spec.keypoints
    usual: yolo_lines.Form = "boxes" if given else "polygons"
    entries = Entries(files, partial(_parse, config.names, usual, _ORDER), cache)
    evidence, notes = entries.evidence, []
    if (form := yolo_lines.form_of(evidence, given)) == "boxes" and not given:
        notes.append("YOLO's long lines are read as boxes, and their keypoints are not used.")
        more = [name for name in evidence if name.startswith(_AS_BOXES)]
        evidence.update({name.removeprefix(_AS_BOXES): evidence[name] for name in more})
    order = reading_of(evidence, _ORDER, spec.boxes, _PLACE).order
    if (form, order) != (usual, _ORDER):
        entries = Entries(files, partial(_parse, config.names, form, order), cache)
    entries.notes += Reading(order).note(_ORDER, _PLACE) + notes
    found = (name for (entry,) in entries.by_file.values() for name in entry.about.counts)
    count = 0 if config.names else max(map(int, found), default=-1) + 1
    entries.classes = [*config.names.values(), *map(str, range(count))]
    return entries


def _parse(names: dict[int, str], form: yolo_lines.Form, order: str, path: str) -> Parsed:
    evidence = Counter[str]()
    try:
        texts = enumerate(read_text(path, None)[0].split("\n"), 1)
        lines = [_line(n, cells, names) for n, text in texts if (cells := _cells(text))]
        long = [line for line in lines if len(line[2]) > yolo_lines.LONGEST_BOX]
        evidence = yolo_lines.evidence_of(places for *_, places in long[:_LINES_JUDGED])
        as_boxes = evidence_of([([_object(*line, "boxes") for line in long], UNIT)])
        evidence.update({_AS_BOXES + name: count for name, count in as_boxes.items()})
        objects = [_object(*line, form) for line in lines]
        evidence.update(evidence_of([(objects, UNIT)]))
        annotation = Reading(order).annotation(objects, UNIT)
    except UsageError:
        annotation = Annotation(problem="the file is not text")
    except Reject as reason:
        annotation = Annotation(problem=str(reason))
    return Parsed([annotation], evidence=dict(evidence))


def _line(line: int, cells: list[str], names: dict[int, str]) -> tuple[int, str, list[float]]:
    """Return a line's number, its class, and the numbers after that."""
    try:
        number, *places = map(float, cells)
    except ValueError:
        raise Reject(f"line {line} is not all numbers") from None
    if len(places) < 4 or not (0 <= number < _MAX_CLASS and number.is_integer()):
        raise Reject(f"line {line} is not a class's number with a box or a polygon")
    if names and number not in names:
        raise Reject(f"line {line} has the class {number:g}, which has no name")
    return line, names.get(int(number), str(int(number))), places


def _object(line: int, name: str, places: list[float], form: yolo_lines.Form) -> Written:
    is_polygon = len(places) > yolo_lines.LONGEST_BOX and form != "boxes"
    if is_polygon and form == ("odd", "even")[len(places) % 2]:
        raise Reject(f"line {line} has a number more or less than the other polygons")
    places = places[: len(places) // 2 * 2 if is_polygon else 4]  # a confidence may follow
    if not all(-MOST_OUTSIDE <= place <= 1 + MOST_OUTSIDE for place in places):
        raise Reject(f"line {line} does not give its places as shares from 0 to 1")
    return Written(name, None, [places]) if is_polygon else Written(name, places)


def _read_config(
    files: list[File], spec: AnnotationSpec, cache: PartCache
) -> tuple[_Config, set[str]]:
    """Return what the files say of the classes, or else `classes:`, and the ids of those used."""
    files = [file for file in files if _NAMES.fullmatch(file.name)]
    configs = zip(files, cache.read(partial(_config, spec.encoding), files), strict=True)
    found = {file.id: _Config(*values) for file, values in configs if values and values[0]}
    if len({tuple(sorted(config.names.items())) for config in found.values()}) > 1:
        raise UsageError(
            f"{some(found)} name different classes. Point at the folder of "
            "one, or list the others in the source's `ignore:`."
        )
    usual = _Config(dict(enumerate(spec.classes or ())))
    return max(found.values(), key=lambda config: len(config.splits), default=usual), {*found}


def _config(encoding: str | None, path: str) -> tuple[Any, ...]:
    """Return the values of a `_Config`, or none if the file names no classes."""
    import yaml

    text = read_text(path, encoding)[0]
    try:
        if suffix_of(path) not in (".yaml", ".yml"):
            return (_numbered([line for line in text.split("\n") if line.strip()]),)
        if not re.search(r"(^|[{,]\s*)\W?names\W?\s*:", text, re.MULTILINE):
            return ()
        content = yaml.load(text, yaml.BaseLoader)  # all as text: `no` and `007` are names
        parts = {key.value: part for key, part in cast(Any, yaml.compose(text)).value}
        if isinstance(content["names"], dict) and len(parts["names"].value) > len(content["names"]):
            raise Reject("two classes have one number")
        splits: dict[str, int] = {}
        for word, split in reversed(SPLIT_OF_WORD.items()):  # train wins a folder that they share
            places = given if isinstance(given := content.get(word, ""), list) else [given]
            splits |= {place: split for place in places if place and isinstance(place, str)}
        return _numbered(content["names"]), splits, "kpt_shape" in content
    except (yaml.YAMLError, Reject, ValueError, TypeError, LookupError, AttributeError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"Cannot read the classes in {path}: {cause}. Repair it.") from None


def _numbered(names: Any) -> dict[int, str]:
    if isinstance(names, str):  # the path of another file
        return {}
    pairs = [*(names.items() if isinstance(names, dict) else enumerate(names))]
    if not all(isinstance(name, str) for _, name in pairs):
        raise Reject("a class has no name")
    return distinct(dict(sorted((int(number), class_name(name)) for number, name in pairs)))


def _cells(line: str) -> list[str]:
    """Return a line's cells. Commas part them only where nothing else does."""
    cells = re.split(r",?[\s;]+", line := line.partition("#")[0].strip())
    return (
        [cell.replace(",", ".") for cell in cells]
        if len(cells) > 4
        else re.findall(r"[^\s,;]+", line)
    )
