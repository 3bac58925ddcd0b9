"""A disposable memory of things that are slow to work out. Losing it costs only time."""

import marshal
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tensorprep.storage.keys import content_key

_LAYOUT, _EARLIER_LAYOUT = "entries_v2", "entries_v1"
MAX_ENTRY_BYTES = 999_000_000  # SQLite takes no more, so a larger one is not remembered


class Index:
    """A SQLite cache of plain Python values, by space and name. Without a path it keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path = path

    def get(self, space: str, name: str) -> Any:
        return self.some(space, [name]).get(name)

    def some(self, space: str, names: Iterable[str]) -> dict[str, Any]:
        return self._select(space, "AND name = ?", [(name,) for name in names])

    def names(self, space: str) -> list[str]:
        statement = f"SELECT name FROM {_LAYOUT} WHERE space = ?"
        return [name for (name,) in self._execute(statement, [(space,)])]

    def all(self, space: str) -> dict[str, Any]:
        return self._select(space, "", [()])

    def put(self, space: str, entries: Mapping[str, Any]) -> None:
        blobs = {name: marshal.dumps(value) for name, value in entries.items()}
        self._execute(
            f"REPLACE INTO {_LAYOUT} VALUES (?, ?, ?, ?)",
            [
                (space, name, blob, _seal(space, name, blob))
                for name, blob in blobs.items()
                if len(blob) <= MAX_ENTRY_BYTES
            ],
        )

    def forget(self, space: str, names: Iterable[str]) -> None:
        statement = f"DELETE FROM {_LAYOUT} WHERE space = ? AND name = ?"
        self._execute(statement, [(space, name) for name in names])

    def clear(self, space: str) -> None:
        self._execute(f"DELETE FROM {_LAYOUT} WHERE space = ?", [(space,)])

    def shrink(self) -> None:
        self._execute(f"DROP TABLE IF EXISTS {_EARLIER_LAYOUT}", [()])
        self._execute("VACUUM", [()])

    def _select(self, space: str, condition: str, calls: list[tuple[str, ...]]) -> dict[str, Any]:
        statement = f"SELECT name, value, seal FROM {_LAYOUT} WHERE space = ? {condition}"
        entries = {}
        for name, blob, seal in self._execute(statement, [(space, *values) for values in calls]):
            # SQLite checks its own structure but not the values in it.
            if isinstance(blob, bytes) and seal == _seal(space, name, blob):
                with suppress(ValueError, EOFError):  # written by a newer Python
                    entries[name] = marshal.loads(blob)
        return entries

    def _execute(self, statement: str, calls: list[tuple[Any, ...]]) -> list[Any]:
        if self.path is None or not calls:
            return []
        try:
            # A connection for each call is safe across threads and forks.
            with closing(sqlite3.connect(self.path, timeout=10)) as database, database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute(
                    f"CREATE TABLE IF NOT EXISTS {_LAYOUT} "
                    "(space TEXT, name TEXT, value BLOB, seal BLOB, PRIMARY KEY (space, name))"
                )
                return [row for call in calls for row in database.execute(statement, call)]
        except (sqlite3.Error, UnicodeError, MemoryError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _NOT_DAMAGE:
                with suppress(OSError):
                    self.path.unlink()
            return []


_NOT_DAMAGE = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR}


def _seal(space: str, name: object, blob: bytes) -> bytes:
    return content_key(ascii((space, name)).encode() + content_key(blob))
