"""List the files below a folder."""

import errno
import os
import stat
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tensorprep.errors import explained
from tensorprep.storage.store import MARKER
from tensorprep.tasks.sources.base.remarks import HIDDEN, Remarks

_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


class File(NamedTuple):
    id: str
    path: str
    status: os.stat_result

    @property
    def suffix(self) -> str:
        return suffix_of(self.id)

    @property
    def name(self) -> str:
        return self.id.rpartition("/")[2]


@dataclass
class Listing(Remarks):
    files: list[File] = field(default_factory=list)  # sorted by id
    others: list[File] = field(default_factory=list)  # of another kind than the source's

    def copy(self) -> "Listing":
        """For a reader, which changes it."""
        (other := Listing(list(self.files), list(self.others))).absorb(self)
        return other


def suffix_of(path: str) -> str:
    _, dot, suffix = path.rpartition(".")
    return "" if "/" in suffix or not dot else f".{suffix.lower()}"


def are_the_bulk(some: list[File], files: list[File]) -> bool:
    """Whether they have nearly all the bytes."""
    own, total = (sum(file.status.st_size for file in part) for part in (some, files))
    return bool(some) and own >= 0.9 * total


def is_hidden(name: str) -> bool:
    return not name or name.startswith(".") or name in _SYSTEM_NAMES


def walk(root: Path, skips: Callable[[str], bool] = is_hidden) -> Listing:
    """Follows links, but never into a folder that it is already inside."""
    listing = Listing()
    with explained(f"read {root}"):
        status = root.stat()
    if not root.is_dir():
        return Listing([File(text_of(root.name), str(root), status)])
    above = frozenset(_identity(folder.stat()) for folder in (root, *root.resolve().parents))
    folders = [(str(root), "", above)]
    while folders:
        folder, prefix, above = folders.pop()
        with explained(f"read {folder}"):
            names = os.listdir(folder)
            if prefix and MARKER in names:  # a store, which must not count as it grows
                continue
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
                    listing.files.append(File(prefix + text, path, status))
                elif stat.S_ISDIR(status.st_mode) and _identity(status) not in above:
                    folders.append((path, f"{prefix}{text}/", above | {_identity(status)}))
                else:
                    listing.pass_over(HIDDEN, [prefix + text])
    listing.files.sort()
    return listing


def text_of(name: str) -> str:
    """A file name as composed Unicode, with bytes that are not UTF-8 spelled out."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def distinct_texts(names: list[str]) -> dict[str, str]:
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
