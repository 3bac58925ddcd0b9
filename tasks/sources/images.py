"""A folder of image files."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tensorprep.errors import SourceChangedError, explained
from tensorprep.storage.index import Index
from tensorprep.storage.keys import Positions, as_keys
from tensorprep.storage.memo import FileMemo, hash_file
from tensorprep.storage.remote import TRANSFERS_AT_ONCE, RemotePath, is_url
from tensorprep.tasks.sources.layout import read_layout
from tensorprep.tasks.sources.remote import ImageFacts, examine_images
from tensorprep.tasks.sources.scan import Rejection, Scan
from tensorprep.tasks.sources.spec import NO_LABELS, SourceSpec
from tensorprep.tasks.sources.walk import File

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif",
    ".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm",
}  # fmt: skip
_SKIPPED_SUFFIXES = {
    # Camera raw files look like TIFFs, but would give only their thumbnail.
    ".arw", ".cr2", ".dng", ".nef", ".nrw", ".pef", ".sr2", ".srw", ".3fr", ".erf",
    ".part", ".partial", ".crdownload",  # unfinished downloads
}  # fmt: skip
_NOT_AN_IMAGE = "it is not an image in a supported format"


@dataclass(frozen=True)
class FileBytes:
    paths: Sequence[str]

    def of(self, positions: Positions) -> "FileBytes":
        return FileBytes([self.paths[position] for position in positions])

    def __call__(self, positions: Positions) -> list[bytes]:
        paths = [self.paths[position] for position in positions]
        if len(paths) < 2 or not is_url(paths[0]):
            return [*map(_read, paths)]
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            return list(pool.map(_read, paths))


@dataclass
class Sorted:
    """Files sorted into images with their keys, rejections, and the count of all others."""

    images: list[File]
    keys: list[bytes]
    rejected: list[Rejection]
    ignored: int = 0


def claims(file: File) -> bool:
    return file.suffix in IMAGE_SUFFIXES


def scan(source: SourceSpec, files: list[File], index: Index) -> Scan:
    found = sort_files(files, source, index)
    layout = read_layout([file.id for file in found.images], labelled=source.label != NO_LABELS)
    return Scan(
        "images",
        [found.images[at].id for at in layout.used],
        as_keys(found.keys[at] for at in layout.used),
        FileBytes([found.images[at].path for at in layout.used]),
        layout.labels,
        layout.classes,
        layout.splits,
        rejected=found.rejected + layout.rejected,
        ignored=found.ignored,
    )


def sort_files(files: Sequence[File], source: SourceSpec, index: Index) -> Sorted:
    found = Sorted([], [], [])
    wanted = [file for file in files if file.suffix not in _SKIPPED_SUFFIXES]
    found.ignored = len(files) - len(wanted)
    for file, facts in _examined(wanted, source, index):
        if facts is None and file.suffix not in IMAGE_SUFFIXES:
            found.ignored += 1
        elif facts is None:
            reason = _NOT_AN_IMAGE if file.status.st_size else "the file is empty"
            found.rejected.append((file.id, reason))
        elif facts[1] > source.max_pixels:
            found.rejected.append((file.id, oversized(facts[1], source.max_pixels)))
        else:
            found.images.append(file)
            found.keys.append(facts[0])
    return found


def _examined(
    files: list[File], source: SourceSpec, index: Index
) -> Iterator[tuple[File, ImageFacts]]:
    """Less those that were removed since the listing."""
    if source.url:
        facts = examine_images(source.url, files, index)
        yield from ((file, facts[file.path]) for file in files if file.path in facts)
        return
    with FileMemo(index, "images", source.path, _examine) as examine:
        for file in files:
            try:
                yield file, examine(file.path, file.status)
            except FileNotFoundError:
                continue


def oversized(pixels: int, limit: int) -> str:
    return f"it has {pixels:,} pixels, over the limit of {limit:,} (the source's `max_pixels`)"


def _examine(path: str) -> ImageFacts:
    """An image's key and its number of pixels."""
    from tensorprep.tasks.sources.image_files import count_pixels  # a rerun needs no Pillow

    try:
        with open(path, "rb") as file:
            pixels = count_pixels(file, path)
        return None if pixels is None else (hash_file(path), pixels)
    except FileNotFoundError:
        raise
    except OSError:
        with explained(f"read {path}"):
            raise


def _read(path: str) -> bytes:
    with explained(f"read {path}"):
        try:
            return (RemotePath(path) if is_url(path) else Path(path)).read_bytes()
        except FileNotFoundError:
            raise SourceChangedError(f"{path} was removed during the run.") from None
