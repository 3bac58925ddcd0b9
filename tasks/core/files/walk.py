"""List the files below a folder."""

import errno
import os
import stat
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tensorprep.errors import explained
from tensorprep.storage.backend.files import stamp
from tensorprep.storage.store import MARKER
from tensorprep.tasks.core.files.listing import Collected, File, Files
from tensorprep.tasks.core.remarks import HIDDEN, Remarks

_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


@dataclass
class Listing(Remarks):
    files: Sequence[File] = ()
    others: Sequence[File] = ()  # of another kind than the source's
    # Given by a run whose tasks can read new images: those are then put here, and get guessed keys.
    unread: list[Files] | None = None

    def copy(self) -> "Listing":
        """For a reader, which changes it."""
        (other := Listing(self.files, self.others, self.unread)).absorb(self)
        return other


def are_the_bulk(some: Sequence[File], files: Sequence[File]) -> bool:
    """Whether they have nearly all the bytes."""
    own, total = (sum(file.status.st_size for file in part) for part in (some, files))
    return bool(some) and own >= 0.9 * total


def is_hidden(name: str) -> bool:
    return not name or name.startswith(".") or name in _SYSTEM_NAMES


def walk(root: Path, skips: Callable[[str], bool] = is_hidden) -> Listing:
    """Its files are in the order of their ids."""
    return in_order(walk_quickly(root, skips))


def in_order(listing: Listing) -> Listing:
    return replace(listing.copy(), files=Files.of(listing.files).in_order())


def walk_quickly(root: Path, skips: Callable[[str], bool] = is_hidden) -> Listing:
    """In any order. Follows links, but never into a folder that it is already inside."""
    with explained(f"read {root}"):
        status = root.stat()
    if not root.is_dir():
        return Listing([File(text_of(root.name), str(root), status)])
    listing, found = Listing(), Collected(str(root))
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
    """A file name as composed Unicode, with bytes that are not UTF-8 spelled out."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def distinct_texts(names: list[str]) -> dict[str, str]:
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
