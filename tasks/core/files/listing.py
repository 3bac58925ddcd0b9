"""Any number of files, held in arrays. They are Python objects only a page at a time."""

import operator
import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import Stamp, is_settled, stamp
from tensorprep.storage.format.ids import Ids, Texts, as_ids, encoded
from tensorprep.storage.keys import Array, Keys, Positions, content_keys, digest

_AT_ONCE = 512  # few enough to be freed before Python's collector looks at them
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
COMPRESSIONS = (".gz", ".zst", ".zstd", ".xz", ".bz2")
STAMP = np.dtype("<i8,<i8,<i8,<u8")
SHARD = re.compile(r"(^|\D)(\d{4,}|0\d\d)$")  # as in train-000123


class Status(NamedTuple):
    """As much of `os.stat` as tells a change. An object has its ETag in place of an inode."""

    st_size: int
    st_mtime_ns: int
    st_ctime_ns: int
    st_ino: int


class File(NamedTuple):
    """A file, a member of an archive or an object, with its id within the source."""

    id: str
    path: str
    status: Any  # a Status, or what `os.stat` gave

    @property
    def suffix(self) -> str:
        return suffix_of(self.id)

    @property
    def name(self) -> str:
        return self.id.rpartition("/")[2]


@dataclass(frozen=True, eq=False)
class Paths(Ids):
    """The paths of the files with some ids."""

    ids: Ids
    root: str
    odd: dict[str, str]  # by id, those that are not just below the root

    def __len__(self) -> int:
        return len(self.ids)

    def at(self, positions: Positions) -> list[str]:
        return self.of(self.ids.at(positions))

    def of(self, ids: list[str]) -> list[str]:
        return [self.odd.get(name) or f"{self.root}/{name}" for name in ids]

    def take(self, positions: Positions) -> "Paths":
        ids = self.ids.take(positions)
        odd = {name: self.odd[name] for name in ids if name in self.odd} if self.odd else {}
        return Paths(ids, self.root, odd)


@dataclass(frozen=True, eq=False)
class Files(Sequence[File]):
    paths: Paths
    stamps: Array

    @classmethod
    def of(cls, files: Sequence[File]) -> "Files":
        if isinstance(files, Files):
            return files
        paths = Paths(as_ids([file.id for file in files]), "", {f.id: f.path for f in files})
        return cls(paths, as_stamps([stamp(file.status) for file in files]))

    def __len__(self) -> int:
        return len(self.stamps)

    @overload
    def __getitem__(self, index: int) -> File: ...
    @overload
    def __getitem__(self, index: slice) -> list[File]: ...
    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self[index : index + 1 or None][0]
        ids, statuses = self.ids[index], map(Status._make, self.stamps[index].tolist())
        return [*map(File, ids, self.paths.of(ids), statuses)]

    def __iter__(self) -> Iterator[File]:
        return (file for rows in scratch.spans(len(self), _AT_ONCE) for file in self[rows])

    @property
    def ids(self) -> Ids:
        return self.paths.ids

    @property
    def sizes(self) -> Positions:
        return self.stamps["f0"]

    def take(self, positions: Positions) -> "Files":
        if len(positions) == len(self) and scratch.is_run(positions):
            return self
        return replace(self, paths=self.paths.take(positions), stamps=self.stamps[positions])

    def in_order(self) -> "Files":
        """Return the files in the order of their ids."""
        return self.take(np.argsort(np.array(list(self.ids), object), kind="stable"))

    def have_suffixes(self, suffixes: Container[str]) -> NDArray[np.bool_]:
        """Return a mask of the files that have one of the suffixes, such as .png or .csv.gz."""
        numbers, of_files = self.suffixes
        return np.array([suffix in suffixes for suffix in numbers], bool)[of_files]

    @cached_property
    def suffixes(self) -> tuple[dict[str, int], Positions]:
        """A number for each distinct suffix, and each file's number."""
        numbers, found = dict[str, int](), np.empty(len(self), np.int64)
        for rows in scratch.spans(len(self), _AT_ONCE) if self else ():
            names = self.ids[rows]
            # Neighbours mostly share their suffix, which one search then shows.
            suffix, ending = full_suffix(names[0]), names[0][names[0].rfind(".") :]
            is_shared = suffix == ending.lower() and suffix not in COMPRESSIONS
            is_shared &= "\0".join([*names, ""]).count(f"{ending}\0") == len(names)
            suffixes = [suffix] if is_shared else map(full_suffix, names)
            found[rows] = [numbers.setdefault(each, len(numbers)) for each in suffixes]
        return numbers, found

    def are_settled(self) -> NDArray[np.bool_]:
        """Return a mask of the files whose stamps a later write must change."""
        return np.asarray(is_settled(tuple(self.stamps[part] for part in STAMP.names or ())))

    def stamped(self) -> Keys:
        """Return a hash of each file's path and stamp."""

        def of(rows: slice) -> Keys:
            paths = "\0".join(self.paths[rows]).encode(errors="surrogatepass").split(b"\0")
            stamps = self.stamps[rows].view(f"V{STAMP.itemsize}").tolist()
            return content_keys(map(operator.add, stamps, paths))

        return scratch.joined(map(of, scratch.spans(len(self))))

    def state(self) -> str | None:
        """Return a hash of all paths and stamps, or None if a write might not show yet."""
        if not self.are_settled().all():
            return None
        return digest(ascii([self.paths.root, self.paths.odd]), self.ids.joined(), self.stamps)


