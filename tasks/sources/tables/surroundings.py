"""Look up the files around a table, in the source's listing wherever that has them."""

import os
import posixpath
from collections.abc import Iterable, Set
from functools import cached_property
from pathlib import Path

from tensorprep.errors import explained
from tensorprep.storage.backend.remote import is_url
from tensorprep.tasks.core.files.listing import ARCHIVE, File, Files, suffix_of
from tensorprep.tasks.core.files.opening import is_file, names_in, status_of
from tensorprep.tasks.core.files.walk import Listing, is_hidden
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.listing import list_objects, list_prefixes, with_members

_LEVELS_SEARCHED = 3


class Surroundings:
    """Finds the files that tables name.

    Some lie beyond the listing: beside a lone table, above it, or in an archive. On a disk those
    are looked up one by one. Behind a URL, whole folders are listed, once.
    """

    def __init__(self, listing: Listing, cache: PartCache) -> None:
        self.listing, self._cache, url = listing, cache, cache.spec.url or ""
        self._root = url if listing.is_folder else posixpath.dirname(url)
        self._opened: set[str] = set()  # archives, and folders outside the root

    def file(self, path: str) -> File | None:
        """Return the file at a path, if there is one."""
        if is_url(path):
            folder, name = posixpath.split(_normal(path))
            return self._objects_in(folder).get(name)
        if path in self.listing.by_path or not is_file(path):
            return self.listing.by_path.get(path)
        with explained(f"read {path}"):
            return File(path, path, status_of(path))

    def names_in(self, folder: str) -> Iterable[str]:
        """Return the names of the files in a folder."""
        return self._objects_in(_normal(folder)) if is_url(folder) else names_in(folder)

    def near(self, folder: str, suffixes: Set[str]) -> list[str]:
        """Return the files a few levels down only, since a table may lie in a home folder."""
        if is_url(folder):
            paths = [file.path for files in self._objects.values() for file in files.values()]
        else:
            levels = ("/".join("*" * depth) for depth in range(1, _LEVELS_SEARCHED + 1))
            paths = [str(path) for level in levels for path in Path(folder).glob(level)]
        steps = {
            p: os.path.relpath(p, folder).split("/") for p in paths if suffix_of(p) in suffixes
        }
        near = (path for path in steps if len(steps[path]) <= _LEVELS_SEARCHED)
        return [path for path in near if not any(map(is_hidden, steps[path]))]

    def ids_of(self, paths: Iterable[str]) -> set[str]:
        """Return the ids of the listed files that lie at these paths, or are archives on them."""
        used = {*map(_normal, paths)}
        used |= {
            archive for folder in {*map(os.path.dirname, used)} for archive in _archives(folder)
        }
        return {file.id for path, file in self.listing.by_path.items() if _normal(path) in used}

    @cached_property
    def _objects(self) -> dict[str, dict[str, File]]:
        """The objects that have been listed, by folder and name."""
        is_whole = self.listing.is_folder and not self._cache.spec.ignore
        others = () if is_whole else list_objects(self._root).files
        return _by_folder([*others, *self.listing.files])

    def _objects_in(self, folder: str) -> dict[str, File]:
        if (
            folder not in self._objects
            and (place := [*_archives(folder), folder][0]) not in self._opened
        ):
            self._opened.add(place)
            self._objects.update(_by_folder(self._unlisted(place)))
        return self._objects.get(folder, {})

    def _unlisted(self, place: str) -> Iterable[File]:
        """Return the members of an archive, or the objects in a folder outside the source."""
        if ARCHIVE.search(place) and (archive := self.file(place)):
            return with_members(Listing(Files.of([])), [archive], self._cache).files
        if f"{place}/".startswith(f"{self._root}/"):
            return ()
        level = list_prefixes(place, [""], deep=False)
        return list_objects(place, [level]).files if len(level.names) else ()


def _by_folder(files: Iterable[File]) -> dict[str, dict[str, File]]:
    folders: dict[str, dict[str, File]] = {}
    for file in files:
        folder, name = posixpath.split(_normal(file.path))
        folders.setdefault(folder, {})[name] = file
    return folders


def _archives(folder: str) -> list[str]:
    """Return the path of each folder on the way to this one that is named like an archive."""
    steps = folder.split("/")
    return ["/".join(steps[:at]) for at, step in enumerate(steps, 1) if ARCHIVE.search(step)]


def _normal(path: str) -> str:
    """Return a path without . and .., which never lead out of a URL's host or bucket."""
    if not is_url(path):
        return os.path.normpath(path)
    scheme, _, rest = path.partition("://")
    host, _, rest = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath('/' + rest.lstrip('/'))}".removesuffix("/")
