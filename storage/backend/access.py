"""Keep a new store from being more open than the data that it is made of."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

PRIVATE = stat.S_IRWXU


def widest_mode(sources: Iterable[Path | None], group: int) -> int:
    """Return the most open permissions for a folder of `group` that expose none of `sources`.

    A source of None has no permissions, such as data in memory, and makes the folder private.
    """
    mode = 0o777
    for source in sources:
        if source is None:
            return PRIVATE
        for status, needed in _gates(source):
            if status.st_mode & needed != needed:
                is_shared = status.st_gid == group and (status.st_mode >> 3) & needed == needed
                if not is_shared:
                    return PRIVATE
                mode = PRIVATE | stat.S_IRWXG
    return mode


def narrow(path: Path, mode: int) -> None:
    """Take from a file or folder the permissions that `mode` lacks."""
    path.chmod(stat.S_IMODE(path.stat().st_mode) & (mode | ~0o777))


def _gates(source: Path) -> Iterator[tuple[os.stat_result, int]]:
    """Yield the status of each folder and file that guards the source, and the right it needs."""
    folders, seen = [source := source.resolve()], set[Path]()
    with suppress(OSError):
        yield source.stat(), stat.S_IXOTH if source.is_dir() else stat.S_IROTH
    for folder in folders:
        for above in {folder, *folder.parents} - seen:
            seen.add(above)
            if above.is_dir():
                yield above.stat(), stat.S_IXOTH
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                with suppress(OSError):
                    if not entry.is_dir():
                        yield entry.stat(), stat.S_IROTH
                    is_way_on = entry.is_dir() or entry.is_symlink()
                    if is_way_on and (inner := Path(entry.path).resolve()) not in seen:
                        folders.append(inner)
