"""A folder of image files."""

import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, cast

import numpy as np

from tensorprep.errors import explained
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.backend.scratch import picked
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import hash_content
from tensorprep.storage.keys import Keys, Positions, content_key
from tensorprep.tasks.codecs.images.payloads import IMAGE_PAYLOADS, payload_key
from tensorprep.tasks.codecs.images.traits import NOT_COLOURS, ImageHeader
from tensorprep.tasks.core.files.listing import File, Files, suffix_of
from tensorprep.tasks.core.files.opening import open_file, read_file
from tensorprep.tasks.core.remarks import Rejection
from tensorprep.tasks.core.samples import FileBytes
from tensorprep.tasks.sources.arrays.reader import ArraySource
from tensorprep.tasks.sources.arrays.rows import ArraySpec
from tensorprep.tasks.sources.base.cache import GONE, PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import PixelSpec
from tensorprep.tasks.sources.image_findings import (
    HAS_GONE,
    NO_IMAGE,
    Examined,
    Findings,
    remembered_findings,
)
from tensorprep.tasks.sources.image_findings import Finding as Finding
from tensorprep.tasks.sources.image_traits import apply_traits, problem_of
from tensorprep.tasks.sources.layouts import read_layout
from tensorprep.tasks.sources.source import Claim, Evidence, Source

_SKIPPED_SUFFIXES = {
    # Camera raw files look like TIFFs, but would give only their thumbnail.
    ".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".sr2", ".srw", ".3fr", ".erf",
    ".part", ".partial", ".crdownload",  # unfinished downloads
}  # fmt: skip
_FILES_SNIFFED = 20
_NOT_AN_IMAGE = "it is not an image in a supported format"

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif",
    ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm",
}  # fmt: skip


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


class ImageSource(Source[PixelSpec]):
    """A folder of images. They are known by their content, and so it looks at every file."""

    name, settings, suffixes, holds_many_rows = "images", PixelSpec, IMAGE_SUFFIXES, False

    def guess(self) -> Claim:
        files = self.listing.files
        with explained(f"read {self.spec.place}"):
            tried = files[:: len(files) // _FILES_SNIFFED + 1]
            found = [file for file in tried if starts_like_an_image(file.path)]
        return Claim(found, Evidence.NAMED if found else Evidence.NONE, holds_many_rows=False)

    def scan(self, claim: Claim) -> Scan:
        found = _sorted_out(self.listing.files, self.spec, self.cache, is_whole=True)
        reasons = [reason for _, reason in found.rejected]
        are_bands = reasons and not found.images and all(NOT_COLOURS in why for why in reasons)
        if are_bands and not (self.spec.type or self.cache.has_guessed):
            arrays = ArraySource(cast(ArraySpec, self.spec), self.listing, self.cache)
            arrays.require_known_settings()
            return arrays.scan(replace(claim, holds_many_rows=True))
        layout = read_layout([*found.images.ids], self.spec, found.others, self.cache)
        scan = layout.describe(found.scan(np.array(layout.used, np.int64)))
        apply_traits(
            scan, [*map(found.traits.__getitem__, layout.used)], self.spec, self.cache.index
        )
        scan.used |= {*self.listing.without(claim.files).ids} - {file.id for file in found.others}
        return scan


def read_images(files: Sequence[File], source: PixelSpec, cache: PartCache) -> Scan:
    """Return a row for each image, whatever its path says."""
    return all_rows(_sorted_out(files, source, cache, is_whole=False), source, cache.index)


def all_rows(found: Sorted, source: PixelSpec, index: Index) -> Scan:
    """Return a row for each image, and reject all other files."""
    scan = found.scan(np.arange(len(found.images)))
    scan.rejected += [(file.id, _NOT_AN_IMAGE) for file in found.others]
    apply_traits(scan, found.traits, source, index)
    return scan


def sort_out(files: Files, found: Iterable[tuple[File, Finding]], source: PixelSpec) -> Sorted:
    """Sort the files by their findings."""
    return _sorted_by(Findings.of(len(files), (finding for _, finding in found)), files, source)


def _sorted_by(found: Findings, files: Files, source: PixelSpec) -> Sorted:
    problems = [problem_of(ImageHeader(*header), source) for header in found.headers]
    # The last two are for the kinds that have no header.
    is_image = np.array([not problem for problem in problems] + [False] * 2)[found.kinds]
    rejected, others = list[Rejection](), list[File]()
    rest = np.flatnonzero(~is_image & (found.kinds != HAS_GONE))
    for file, kind in zip(files.take(rest), found.kinds[rest].tolist(), strict=True):
        if kind != NO_IMAGE:
            rejected.append((file.id, str(problems[kind])))
        elif file.suffix in IMAGE_SUFFIXES:
            reason = _NOT_AN_IMAGE if file.status.st_size else "the file is empty"
            rejected.append((file.id, reason))
        else:
            others.append(file)
    rows, traits = np.flatnonzero(is_image), [header[2] for header in found.headers]
    of_rows = [*map(traits.__getitem__, found.kinds[rows].tolist())]
    keys, payloads = picked(found.keys, rows), picked(found.payloads, rows)
    return Sorted(files.take(rows), keys, payloads, of_rows, rejected, others)


def _sorted_out(
    given: Sequence[File], source: PixelSpec, cache: PartCache, *, is_whole: bool
) -> Sorted:
    """Sort some files. If they are the whole source, new ones may go by their names at first."""
    is_skipped = (files := Files.of(given)).have_suffixes(_SKIPPED_SUFFIXES)
    wanted = files.take(np.flatnonzero(~is_skipped))
    if is_whole:
        findings = remembered_findings(wanted, cache, partial(cache.read, examine, guess=_guess))
    else:
        findings = Findings.of(len(wanted), cache.read(examine, wanted))
    found = _sorted_by(findings, wanted, source)
    found.others[:0] = files.take(np.flatnonzero(is_skipped))
    return found


def examine(path: str, copy: str | None = None) -> Finding:
    """Return what the file holds. An object that is an image is also saved as `copy`, if given."""
    with suppress(FileNotFoundError):
        if not is_url(path):
            with open_file(path) as file:
                return _examined(file, path)
        if suffix_of(path) not in IMAGE_SUFFIXES and not starts_like_an_image(path):
            return None
        if (found := _examined(io.BytesIO(content := read_file(path)), path)) and copy:
            with explained(f"write {copy}"):
                Path(copy).write_bytes(content)
        return found
    return GONE


def starts_like_an_image(path: str) -> bool:
    """Return whether the file's first bytes are those of an image."""
    from tensorprep.tasks.codecs.images.formats import sniff

    return sniff(read_file(path, 64)) is not None


def _guess(file: File) -> Examined:
    key = content_key(f"unread {file.id}".encode())
    return (key, key, 0, 0, ()) if file.suffix in IMAGE_SUFFIXES else None


def image_payload_key(file: IO[bytes]) -> bytes | None:
    """Return the key of an image file without its metadata, if its format has any."""
    from tensorprep.tasks.codecs.images.formats import sniff

    file.seek(0)
    return payload_key(file, IMAGE_PAYLOADS.get(sniff(file.read(64))))


def _examined(file: IO[bytes], name: str) -> Examined:
    from tensorprep.tasks.codecs.images.headers import read_header  # a rerun needs no Pillow

    if not (header := read_header(file, name)):
        return None
    file.seek(0)
    key = hash_content(file)
    return key, (header.pixels and image_payload_key(file)) or key, *header
