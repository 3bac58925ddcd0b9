"""A folder of image files."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tensorprep.errors import SourceChangedError, explained
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, RemotePath, is_url
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.keys import Positions, as_keys
from tensorprep.tasks.sources.archives.opening import file_key, open_file, read_file
from tensorprep.tasks.sources.base.reader import Reader
from tensorprep.tasks.sources.base.remarks import Rejection
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import PIXELS, SourceSpec
from tensorprep.tasks.sources.base.walk import File, Listing
from tensorprep.tasks.sources.images.codec import ImageCodec
from tensorprep.tasks.sources.layouts import read_layout
from tensorprep.tasks.sources.pictures.consequences import apply_traits, problem_of
from tensorprep.tasks.sources.pictures.traits import Examined, ImageHeader
from tensorprep.tasks.sources.remote import examine_images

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
    """Files sorted into images with their keys and traits, rejections, and all others."""

    images: list[File] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    traits: list[tuple[str, ...]] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    others: list[File] = field(default_factory=list)


def claims(file: File) -> bool:
    return file.suffix in IMAGE_SUFFIXES


def scan(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    # Images are known by content, not by name.
    found = sort_files(sorted(listing.files + listing.others), source, index)
    layout = read_layout([file.id for file in found.images], source, found.others)
    scan = Scan(
        "images",
        [found.images[at].id for at in layout.used],
        as_keys(found.keys[at] for at in layout.used),
        FileBytes([found.images[at].path for at in layout.used]),
        rejected=found.rejected,
    )
    listing.others = []  # the layout has told what they are
    apply_traits(layout.describe(scan), [found.traits[at] for at in layout.used], source, index)
    return scan


def read_images(files: list[File], source: SourceSpec, index: Index) -> Scan:
    """A row for each, whatever their paths say."""
    found = sort_files(files, source, index)
    ids, paths = [file.id for file in found.images], [file.path for file in found.images]
    rejected = found.rejected + [(file.id, _NOT_AN_IMAGE) for file in found.others]
    scan = Scan("images", ids, as_keys(found.keys), FileBytes(paths), rejected=rejected)
    apply_traits(scan, found.traits, source, index)
    return scan


def sort_files(files: Sequence[File], source: SourceSpec, index: Index) -> Sorted:
    found, wanted = Sorted(), list[File]()
    for file in files:
        (found.others if file.suffix in _SKIPPED_SUFFIXES else wanted).append(file)
    for file, examined in _examined(wanted, source, index):
        if examined is None and file.suffix not in IMAGE_SUFFIXES:
            found.others.append(file)
        elif examined is None:
            reason = _NOT_AN_IMAGE if file.status.st_size else "the file is empty"
            found.rejected.append((file.id, reason))
        elif problem := problem_of(header := ImageHeader(*examined[1:]), source):
            found.rejected.append((file.id, problem))
        else:
            found.images.append(file)
            found.keys.append(examined[0])
            found.traits.append(header.traits)
    return found


def _examined(
    files: list[File], source: SourceSpec, index: Index
) -> Iterator[tuple[File, Examined]]:
    """Less those that were removed since the listing."""
    if source.url:
        examined = examine_images(source.url, files, index)
        yield from ((file, examined[file.path]) for file in files if file.path in examined)
        return
    with FileMemo(index, "image headers", source.memo_name, _examine) as examine:
        for file in files:
            try:
                yield file, examine(file.path, file.status)
            except FileNotFoundError:
                continue


def _examine(path: str) -> Examined:
    from tensorprep.tasks.sources.pictures.headers import read_header  # a rerun needs no Pillow

    try:
        with open_file(path) as file:
            header = read_header(file, path)
        return header and (file_key(path), *header)
    except FileNotFoundError:
        raise
    except OSError:
        with explained(f"read {path}"):
            raise


def _read(path: str) -> bytes:
    with explained(f"read {path}"):
        try:
            return RemotePath(path).read_bytes() if is_url(path) else read_file(path)
        except FileNotFoundError:
            raise SourceChangedError(f"{path} was removed during the run.") from None


READER = Reader(claims, scan, ImageCodec, {*PIXELS, "pattern"})
