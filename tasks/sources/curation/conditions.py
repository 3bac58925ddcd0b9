"""Test rows against a condition in SQL, which can read their columns and nothing else."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from tensorprep.errors import UsageError, some
from tensorprep.storage.meta.table import Cells
from tensorprep.storage.records import first_steps, reach
from tensorprep.tasks.codecs.tables.formats.raw_table import is_text
from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name
from tensorprep.tasks.codecs.tables.formats.values import table_of_values
from tensorprep.tasks.codecs.tables.inference import plain
from tensorprep.tasks.sources.curation.engine import closed_engine

MAX_CHARACTERS = 1_000_000

_BEYOND_THE_ROW = {"SUBQUERY", "WINDOW", "STAR", "PARAMETER", "POSITIONAL_REFERENCE"}
_OF_THE_MOMENT = re.compile(r"current_(date|time\w*|setting|user|role)|local(time|timestamp)|ago")
_UNSTEADY = """
    SELECT function_name FROM duckdb_functions() GROUP BY ALL
    HAVING bool_and(stability <> 'CONSISTENT' OR function_type = 'aggregate')
"""
_COLUMNS_LISTED = 60


def meets(condition: str, columns: Mapping[str, Callable[[], Cells]], count: int) -> Cells:
    """Return true or false for each of `count` rows, or null for lack of a cell's value."""
    if not isinstance(condition, str) or not 0 < len(condition.strip()) <= MAX_CHARACTERS:
        raise UsageError(
            f'A condition is SQL of up to {MAX_CHARACTERS:,} characters, such as "quality > 3".'
        )
    with closed_engine() as engine:
        return _Condition(condition.strip().removesuffix(";"), columns, engine).tested(count)


