"""A folder of images and their annotations, as the fields `image` and `objects`."""

import functools
import posixpath
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tensorprep.errors import NoDataError, counted
from tensorprep.tasks.core.files.listing import File, stem_of
from tensorprep.tasks.core.files.walk import Listing, walk
from tensorprep.tasks.core.remarks import UNRELATED, Remarks
from tensorprep.tasks.core.samples import sample_keys
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan, with_fields
from tensorprep.tasks.sources.base.spec import AnnotationSpec
from tensorprep.tasks.sources.base.wildcards import ignore_pattern
from tensorprep.tasks.sources.images.examining import IMAGE_SUFFIXES
from tensorprep.tasks.sources.images.reader import read_images
from tensorprep.tasks.sources.objects import coco, voc, yolo, yolo_lines
from tensorprep.tasks.sources.objects.boxes import Reading, reading_of
from tensorprep.tasks.sources.objects.entries import NO_OBJECTS, Entries, Entry
from tensorprep.tasks.sources.objects.finding import Images, may_meet, named_alike, unclear
from tensorprep.tasks.sources.objects.splits import arranged
from tensorprep.tasks.sources.source import Claim, Evidence, Source


@dataclass
class _Found(Remarks):
    entries: Entries
    by_image: dict[str, Entry] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)
    splits: dict[str, int] = field(default_factory=dict)  # by folder or list
    schema: dict[str, bool] = field(default_factory=dict)


def read_objects(files: list[File], source: AnnotationSpec, cache: PartCache) -> Scan:
    """As one of a source's `fields:`, with a file of Pascal VOC's or YOLO's for each row."""
    if files[0].suffix == ".xml":
        entries = _voc_entries(files, source, cache)
    else:
        entries = _yolo_entries(files, yolo.read_config([], source)[0], source, cache)
    each = {file.id: own[0] for file, own in entries.by_file.items()}
    sound = {name: entry for name, entry in each.items() if not entry.problem}
    scan = entries.scan([*sound], [*sound.values()])
    scan.schema = _marks(source) if files[0].suffix == ".xml" else {}
    scan.rejected = [(name, entry.problem) for name, entry in each.items() if entry.problem]
    return scan


def _coco(
    images: list[File], others: list[File], source: AnnotationSpec, cache: PartCache
) -> _Found:
    entries = Entries(coco.annotation_files(others), partial(coco.parse, source), cache)
    found, known = _Found(entries, schema={"marks_crowds": True}), Images([f.id for f in images])
    found.files = [*filter(coco.is_json, others)]
    found.pass_over("other JSON", (f.id for f in found.files if not entries.by_file.get(f)))
    for file, own in entries.by_file.items():
        for name, entry in zip(known.listed_in(file, [e.image for e in own]), own, strict=True):
            if (first := found.by_image.setdefault(name, entry)) is not entry and first.file:
                raise unclear(name, [f"the entries in {first.file.id}", file.id])
    return found


def _voc(
    images: list[File], others: list[File], source: AnnotationSpec, cache: PartCache
) -> _Found:
    pairs = named_alike([file for file in others if file.suffix == ".xml"], images)
    found = _paired(pairs, _voc_entries([*pairs.values()], source, cache))
    return replace(found, schema=_marks(source))


def _marks(source: AnnotationSpec) -> dict[str, bool]:
    return {"marks_difficult": True} if source.difficult else {}


def _voc_entries(files: list[File], source: AnnotationSpec, cache: PartCache) -> Entries:
    @functools.cache
    def read(reading: Reading) -> Entries:
        return Entries(files, partial(voc.parse, source, reading), cache)

    evidence = read(Reading(voc.ORDER)).evidence
    entries = read(reading := reading_of(evidence, voc.ORDER, source.boxes, "the .xml files"))
    entries.notes += reading.note(voc.ORDER, "the .xml files")
    return entries


def _yolo(
    images: list[File], others: list[File], source: AnnotationSpec, cache: PartCache
) -> _Found:
    pairs = named_alike([file for file in others if file.suffix == ".txt"], images)
    config, used = yolo.read_config(sorted(set(others) - {*pairs.values()}), source)
    found = _paired(pairs, _yolo_entries([*pairs.values()], config, source, cache))
    found.files, found.splits = found.files + used, config.splits
    # An image that shows nothing needs no file, but a folder with none at all is not annotated.
    folders = {posixpath.dirname(image.id) for image in pairs}
    for image in (image for image in images if posixpath.dirname(image.id) in folders):
        found.by_image.setdefault(image.id, NO_OBJECTS)
    return found


def _yolo_entries(
    files: list[File], config: yolo.Config, source: AnnotationSpec, cache: PartCache
) -> Entries:
    @functools.cache
    def read(form: yolo_lines.Form, reading: Reading) -> Entries:
        return Entries(files, partial(config.parse, form, reading), cache)

    usual, place = Reading(yolo.ORDER), "the .txt files"
    given = (config.has_keypoints or None) if source.keypoints is None else source.keypoints
    form = yolo_lines.form_of(read("boxes" if given else "polygons", usual).evidence, given)
    order = reading_of(read(form, usual).evidence, yolo.ORDER, source.boxes, place).order
    entries = read(form, Reading(order))
    entries.notes += Reading(order).note(yolo.ORDER, place)
    if form == "boxes" and not given:
        entries.notes.append(
            "YOLO's long lines are read as boxes, and their keypoints are not used."
        )
    used = (int(n) for own in entries.by_file.values() for n in own[0].counts if not config.names)
    entries.classes = [*config.names.values(), *map(str, range(max(used, default=-1) + 1))]
    return entries


