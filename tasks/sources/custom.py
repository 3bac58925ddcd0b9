"""Kinds of source that users add, as a function from a path to data in memory."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tensorprep.errors import TensorprepError, explained
from tensorprep.storage.backend.remote import RemotePath
from tensorprep.tasks.core.files.listing import File, named
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.runtime.imports import import_reference
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.memory.spec import MemorySpec
from tensorprep.tasks.sources.source import Claim, Evidence, Source

Reader = TypeVar("Reader", bound=Callable[..., Any])
registered: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {}


def source(name: str, *suffixes: str) -> Callable[[Reader], Reader]:
    """Register `reader(path, **options)` as a kind of source.

    The reader returns anything that `tp.run` takes from memory, such as a Dataset or a pair of
    arrays. Rows are keyed by what it returns, so its code can change freely.

    Args:
        name: The source's `type:`.
        suffixes: Files that end in one of these are read with it, without a `type:`.

    Example:
        >>> @tp.source("points", ".xyz")
        ... def read_points(path):
        ...     return np.loadtxt(path)
    """

    def register(reader: Reader) -> Reader:
        registered[name] = reader, tuple(suffix.lower() for suffix in suffixes)
        return reader

    return register


def suffixes() -> dict[str, tuple[str, ...]]:
    """Return the suffixes of each registered kind."""
    return {name: endings for name, (_, endings) in registered.items()}


@dataclass(eq=False)
class CustomSource(Source[MemorySpec]):
    """The files that a user's function reads. It gets the source's path, and so all of them."""

    spec: MemorySpec
    listing: Listing
    cache: PartCache
    name: str
    reader: Callable[..., Any]
    endings: tuple[str, ...] = ()

    def recognised(self) -> Sequence[File]:
        if self.spec.type == self.name:
            return self.listing.files
        return named(self.listing.files, lambda name: name.lower().endswith(self.endings))

    def claim(self) -> Claim | None:
        if self.spec.type:  # a reader may need no file
            return Claim(self.listing.files, Evidence.ASKED, holds_many_rows=True)
        return self.claiming(self.recognised(), Evidence.NAMED)

    def parts(self, claim: Claim) -> Sequence[File]:
        return ()  # its code may have changed

    def require_known_settings(self) -> None:
        """Refuse none: what the reader returns decides which of them apply."""

    def scan(self, claim: Claim) -> Scan:
        from tensorprep.tasks.sources.memory.data import scan_memory

        with tempfile.TemporaryDirectory() as folder:
            path = self._downloaded(Path(folder)) if self.spec.url else self.spec.path
            try:
                data = self.reader(path, **self.spec.options)
            except Exception as error:
                name, place = self.reader.__name__, self.spec.place
                raise TensorprepError(
                    f"The source reader {name} failed on {place}: {error!r}"
                ) from error
            scan = scan_memory(data, self.spec, self.cache)
        scan.used = {*self.listing.files.ids}
        return scan

    def _downloaded(self, folder: Path) -> Path:
        for file in self.listing.files:
            with explained(f"read {file.path}"):
                (folder / file.id).parent.mkdir(parents=True, exist_ok=True)
                RemotePath(file.path).download(folder / file.id)
        return folder / file.id if file.path == self.spec.url else folder


def sources(spec: Any, listing: Listing, cache: PartCache, folder: Path) -> Iterator[CustomSource]:
    """Yield each registered kind, and the one that `type:` names as `module:function`."""
    if spec.type and ":" in spec.type:
        yield CustomSource(spec, listing, cache, spec.type, import_reference(spec.type, folder))
    for name, (reader, endings) in registered.items():
        yield CustomSource(spec, listing, cache, name, reader, endings)