class _Condition:
    def __init__(self, text: str, columns: Mapping[str, Callable[[], Cells]], engine: Any) -> None:
        self._text, self._columns, self._engine = text, columns, engine
        self._named = {column_name(name): name for name in columns}

    def tested(self, count: int) -> Cells:
        tree = self._parsed()
        nodes = [*_nodes(tree)]
        self._require_row_alone(nodes)
        given, unknown, is_dotted = {"\x1f": pa.nulls(count)}, [], False
        for node in (node for node in nodes if node["class"] == "COLUMN_REF"):
            name = ".".join(node["column_names"])
            folded = name.encode().lower().decode()  # DuckDB ignores the case of ASCII alone
            if folded not in given and (cells := self._cells(name)) is not None:
                given[folded] = cells
            if folded in given:
                is_dotted, node["column_names"] = is_dotted or "." in name, [name]
            elif _OF_THE_MOMENT.fullmatch(folded):
                raise self._refusal(f"{name} differs from run to run. Write its value.")
            else:
                unknown.append(name)  # or the parameter of a lambda
        select = f"SELECT {self._text}"
        if is_dotted:  # each is now one name in quotes
            select = self._one("SELECT json_deserialize_sql(?)", json.dumps(tree))
        try:
            self._engine.register("given", pa.table(given).__arrow_c_stream__())
            query = f"SELECT CAST(({select.removeprefix('SELECT')}\n) AS BOOLEAN) FROM given"
            found = self._engine.sql(query).to_arrow_table()[0]
        except duckdb.Error as error:
            raise self._explained(error, unknown, given) from None
        if len(found) != count:
            raise self._refusal("It must give one truth value for each row.")
        return found

    def _parsed(self) -> dict[str, Any]:
        try:
            tree = json.loads(self._one("SELECT json_serialize_sql(?)", f"SELECT {self._text}"))
        except RecursionError:
            raise self._refusal("It is nested too deeply. Use IN for many values.") from None
        if tree["error"]:
            raise self._refusal(
                f"It is no SQL: {tree['error_message'].splitlines()[0]}. Put texts in single "
                'quotes, and a column such as "group" or "file name" in double quotes.'
            )
        node, *others = (statement["node"] for statement in tree["statements"])
        is_bare = node.get("from_table", {}).get("type") == "EMPTY" and not node["where_clause"]
        if others or not is_bare or len(node["select_list"]) != 1:
            raise self._refusal("Write only what would follow WHERE.")
        return dict(tree)

    def _require_row_alone(self, nodes: list[dict[str, Any]]) -> None:
        if _BEYOND_THE_ROW.intersection(node["class"] for node in nodes):
            raise self._refusal("It can read only the row's own columns. Join a table for more.")
        calls = (node for node in nodes if node["class"] == "FUNCTION")
        names = {call["function_name"].lower() for call in calls}
        if names := {name for name in names if name.isidentifier()}:
            unsteady = {name for (name,) in self._engine.execute(_UNSTEADY).fetchall()}
            for name in sorted(
                n for n in names if n in {*unsteady, "age", "hash"} or _OF_THE_MOMENT.fullmatch(n)
            ):
                raise self._refusal(
                    f"{name}() depends on more than the row. Write a date or a number in its "
                    "place; `md5_number(id::text) % 10 = 0` takes a steady sample."
                )

    def _cells(self, name: str) -> Cells | None:
        """Return a column, or what a dotted name means in a column of JSON."""
        for outer, path in first_steps(name):
            if (known := self._named.get(column_name(outer))) is not None:
                cells = self._columns[known]()
                cells = self._inside(cells, outer, path) if path else cells
                return pa.nulls(len(cells)) if cells.null_count == len(cells) else cells
        return None

    def _inside(self, cells: Cells, outer: str, path: str) -> Cells:
        with suppress(ValueError, TypeError):
            values = [text and reach(json.loads(text), path) for text in cells.to_pylist()]
            if any(value is not None for value in values) or not values:
                return plain(table_of_values(outer, {"part": values}, Dialect()).columns["part"])
        raise self._refusal(f"No row has '{path}' in its '{outer}'.")

    def _explained(
        self, error: Exception, unknown: list[str], given: dict[str, Cells]
    ) -> UsageError:
        if unknown and isinstance(error, duckdb.BinderException):
            return self._refusal(
                f"There is no column '{unknown[0]}'. The rows have: "
                f"{some(self._columns, _COLUMNS_LISTED)}. A text goes in single quotes."
            )
        cause = str(error).splitlines()[0].partition("Error: ")[2].rstrip(".")
        texts = [f"'{name}' (it has {_a_word(c)!r})" for name, c in given.items() if is_text(c)]
        if texts and re.search("VARCHAR|convert string", cause):
            cause += (
                f". Read as text: {some(texts)}. If one has numbers, list its other words in "
                "`missing:`, or use TRY_CAST(name AS DOUBLE)"
            )
        elif "No function matches" in cause and "BIGINT" in cause:
            cause += ". To read whole numbers as texts, write name::text"
        return self._refusal(f"{cause}.")

    def _one(self, query: str, argument: str) -> str:
        return str(self._engine.execute(query, [argument]).fetchall()[0][0])

    def _refusal(self, why: str) -> UsageError:
        text = self._text if len(self._text) <= 200 else f"{self._text[:200]}..."
        return UsageError(f"Cannot test `{text}`. {why}")


def _a_word(cells: Cells) -> str:
    """Return the first cell that is no number, which is why its column is read as text."""
    words = cells.filter(pc.invert(pc.match_substring_regex(cells, r"^[-+]?\d[\d.,]*$")))
    return str((words if len(words) else cells.drop_null())[0].as_py()[:30])


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    """Yield each expression in DuckDB's syntax tree."""
    waiting = [tree]
    while waiting:
        if isinstance(part := waiting.pop(), dict | list):
            waiting += reversed([*part.values()] if isinstance(part, dict) else part)
            if isinstance(part, dict) and "class" in part:
                yield part