def _paired(pairs: dict[File, File], entries: Entries) -> _Found:
    by_image = {image.id: entries.by_file[file][0] for image, file in pairs.items()}
    return _Found(entries, by_image, [*pairs.values()])


def _scan(
    find: Callable[[list[File], list[File], AnnotationSpec, PartCache], _Found],
    wanted: str,
    source: AnnotationSpec,
    listing: Listing,
    cache: PartCache,
) -> Scan:
    images, others = _files(source, listing)
    found = find(images, others, source, cache)
    if not (images and found.by_image):
        raise NoDataError(
            f"The source {source.place} has no images with {wanted}. Point at the folder that has "
            "both, or set the source's `root:` to that of the images."
        )
    unused = sorted(set(others) - set(found.files))
    _doubt_empty_rows(found, [file.id for file in unused] + [name for name, _ in listing.rejected])
    rows = _sound_rows(found, {image.id for image in images}, source)
    tree = arranged({name: own.file for name, own in rows.items()}, unused, found.splits, source)
    kept = set(tree.files())
    shown = read_images([image for image in images if image.id in kept], source, cache)
    objects = found.entries.scan(shown.ids, [rows[name] for name in shown.ids])
    objects.schema = found.schema
    scan = with_fields({"image": shown, "objects": objects})
    scan.classes = objects.classes
    if tree.splits:
        scan.splits = np.array([tree.splits[name] for name in scan.ids], np.uint8)
    if tree.groups:
        scan.groups = sample_keys([tree.groups[name] for name in scan.ids])
    scan.absorb(found)
    scan.absorb(tree)
    scan.pass_over(UNRELATED, (file.id for file in unused if file.id not in scan.used))
    return scan


def _files(source: AnnotationSpec, listing: Listing) -> tuple[list[File], list[File]]:
    """The images and the other files. A source that is one file has its images near it."""
    own = near = [*listing.files]
    if source.root or not (listing.is_folder or source.url):
        folder = source.path.parent
        folder = folder.parent if folder.name.lower().startswith("annotation") else folder
        ignored = ignore_pattern(source.ignore).fullmatch
        near = [file for file in walk(source.root or folder).files if not ignored(file.id)]
        if not listing.is_folder:
            own = own + [file for file in near if file.suffix == ".txt"]
    return [f for f in near if f.suffix in IMAGE_SUFFIXES], [
        f for f in own if f.suffix not in IMAGE_SUFFIXES
    ]


def _doubt_empty_rows(found: _Found, strays: list[str]) -> None:
    """An image is not known to show nothing if a file of its name has gone astray."""
    texts = defaultdict(list)
    for name in (name for name in strays if name.lower().endswith(".txt")):
        texts[stem_of(name).casefold()].append(name)
    for name in [name for name, entry in found.by_image.items() if entry is NO_OBJECTS]:
        alike = texts[stem_of(name).casefold()] + texts[posixpath.basename(name).casefold()]
        if stray := next((other for other in alike if may_meet(name, other)), None):
            problem = f"{stray} may have its objects; repair, move or rename that"
            found.by_image[name] = NO_OBJECTS._replace(problem=problem)


def _sound_rows(found: _Found, images: set[str], source: AnnotationSpec) -> dict[str, Entry]:
    """The others are told in `found`."""
    rows, ignored = {}, ignore_pattern(source.ignore).fullmatch
    for name, entry in sorted(found.by_image.items()):
        place = entry.file and entry.file.id
        if name not in images:
            found.rejected += [(name, f"{place} names it, but there is no such image")] * (
                not ignored(name)
            )
        elif entry.problem:
            found.rejected.append((name, f"in {place}, " * bool(place) + entry.problem))
        else:
            rows[name] = entry
    if bare := sorted(images - found.by_image.keys()):
        found.pass_over("not annotated", bare)
        found.warnings.append(
            f"Not annotated, and not used: {counted(len(bare), 'image')}, such as {bare[0]}. "
            "Annotate them, if only as empty, or list them in the source's `ignore:`."
        )
    return rows


class _AnnotatedSource(Source[AnnotationSpec]):
    """Images with annotations in one format. It is read only if `type:` names it."""

    settings, holds_many_rows = AnnotationSpec, False
    find: Callable[[list[File], list[File], AnnotationSpec, PartCache], _Found]
    wanted: str

    def claim(self) -> Claim | None:
        return self.claiming(self.listing.files if self.spec.type else (), Evidence.ASKED)

    def scan(self, claim: Claim) -> Scan:
        return _scan(self.find, self.wanted, self.spec, self.listing, self.cache)


class CocoSource(_AnnotatedSource):
    name, find, wanted = "coco", staticmethod(_coco), "annotations in COCO's JSON"
    refuses = frozenset({"label", "fields", "keypoints", "difficult"})


class YoloSource(_AnnotatedSource):
    name, find, wanted = "yolo", staticmethod(_yolo), "YOLO's .txt files"
    refuses = frozenset({"label", "fields", "upright", "difficult"})


class VocSource(_AnnotatedSource):
    name, find, wanted = "voc", staticmethod(_voc), "Pascal VOC's .xml files"
    refuses = frozenset({"label", "fields", "keypoints"})
