"""The pages that a store holds, and which of those are known to be sound."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from tensorprep.errors import DamageError, explained
from tensorprep.storage.backend.files import Place, Stamp, listing, stamp_of
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, RemotePath
from tensorprep.storage.backend.scratch import spans
from tensorprep.storage.format import artifact
from tensorprep.storage.format.manifest import write_page
from tensorprep.storage.format.pages import Page
from tensorprep.storage.index.database import Index

Done = TypeVar("Done")
_SOUND = "sound pages"


class PageFiles:
    def __init__(self, folder: Place, index: Index) -> None:
        self.folder, self._index = folder, index

    def path(self, name: str) -> Place:
        return self.folder / f"{name}.pt"

    def stamps(self) -> dict[str, Stamp]:
        found = listing(self.folder, artifact.FILE_NAME)
        return {name.removesuffix(".pt"): seen for name, seen in found.items()}

    def read(self, names: list[str]) -> Iterator[artifact.Artifact]:
        return self._each(self._read, names)

    def add(self, pages: Mapping[str, Page]) -> None:
        """Write those of the pages that are missing or damaged."""
        present, sound = self.stamps(), self._index.all(_SOUND)

        def ensure(name: str) -> tuple[str, Stamp | None]:
            with suppress(DamageError):
                if name in present and self._read(name):
                    return name, present[name]
            write_page(self.path(name), pages[name])
            return name, stamp_of(self.path(name))

        due = [name for name in pages if name not in present or sound.get(name) != present[name]]
        self._index.put(_SOUND, dict(self._each(ensure, due)))

    def forget(self, names: Iterable[str]) -> None:
        self._index.forget(_SOUND, names)

    def _read(self, name: str) -> artifact.Artifact:
        with explained(f"read {self.path(name)}"), artifact.rebuildable(self.path(name)):
            try:
                return artifact.read_whole(self.path(name))
            except DamageError:
                self.forget([name])  # so that the next run looks at it
                raise

    def _each(self, function: Callable[[str], Done], names: list[str]) -> Iterator[Done]:
        if not isinstance(self.folder, RemotePath):
            yield from map(function, names)
            return
        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            for some in spans(len(names), TRANSFERS_AT_ONCE):
                yield from pool.map(function, names[some])