class Collected:
    """Gathers the files below a root."""

    def __init__(self, root: str) -> None:
        self._root, self._odd = root, dict[str, str]()
        self._ids, self._stamps = list[str](), list[Stamp]()
        self._piles = scratch.Pile(), scratch.Pile()

    def add(self, ids: Iterable[str], stamps: Iterable[Stamp], odd: dict[str, str]) -> None:
        """Take in some files. `odd` has the paths that do not follow from their ids."""
        self._ids += ids
        self._stamps += stamps
        self._odd |= odd
        if len(self._ids) >= _AT_ONCE:
            self._pile_up()

    def files(self) -> Files:
        self._pile_up()
        ids, stamps = (pile.array() for pile in self._piles)
        return Files(Paths(Texts(ids), self._root, self._odd), stamps)

    def _pile_up(self) -> None:
        self._piles[0].add(encoded(self._ids))
        self._piles[1].add(as_stamps(self._stamps))
        self._ids, self._stamps = [], []


def as_stamps(stamps: list[Stamp]) -> Array:
    return np.array(stamps, STAMP)


def named(files: Sequence[File], is_wanted: Callable[[str], object]) -> Sequence[File]:
    """Return the files whose ids pass a test."""
    if not isinstance(files, Files):
        return [file for file in files if is_wanted(file.id)]
    return files.take(np.flatnonzero(np.fromiter(map(bool, map(is_wanted, files.ids)), bool)))


def suffix_of(path: str) -> str:
    _, dot, suffix = path.rpartition(".")
    return "" if "/" in suffix or not dot else f".{suffix.lower()}"


def full_suffix(name: str) -> str:
    """Return a file's suffix with that of any compression, such as .nii.gz."""
    suffix = suffix_of(name)
    return suffix_of(uncompressed_name(name)) + suffix if suffix in COMPRESSIONS else suffix


def uncompressed_name(path: str) -> str:
    """Return the name without a suffix of compression, such as .gz."""
    return path.rpartition(".")[0] if path.lower().endswith(COMPRESSIONS) else path


def stem_of(path: str) -> str:
    """Return a file's name without its folders, its suffix and any compression."""
    name = uncompressed_name(path.rpartition("/")[2])
    return name.rpartition(".")[0] or name


def compressible(*suffixes: str) -> frozenset[str]:
    """Return the suffixes, alone and with that of each compression."""
    return frozenset(suffix + more for suffix in suffixes for more in ("", *COMPRESSIONS))


def total_size(files: Sequence[File]) -> int:
    """Return the bytes of all the files."""
    return int(Files.of(files).sizes.sum())


def mean_size(files: Collection[File]) -> int:
    """Return the bytes of an average file."""
    return sum(file.status.st_size for file in files) // max(len(files), 1)
