"""Read the rows of a query from SQLite or PostgreSQL, without the means to change anything."""

import datetime
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tensorprep.errors import TransientError, UsageError, missing_extra, some
from tensorprep.hiding import without_known_secrets
from tensorprep.storage.backend import scratch
from tensorprep.tasks.codecs.tables.formats.raw_table import RawTable
from tensorprep.tasks.codecs.tables.formats.settings import Dialect
from tensorprep.tasks.codecs.tables.formats.values import TableMaker, table_of_blocks

_FIRST_ROWS, _GROWTH = 64, 4  # a row may hold a photo
_BLOCKS_IN_MEMORY = 8  # Python's values take several times their bytes
_SECONDS_TO_CONNECT = 20
_PLAIN = {type(None), bool, int, float, str, bytes, list, dict, datetime.date, datetime.datetime}


def read_query(
    name: str, database: Path | str, query: str, password: str | None, source: Dialect
) -> RawTable:
    """Return the rows of a query. They arrive in blocks, and so may be larger than memory."""
    opened = _sqlite(database) if isinstance(database, Path) else _postgresql(database, password)
    pile, edges, size = scratch.Pile(), [0], _FIRST_ROWS
    with opened as cursor:
        cursor.execute(query)
        if not cursor.description:
            raise UsageError(f"The query on {database} gives no columns. Write a SELECT.")
        titles = [column[0] for column in cursor.description]
        while (rows := cursor.fetchmany(size)) or len(edges) == 1:
            columns = [*map(_plain, zip(*rows, strict=True))] or [[]] * len(titles)
            pile.add(np.frombuffer(block := pickle.dumps(columns), np.uint8))
            edges.append(len(pile))
            size = min(
                _GROWTH * size, size * scratch.block_bytes() // _BLOCKS_IN_MEMORY // len(block) + 1
            )

    def parts(maker: TableMaker) -> Iterator[RawTable]:
        done, content = 0, pile.array()
        for start, end in pairwise(edges):
            columns = pickle.loads(content[start:end].data)
            lines = range(done + 1, (done := done + len(columns[0])) + 1)
            yield maker.of_columns([*zip(titles, columns, strict=True)], lines)

    return table_of_blocks(name, source, parts)


def _plain(values: tuple[Any, ...]) -> list[Any]:
    """Return the values as a file could hold them: a UUID as its text, a Decimal as a number."""

    def plain(value: Any) -> Any:
        if isinstance(value, Decimal):
            return int(value) if value.as_tuple().exponent == 0 else float(value)
        if isinstance(value, datetime.timedelta):
            return value.total_seconds()
        return value if type(value) in _PLAIN else str(value)

    return [*values] if _PLAIN.issuperset(map(type, values)) else [*map(plain, values)]


@contextmanager
def _sqlite(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise UsageError(f"There is no SQLite file {path}. Check the path.")
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # that could write another file
            connection.execute("PRAGMA query_only = ON")
            tables = connection.execute("SELECT name FROM sqlite_master WHERE type != 'index'")
            names = sorted(name for (name,) in tables)
            yield connection.cursor()
    except (sqlite3.Error, sqlite3.Warning) as error:
        if "locked" in str(error):
            raise TransientError(f"{path} is locked by a writer. Run again later.") from None
        known = f" It has {some(names, 30)}." if "no such table" in str(error) else ""
        raise UsageError(
            f"Cannot read the query from {path}: {str(error).rstrip('.')}.{known} Give a SQLite "
            "file, and one SELECT on it."
        ) from None


@contextmanager
def _postgresql(url: str, password: str | None) -> Iterator[Any]:
    try:
        import psycopg
    except ImportError:
        raise missing_extra("PostgreSQL", '"psycopg[binary]"', "postgres") from None
    patience = None if "connect_timeout=" in url else _SECONDS_TO_CONNECT
    try:
        with closing(psycopg.connect(url, password=password, connect_timeout=patience)) as server:
            server.read_only = True
            with server.cursor("tensorprep") as cursor:  # with a name, the rows stay on the server
                yield cursor
    except psycopg.Error as error:
        cause = without_known_secrets(error.diag.message_primary or str(error).partition("\n")[0])
        if not isinstance(error, psycopg.OperationalError):
            raise UsageError(
                f"Cannot read the query from {url}: {cause}. Give one SELECT that changes nothing."
            ) from None
        problem = f"Cannot read from {url}: {cause}."
        if "password" in cause:  # trying again could lock the account
            remedy = "Set PGPASSWORD, or give the source a `password` from tp.secret."
            raise UsageError(f"{problem} {remedy}") from None
        raise TransientError(f"{problem} Check the server and the URL, and run again.") from None
