"""A folder of image files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import KEY, Keys, Positions
from tensorprep.tasks.codecs.images.codec import ImageCodec
from tensorprep.tasks.codecs.images.traits import ImageHeader
from tensorprep.tasks.core.files.listing import File, Files, suffix_of
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.remarks import Rejection
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources.base.reader import Reader
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import PIXELS, SourceSpec
from tensorprep.tasks.sources.images.examining import IMAGE_SUFFIXES, Finding, findings
from tensorprep.tasks.sources.images.traits import apply_traits, problem_of
from tensorprep.tasks.sources.layouts import read_layout

_SKIPPED_SUFFIXES = {
    # Camera raw files look like TIFFs, but would give only their thumbnail.
    ".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".sr2", ".srw", ".3fr", ".erf",
    ".part", ".partial", ".crdownload",  # unfinished downloads
}  # fmt: skip
_NOT_AN_IMAGE = "it is not an image in a supported format"


@dataclass
class Sorted:
    """Files sorted into images with their keys and traits, rejections, and all others."""

    images: Files
    keys: Keys
    payloads: Keys
    traits: list[tuple[str, ...]]
    rejected: list[Rejection]
    others: list[File]

    def scan(self, rows: Positions) -> Scan:
        paths = self.images.take(rows).paths
        scan = Scan("images", paths.ids, self.keys[rows], FileBytes(paths), rejected=self.rejected)
        scan.payloads = self.payloads[rows]
        return scan


def claims(file: File) -> bool:
    return file.suffix in IMAGE_SUFFIXES


def scan(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    """Images are known by content, and so it takes all files."""
    found = _sorted_out(listing.files, source, index, listing.unread)
    layout = read_layout(list(found.images.ids), source, found.others)
    scan = layout.describe(found.scan(np.array(layout.used, np.int64)))
    apply_traits(scan, [found.traits[at] for at in layout.used], source, index)
    return scan


def read_images(files: Sequence[File], source: SourceSpec, index: Index) -> Scan:
    """A row for each, whatever their paths say."""
    return all_rows(_sorted_out(files, source, index, None), source, index)


def all_rows(found: Sorted, source: SourceSpec, index: Index) -> Scan:
    scan = found.scan(np.arange(len(found.images)))
    scan.rejected += [(file.id, _NOT_AN_IMAGE) for file in found.others]
    apply_traits(scan, found.traits, source, index)
    return scan


def sort_out(files: Files, found: Iterable[tuple[File, Finding]], source: SourceSpec) -> Sorted:
    is_image, keys, payloads, traits = np.zeros(len(files), bool), bytearray(), bytearray(), []
    rejected, others = list[Rejection](), list[File]()
    for at, (file, finding) in enumerate(found):
        if finding is None and file.suffix not in IMAGE_SUFFIXES:
            others.append(file)
        elif finding is None:
            reason = _NOT_AN_IMAGE if file.status.st_size else "the file is empty"
            rejected.append((file.id, reason))
        elif finding and (problem := problem_of(ImageHeader(*finding[2:]), source)):
            rejected.append((file.id, problem))
        elif finding:
            is_image[at] = True
            keys += finding[0]
            payloads += finding[1]
            traits.append(finding[4])
    images = files.take(np.flatnonzero(is_image))
    return Sorted(
        images, np.frombuffer(keys, KEY), np.frombuffer(payloads, KEY), traits, rejected, others
    )


def _sorted_out(
    given: Sequence[File], source: SourceSpec, index: Index, unread: list[Files] | None
) -> Sorted:
    files = Files.of(given)
    is_skipped = np.fromiter((suffix_of(name) in _SKIPPED_SUFFIXES for name in files.ids), bool)
    wanted = files.take(np.flatnonzero(~is_skipped))
    found = sort_out(wanted, findings(wanted, source, index, unread), source)
    found.others[:0] = files.take(np.flatnonzero(is_skipped))
    return found


READER = Reader(claims, scan, ImageCodec, {*PIXELS, "pattern"}, takes_all=True)
