"""Read the table that a join names: from files, from a query or from memory."""

from typing import Any

from tensorprep.errors import UsageError
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.formats import read_table
from tensorprep.tasks.codecs.tables.formats.queries import read_query
from tensorprep.tasks.codecs.tables.formats.raw_table import RawTable
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.codecs.tables.formats.values import table_of_values
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.walk import walk
from tensorprep.tasks.sources.base.origin import JoinSpec, Origin
from tensorprep.tasks.sources.base.spec import FieldSpec
from tensorprep.tasks.sources.columns.spec import TABLE_SUFFIXES, TableSpec
from tensorprep.tasks.sources.listing import list_objects


def read_side_table(join: JoinSpec, source: TableSpec) -> Combined:
    """Return a joined table, with the columns that the source's fields read as they are written."""
    fields = {name: spec for name, spec in source.fields.items() if not spec.files}
    if source.text:
        fields["text"] = FieldSpec.model_validate({"column": source.text, "as": "text"})
    columns = dict.fromkeys([*source.named_columns(), *join.key], "category") | source.columns
    roles: dict[str, Any] = {"id": join.key[0], "fields": fields, "columns": columns | join.columns}
    roles |= {"where": source.where, "asked": source.asked}
    spec = TableSpec.model_construct(**join.dialect(), **roles)
    if join.query:
        return Combined([queried(join, join.title, spec)])
    if join.data is None:
        return Combined([read_table(file, spec) for file in _files(join)])
    if not any(hasattr(join.data, name) for name in ("items", "append", "column_names", "columns")):
        raise UsageError("A join's `data` is a data frame, a list of dicts or a dict of lists.")
    return Combined([table_of_values(join.title, _with_key(join), spec)])


def _with_key(join: JoinSpec) -> Any:
    """Return a join's data. A data frame that has the key in its index gets it as a column."""
    levels = getattr(getattr(join.data, "index", None), "names", ())
    keys = [
        n for n in levels if column_name(n) in map(column_name, join.key) and n not in join.data
    ]
    return join.data.reset_index(keys) if keys else join.data


def queried(origin: Origin, name: str, spec: TableSpec) -> RawTable:
    """Return the rows that the query of a source or of a join gives."""
    return read_query(
        name, origin.database or origin.path, str(origin.query), origin.password, spec
    )


def _files(join: JoinSpec) -> list[File]:
    if not (join.url or join.path.exists()):
        raise UsageError(f"The joined table {join.path} does not exist. Check the path.")
    listing = list_objects(join.url) if join.url else walk(join.path)
    files = listing.with_suffixes(TABLE_SUFFIXES) if listing.is_folder else listing.files
    if not files:
        raise UsageError(f"{join.place} holds no table to join. Name the table's file.")
    return sorted(file for file in files if not file.name.startswith("~$"))
