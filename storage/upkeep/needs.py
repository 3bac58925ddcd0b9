"""What a version needs of the store's artifacts."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorprep.storage.format.artifact import STATE
from tensorprep.storage.format.version import Version
from tensorprep.storage.index.catalog import Entry, locate
from tensorprep.storage.keys import Keys


class Need(NamedTuple):
    column: str
    kind: str
    step_key: str
    keys: Keys | None  # None for the step's state

    def own(self, entries: list[Entry]) -> list[Entry]:
        wanted = self.step_key, STATE if self.keys is None else "rows"
        return [entry for entry in entries if (entry.step_key, entry.holds) == wanted]

    def sound(self, entries: list[Entry]) -> list[Entry]:
        return [entry for entry in self.own(entries) if not entry.problem]

    def is_met(self, entries: list[Entry]) -> bool:
        sound = self.sound(entries)
        return bool(sound) and (
            self.keys is None or bool(locate(sound, self.keys).files.min() >= 0)
        )


def needs_of(version: Version) -> Iterator[Need]:
    for column in version.columns.values():
        if column.view or column.fitted:
            yield Need(column.name, column.kind, column.key, None)
        if column.kept and not column.view:
            yield Need(column.name, column.kind, column.key, version.keys(column))
    for spare in version.spare:
        yield Need(spare.column, version.columns[spare.column].kind, spare.step_key, spare.keys)
