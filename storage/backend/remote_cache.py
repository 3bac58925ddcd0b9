"""The local folders that hold copies of remote data."""

from contextlib import suppress
from pathlib import Path

from tensorprep.errors import explained
from tensorprep.storage.backend.files import cache_folder


def private_cache(name: str) -> Path:
    """Return a folder of the cache that others cannot enter, since its data took credentials."""
    folder = cache_folder() / name
    with explained(f"write {folder}"):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o007:  # a group alone may share it on purpose
            with suppress(OSError):
                folder.chmod(0o700)
    return folder
