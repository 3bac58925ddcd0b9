"""List the files below a folder."""

import errno
import os
import secrets
import stat
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensorprep.errors import explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import stamp
from tensorprep.storage.backend.remote import RemotePath, is_url
from tensorprep.storage.store import MARKER
from tensorprep.tasks.core.files.listing import (
    ARCHIVE,
    Collected,
    File,
    Files,
    Status,
    named,
)
from tensorprep.tasks.core.files.opening import holder_of, status_of
from tensorprep.tasks.core.remarks import HIDDEN, Remarks

_Above: TypeAlias = frozenset[tuple[int, int]]  # the identities of the folders on the way to one
_AT_ONCE = 512
_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


@dataclass
class Listing(Remarks):
    """All files of a source. Its remarks tell of what was left out while they were listed."""

    files: Files
    is_folder: bool = True  # or an archive, which stands for one

    def with_files(self, files: Sequence[File]) -> "Listing":
        """Return a listing of other files, with a copy of these remarks."""
        (other := Listing(Files.of(files), self.is_folder)).absorb(self)
        return other

    def with_suffixes(self, suffixes: Container[str]) -> Files:
        """Return the files that have one of the suffixes, such as .png or .csv.gz."""
        return self.files.take(np.flatnonzero(self.files.have_suffixes(suffixes)))

    def suffix_counts(self) -> Counter[str]:
        """Return how many files have each suffix."""
        numbers, of_files = self.files.suffixes
        return Counter(dict(zip(numbers, np.bincount(of_files).tolist(), strict=True)))

    def without(self, files: Sequence[File]) -> Files:
        """Return all files but those."""
        if files is self.files:
            return self.files.take(np.arange(0))
        taken = {*Files.of(files).ids}
        return Files.of(named(self.files, lambda name: name not in taken))

    def at(self, path: str) -> File:
        """Return the file at a path, which may lie beyond this listing."""
        if not is_url(path):
            return File(path, path, status_of(path))
        if path in self.by_path:
            return self.by_path[path]
        tag = RemotePath(holder_of(path)).listed_tag() or secrets.randbits(64)  # then it is new
        return File(path, path, Status(0, 0, 0, tag))

    @cached_property
    def by_path(self) -> dict[str, File]:
        """Each file by its path."""
        return {file.path: file for file in self.files}


def is_hidden(name: str) -> bool:
    return not name or name.startswith(".") or name in _SYSTEM_NAMES


def hidden_part(path: str) -> str | None:
    """Return the path up to its first hidden name, so that a folder counts once; or None."""
    names = path.split("/")
    depth = next((at for at, name in enumerate(names, 1) if is_hidden(name)), 0)
    return "/".join(names[:depth]) if depth else None


def walk(root: Path, skips: Callable[[str], bool] = is_hidden) -> Listing:
    """Return the files below a folder, in the order of their ids.

    Links are followed, but never into a folder above them.
    """
    with explained(f"read {root}"):
        status = root.stat()
    if not root.is_dir():
        file = File(text_of(root.name), str(root), status)
        return Listing(Files.of([file]), is_folder=bool(ARCHIVE.search(root.name)))
    walker = _Walker(str(root), skips)
    above = frozenset(_identity(folder.stat()) for folder in (root, *root.resolve().parents))
    folders = [walker.visit(str(root), "", above)]
    while folders:
        if inner := next(folders[-1], None):
            folders.append(walker.visit(*inner))
        else:
            folders.pop()
    return walker.listing.with_files(walker.found.files())


class _Walker:
    def __init__(self, root: str, skips: Callable[[str], bool]) -> None:
        self._root, self._skips = root, skips
        self.listing, self.found = Listing(Files.of([])), Collected(root)

    def visit(self, folder: str, prefix: str, above: _Above) -> Iterator[tuple[str, str, _Above]]:
        """Gather a folder's files, and yield each folder in it when its files' turn has come."""
        with explained(f"read {folder}"):
            names = os.listdir(folder)
            if prefix and MARKER in names:  # a store, which must not count as it grows
                return
            texts = distinct_texts(names)
            for name in [*filter(self._skips, names)]:
                if not os.path.exists(f"{folder}/{name}/{MARKER}"):
                    self.listing.pass_over(HIDDEN, [prefix + texts[name]])  # a folder counts once
                del texts[name]
            names, waiting = sorted(texts, key=texts.__getitem__), list[tuple[str, str, _Above]]()
            for rows in scratch.spans(len(names), _AT_ONCE):
                statuses = _statuses(folder, names[rows])
                ids = [prefix + texts[name] for name in names[rows]]
                if not waiting and all(s and stat.S_ISREG(s.st_mode) for s in statuses):
                    self._add(folder, names[rows], ids, statuses)
                    continue
                for name, text, status in zip(names[rows], ids, statuses, strict=True):
                    while waiting and waiting[-1][1] < text:  # a/1 comes after a.txt
                        yield waiting.pop()
                    if not status:
                        if os.path.islink(f"{folder}/{name}"):
                            self.listing.rejected.append((text, "it is a broken link"))
                    elif stat.S_ISREG(status.st_mode):
                        self._add(folder, [name], [text], [status])
                    elif stat.S_ISDIR(status.st_mode) and _identity(status) not in above:
                        waiting.append(
                            (f"{folder}/{name}", f"{text}/", above | {_identity(status)})
                        )
                    else:
                        self.listing.pass_over(HIDDEN, [text])
        yield from reversed(waiting)

    def _add(self, folder: str, names: list[str], ids: list[str], statuses: list[Any]) -> None:
        odd = {}
        if not (folder + "".join(names)).isascii():
            paths = {text: f"{folder}/{name}" for name, text in zip(names, ids, strict=True)}
            odd = {text: path for text, path in paths.items() if path != f"{self._root}/{text}"}
        self.found.add(ids, map(stamp, statuses), odd)


def _statuses(folder: str, names: list[str]) -> list[os.stat_result | None]:
    """Return the status of each name in a folder, or None for one that leads nowhere."""
    with suppress(OSError):  # by its descriptor, the folder's own path is looked up only once
        opened = os.open(folder, os.O_RDONLY)
        try:
            return [os.stat(name, dir_fd=opened) for name in names]
        finally:
            os.close(opened)
    return [_status(f"{folder}/{name}") for name in names]


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP):
            raise
    return None


def text_of(name: str) -> str:
    """Return a file name as composed Unicode, with bytes that are not UTF-8 spelled out."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def distinct_texts(names: list[str]) -> dict[str, str]:
    """Return a distinct id for each name."""
    if all(map(str.isascii, names)):
        return dict(zip(names, names, strict=True))
    texts = {name: text_of(name) for name in names}
    if len(set(texts.values())) < len(texts):
        # Linux lets both spellings of one name stand side by side; each needs its own id.
        taken = {text for name, text in texts.items() if name == text}
        for name in sorted(names):
            if name != texts[name] and texts[name] in taken:
                texts[name] = name.encode("unicode_escape").decode()
            taken.add(texts[name])
    return texts


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
