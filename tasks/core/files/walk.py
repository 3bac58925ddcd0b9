"""List the files below a folder."""

import errno
import os
import secrets
import stat
import unicodedata
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tensorprep.errors import explained
from tensorprep.storage.backend.files import stamp
from tensorprep.storage.backend.remote import RemotePath, is_url
from tensorprep.storage.keys import Positions
from tensorprep.storage.store import MARKER
from tensorprep.tasks.core.files.listing import (
    ARCHIVE,
    COMPRESSIONS,
    Collected,
    File,
    Files,
    Status,
    named,
    suffix_of,
    uncompressed_name,
)
from tensorprep.tasks.core.files.opening import holder_of, status_of
from tensorprep.tasks.core.remarks import HIDDEN, Remarks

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
        numbers, of_files = self._suffixes
        is_wanted = np.array([suffix in suffixes for suffix in numbers], bool)
        return self.files.take(np.flatnonzero(is_wanted[of_files]))

    def suffix_counts(self) -> Counter[str]:
        """Return how many files have each suffix."""
        numbers, of_files = self._suffixes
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

    @cached_property
    def _suffixes(self) -> tuple[dict[str, int], Positions]:
        """A number for each distinct suffix, and each file's number."""
        numbers: dict[str, int] = {}
        suffixes = map(_full_suffix, self.files.ids)
        return numbers, np.fromiter((numbers.setdefault(s, len(numbers)) for s in suffixes), int)


def _full_suffix(name: str) -> str:
    suffix = suffix_of(name)
    return suffix_of(uncompressed_name(name)) + suffix if suffix in COMPRESSIONS else suffix


def is_hidden(name: str) -> bool:
    return not name or name.startswith(".") or name in _SYSTEM_NAMES


def hidden_part(path: str) -> str | None:
    """Return the path up to its first hidden name, so that a folder counts once; or None."""
    names = path.split("/")
    depth = next((at for at, name in enumerate(names, 1) if is_hidden(name)), 0)
    return "/".join(names[:depth]) if depth else None


def walk(root: Path, skips: Callable[[str], bool] = is_hidden) -> Listing:
    """Return the files below a folder, in the order of their ids."""
    listing = walk_quickly(root, skips)
    return listing.with_files(listing.files.in_order())


def walk_quickly(root: Path, skips: Callable[[str], bool] = is_hidden) -> Listing:
    """Return the files in any order. Links are followed, but never into a folder above them."""
    with explained(f"read {root}"):
        status = root.stat()
    if not root.is_dir():
        file = File(text_of(root.name), str(root), status)
        return Listing(Files.of([file]), is_folder=bool(ARCHIVE.search(root.name)))
    listing, found = Listing(Files.of([])), Collected(str(root))
    above = frozenset(_identity(folder.stat()) for folder in (root, *root.resolve().parents))
    folders = [(str(root), "", above)]
    while folders:
        folder, prefix, above = folders.pop()
        with explained(f"read {folder}"):
            names = os.listdir(folder)
            if prefix and MARKER in names:  # a store, which must not count as it grows
                continue
            is_odd = f"{folder}/" != f"{root}/{prefix}"
            for name, text in distinct_texts(names).items():
                path = f"{folder}/{name}"
                if skips(name):
                    if not os.path.exists(f"{path}/{MARKER}"):
                        listing.pass_over(HIDDEN, [prefix + text])  # a folder counts once
                    continue
                try:
                    status = os.stat(path)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ELOOP):
                        raise
                    if os.path.islink(path):
                        listing.rejected.append((prefix + text, "it is a broken link"))
                    continue
                if stat.S_ISREG(status.st_mode):
                    found.add(prefix + text, stamp(status), path if is_odd or name != text else "")
                elif stat.S_ISDIR(status.st_mode) and _identity(status) not in above:
                    folders.append((path, f"{prefix}{text}/", above | {_identity(status)}))
                else:
                    listing.pass_over(HIDDEN, [prefix + text])
    listing.files = found.files()
    return listing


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
