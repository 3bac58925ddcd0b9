"""What a version needs of the store's artifacts."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorprep.storage.format.artifact import STATE
from tensorprep.storage.format.manifest import Manifest
from tensorprep.storage.format.version import Version
from tensorprep.storage.index.catalog import Catalog
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.keys import Keys
from tensorprep.storage.store import Store

_SPACE = "artifacts of versions"


class Need(NamedTuple):
    """Some rows of one step, or its state, without which a version is not whole."""

    column: str
    kind: str
    step_key: str
    keys: Keys | None  # None for the step's state

    def relevant(self, entries: list[Entry]) -> list[Entry]:
        wanted = self.step_key, STATE if self.keys is None else "rows"
        return [entry for entry in entries if (entry.step_key, entry.holds) == wanted]

    def sound(self, entries: list[Entry]) -> list[Entry]:
        return [entry for entry in self.relevant(entries) if not entry.problem]

    def is_met(self, catalog: Catalog, entries: list[Entry]) -> bool:
        sound = self.sound(entries)
        return bool(sound) and (self.keys is None or catalog.locate_in(sound, self.keys).is_whole)


def needs_of(version: Version) -> Iterator[Need]:
    for column in version.columns.values():
        if column.view or column.fitted:
            yield Need(column.name, column.kind, column.key, None)
        if column.kept and not column.view:
            yield Need(column.name, column.kind, column.key, version.keys(column))
    for spare in version.spare:
        yield Need(spare.column, version.columns[spare.column].kind, spare.step_key, spare.keys)


def artifacts_of(
    store: Store, manifest: Manifest, version: Version | None = None
) -> dict[str, list[Entry]]:
    """Return the artifacts that each column needs. The index remembers a large version's."""
    catalog, stored = store.catalog, dict[str, Entry]()
    for column in manifest.columns.values():
        for key in {column.key} | {key for name, key in manifest.spare if name == column.name}:
            stored |= {e.name: e for e in catalog.entries(column.kind, key) if not e.problem}
    names: dict[str, list[str]] | None = store.index.get(_SPACE, manifest.id)
    if names is None or any(name not in stored for files in names.values() for name in files):
        names, is_whole = {column: [] for column in manifest.columns}, True
        for need in needs_of(version or manifest.version()):
            sound = need.sound(list(stored.values()))
            located = None if need.keys is None else catalog.locate_in(sound, need.keys)
            used = located.used if located else sound
            is_whole &= located.is_whole if located else bool(sound)
            names[need.column] = [*dict.fromkeys([*names[need.column], *(e.name for e in used)])]
        if manifest.pages and is_whole:
            store.index.put(_SPACE, {manifest.id: names})
    return {column: [stored[name] for name in files] for column, files in names.items()}
