"""DuckDB, closed to files, to the network and to Python's variables."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

_CLOSED: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}


@contextmanager
def closed_engine(*, keeps_order: bool = True) -> Iterator[Any]:
    """Give a connection that can read only the tables that are registered with it."""
    import duckdb  # only joins and conditions need it

    config = _CLOSED | {"preserve_insertion_order": keeps_order}
    with closing(duckdb.connect(config=config)) as engine:
        engine.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        engine.execute("SET lock_configuration = true")
        yield engine
