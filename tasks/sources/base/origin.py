"""Where rows come from: a path, a URL, a database or memory. Sources and joins have one each."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias
from urllib.parse import unquote

from pydantic import Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from tensorprep.hiding import remember_secrets
from tensorprep.storage.backend.remote import checked_url, is_url
from tensorprep.tasks.codecs.tables.formats.settings import Dialect
from tensorprep.tasks.core.settings import Settings, listed

ColumnKind: TypeAlias = Literal["number", "category", "date", "ignore"]
Titles: TypeAlias = Annotated[list[str], listed]

# As SQLAlchemy spells them, perhaps with a driver after a plus.
_SQLITE = re.compile(r"sqlite(\+\w+)?:///")
_POSTGRESQL = re.compile(
    r"postgres(ql)?(\+\w+)?://((?P<user>[^:/@]*)(:(?P<password>.*))?@)?(?P<rest>[^@]*)", re.DOTALL
)
_KEYWORDS = re.compile(r"(host|dbname|user|password|port) ?=[^/]*[ ;]\w+ ?=", re.IGNORECASE)
_OTHER_DATABASE = re.compile(r"(sqlite|postgres|mysql|mariadb|mssql|oracle|duckdb)\w*(\+\w+)?://")


class Origin(Settings):
    """The settings that say where some rows lie."""

    path: Path = Field(Path(), description="A folder, a file, a URL or a database.")
    url: str | None = Field(None, description="Where a `path` that is a URL is kept.")
    database: str | None = Field(None, description="Where a `path` that is a server is kept.")
    query: str | None = Field(None, min_length=1, description="The SQL that gives the rows.")
    password: str | None = Field(None, exclude=True, repr=False, description="Never stored.")
    data: SkipJsonSchema[Any] = Field(None, exclude=True, repr=False)  # in place of a path

    @property
    def place(self) -> str:
        """Where the data is, in words."""
        if self.data is not None:
            return f"a {type(self.data).__name__} in memory"
        return self.database or self.url or str(self.path)

    @property
    def local_path(self) -> Path | None:
        """The folder or file that has the rows, if they lie on this machine's disk."""
        return None if self.url or self.database or self.data is not None else self.path

    def located(self, path_to: Callable[[Path], Path]) -> Self:
        """Return the same settings with absolute paths."""
        return self.model_copy(update={"path": path_to(self.path)})

    @classmethod
    def from_shorthand(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        url = given.get("database") or given.get("url") or given.get("path")
        if isinstance(url, str) and _KEYWORDS.match(url):
            raise ValueError("write a database as a URL, such as postgresql://user@host/shop")
        if not isinstance(url, str) or "://" not in url:
            return given
        if server := _POSTGRESQL.fullmatch(url):
            database, password = _without_password(server)
            return {"password": password} | given | {"path": ".", "database": database}
        if file := _SQLITE.match(url):
            return given | {"path": url[file.end() :]}
        if _OTHER_DATABASE.match(url):
            raise ValueError(
                "a database is sqlite:///shop.db or postgresql://user@host/shop. From any other, "
                "give a data frame."
            )
        local = {"path": url.removeprefix("file://"), "url": None}
        return given | ({"path": ".", "url": checked_url(url)} if is_url(url) else local)

    @field_validator("path", mode="before")
    @classmethod
    def _not_blank(cls, path: Any) -> Any:
        if isinstance(path, str) and not path.strip():
            raise ValueError("must be a folder, a file or a URL, but is empty")
        return path

    @model_validator(mode="after")
    def _fits_its_database(self) -> Self:
        remember_secrets(filter(None, [self.password]))
        if self.database and not self.query:
            raise ValueError('a database needs a `query`, such as "select * from orders"')
        if self.query and (self.url or self.data is not None):
            raise ValueError("a `query` needs a SQLite file on this machine, or a PostgreSQL URL")
        return self


class JoinSpec(Origin, Dialect):
    """A table in which each row looks up further columns."""

    key: Titles = Field(min_length=1, description="Its column that tells which row a line is for.")
    matches: Titles = Field([], description="The rows' column for that, if it has another name.")
    columns: dict[str, ColumnKind] = Field({}, description="How to read its columns.")

    @property
    def has_place(self) -> bool:
        """Whether it says where it lies. A query alone is for the source's database."""
        return self.data is not None or "path" in self.model_fields_set

    @property
    def title(self) -> str:
        """A short name for it in messages."""
        if self.query:
            words = " ".join(self.query.split())
            return f'"{words[:57]}..."' if len(words) > 60 else f'"{words}"'
        return self.place if self.data is not None else os.path.basename(self.place)

    @classmethod
    def from_shorthand(cls, given: Any) -> Any:
        if isinstance(given, str | os.PathLike):
            raise ValueError(f"needs its key, as in {{path: {os.path.basename(given)}, key: file}}")
        return super().from_shorthand(given)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.has_place or self.query):
            raise ValueError("needs a `path`")
        if self.matches and len(self.matches) != len(self.key):
            raise ValueError("needs as many columns in `matches` as in `key`")
        return self


def _without_password(server: re.Match[str]) -> tuple[str, str | None]:
    """Return a server's URL in a form that may be stored, and the password that it had."""
    address, _, query = server["rest"].partition("?")
    options = dict(option.partition("=")[::2] for option in query.split("&") if option)
    password = options.pop("password", None) or server["password"]
    if "sslpassword" in options:
        raise ValueError("put `sslpassword` into PostgreSQL's service file, and not into the URL")
    user, query = server["user"], "&".join(map("=".join, options.items()))
    url = f"postgresql://{f'{user}@' * bool(user)}{address}{f'?{query}' * bool(query)}"
    return url, password and unquote(password)
