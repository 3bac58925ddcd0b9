"""Objects as one of the `fields:` of paired files."""

from collections.abc import Sequence

from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import NamedSplit, Scan
from tensorprep.tasks.sources.base.spec import AnnotationSpec
from tensorprep.tasks.sources.layouts.split_lists import split_of_path
from tensorprep.tasks.sources.objects.coco import CocoSource
from tensorprep.tasks.sources.objects.cvat import CvatSource
from tensorprep.tasks.sources.objects.entries import NO_SUCH_IMAGE, Entries, Entry
from tensorprep.tasks.sources.objects.finding import named_in
from tensorprep.tasks.sources.objects.labelme import LabelMeSource
from tensorprep.tasks.sources.objects.voc import VocSource
from tensorprep.tasks.sources.objects.yolo import YoloSource


def read_objects(files: list[File], source: AnnotationSpec, cache: PartCache) -> Scan:
    """Return a row for each file of Pascal VOC's, LabelMe's or YOLO's."""
    kind = next((k for k in (VocSource, LabelMeSource) if k.suffix == files[0].suffix), YoloSource)
    entries = kind.entries(files, source, cache)
    return _field(entries, {file.id: found[0] for file, found in entries.by_file.items()})


def listed_objects(
    rows: Sequence[str], files: list[File], source: AnnotationSpec, cache: PartCache
) -> tuple[Scan, dict[str, NamedSplit]]:
    """Return the rows that COCO's or CVAT's files name, and each row's file and split."""
    kind = CvatSource if files[0].suffix == CvatSource.suffix else CocoSource
    entries = kind.entries(files, source, cache)
    by_image = named_in(entries, rows, may_lack_suffixes=kind is CvatSource)
    found = {row: by_image.pop(row) for row in rows if row in by_image}
    for *_, about in by_image.values():
        counts = about.flat, *about.counts.values(), *about.skipped.values()
        entries.skip(NO_SUCH_IMAGE, sum(counts))
    origins = {
        row: (file.id, split_of_path(f"{file.id}/{about.subset}"))
        for row, (file, *_, about) in found.items()
        if file
    }
    return _field(entries, found), origins


def _field(entries: Entries, rows: dict[str, Entry]) -> Scan:
    scan = entries.scan({name: entry for name, entry in rows.items() if not entry.about.problem})
    scan.rejected = [(name, e.about.problem) for name, e in rows.items() if e.about.problem]
    return scan
