"""A checked local copy of the remote artifacts in use, within a size cap."""

import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from tensorprep.errors import DamageError, UsageError, explained
from tensorprep.storage.backend.files import listing, locked
from tensorprep.storage.backend.remote_cache import private_cache
from tensorprep.storage.format import artifact
from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.keys import Array, digest
from tensorprep.storage.mapping import map_file

DEFAULT_CAP = "10GB"
_COPY_NAME = re.compile(r"[0-9a-f]{32}\.pt")


class GoneError(Exception):
    """The artifact is no longer what the catalog says."""


def cap() -> int:
    """Return the most bytes that downloaded artifacts may take on this machine."""
    given = os.environ.get("TENSORPREP_CACHE_SIZE") or DEFAULT_CAP
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", given.strip().lower())):
        raise UsageError(f"TENSORPREP_CACHE_SIZE must be a size such as 500MB, not '{given}'.")
    power = " kmgt".index(size[2] or " ")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** power)


def fetch(catalog: Catalog, entry: Entry) -> Array:
    """Download an artifact unless it is cached, and return its checked bytes.

    They are mapped from the cached copy, or held in memory if they exceed the cap.
    """
    place, folder = catalog.folder / entry.name, private_cache("artifacts")
    copy = folder / f"{digest([str(place), entry.stamp])}.pt"
    # Whoever wants it next waits here, and downloads nothing.
    with locked(folder / f".{copy.name[:2]}.lock"), explained(f"read {place}"):
        with suppress(OSError, DamageError), copy.open("rb") as file:
            artifact.parse(place, file)
            os.utime(copy)
            return map_file(copy, entry.size)
        try:
            content = place.read_bytes()
            layout = artifact.parse_whole(place, content).layout
        except FileNotFoundError:
            raise GoneError from None
        except DamageError as error:
            catalog.condemn(entry, str(error))
            raise GoneError from None
        if layout != entry.layout:
            raise GoneError
        if len(content) > cap():
            return np.frombuffer(content, np.uint8)
        with locked(folder / ".lock"), explained(f"write {copy}"):
            copy.unlink(missing_ok=True)
            _shrink(folder, cap() - len(content))
            copy.write_bytes(content)  # if this is cut short, the next check fails
            return map_file(copy, len(content))


def _shrink(folder: Path, size: int) -> None:
    """Delete the least recently used copies until the rest fit in `size` bytes."""
    copies = sorted(listing(folder, _COPY_NAME).items(), key=lambda item: item[1][1])
    excess = sum(seen[0] for _, seen in copies) - size
    for name, seen in copies:
        if excess > 0:
            (folder / name).unlink(missing_ok=True)
            excess -= seen[0]
