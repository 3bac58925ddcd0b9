"""The settings of a table."""

from collections.abc import Container
from typing import Self

from pydantic import Field

from tensorprep.tasks.codecs.chat.layouts import TITLES as CHAT_TITLES
from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name
from tensorprep.tasks.core.files.listing import compressible
from tensorprep.tasks.sources.base.names import captured_names
from tensorprep.tasks.sources.base.origin import ColumnKind
from tensorprep.tasks.sources.base.spec import NO_LABELS, OF_COLUMNS, Asked, FieldsSpec

COLUMN_ROLES = ("text", "image", "id", "split", "time")
JSON_LINES = compressible(".jsonl", ".ndjson")
TABLE_SUFFIXES = compressible(".csv", ".tsv", ".tab") | JSON_LINES | {".parquet", ".xls", ".xlsx"}


class TableSpec(FieldsSpec, Dialect):
    """How a table is written, and what each of its columns is for."""

    label_separator: str | None = Field(None, min_length=1, description="Between a row's labels.")
    text: str | None = Field(None, description="The column of texts to embed.")
    image: str | None = Field(None, description="The column of image paths or bytes.")
    id: str | None = Field(None, description="The column that names each row.")
    split: str | None = Field(None, description="The column that says train, val or test.")
    group: str | list[str] | None = Field(None, description="Rows that agree here share a split.")
    time: str | None = Field(None, description="The column of dates, by which rows are split.")
    columns: dict[str, ColumnKind] = Field({})

    @property
    def is_curated(self) -> bool:
        """Whether the rows get their columns, or are chosen, after their source has been read."""
        captured = {*captured_names(self.pattern)}
        names_captured = captured & {*map(column_name, self.all_columns())} or captured - {"group"}
        return bool(self.join or self.where or self.time or self.parts or names_captured)

    @property
    def groups(self) -> list[str]:
        """The titles of the columns that `group` names."""
        return [self.group] if isinstance(self.group, str) else self.group or []

    def uncurated(self) -> Self:
        """Return the settings for a kind of source that has no columns of its own."""
        if not self.is_curated:
            return self
        known = type(self).model_fields
        changes = {name: known[name].get_default() for name in OF_COLUMNS}
        changes["fields"] = {name: spec for name, spec in self.fields.items() if spec.files}
        changes |= {"label": NO_LABELS, "label_type": None} if self.label else {}
        return self.model_copy(update=changes | {"text": None})

    def leaves_in_file(self, column: str | None = None) -> bool:
        """Return whether workers read a column's samples from the table, which is behind a URL."""
        return bool(self.url) and self.needs_only_keys(column)

    def needs_only_keys(self, column: str | None) -> bool:
        """Return whether a scan can do without a column's samples, once it has their keys."""
        return not self.join and not (column and self.may_test(column))

    def may_test(self, column: str) -> bool:
        """Return whether a condition may read a column."""
        conditions = [*self.where, *(self.asked.conditions if self.asked else ())]
        return any(column in column_name(condition) for condition in conditions)

    def as_written(self) -> set[str]:
        """Return the columns in which 1.10 is not 1.1: keys, groups and texts."""
        keys = (title for join in self.join for title in join.matches or join.key)
        texts = [self.text] if self.text else self.field_columns(None, "text", "record", "chat")
        return {*map(column_name, filter(None, [*keys, *self.groups, *texts]))}

    def asked_of_parts(self) -> Asked:
        categories = (name for name, kind in self.kinds.items() if kind == "category")
        return Asked(
            written=sorted({*self.as_written(), *categories}),
            with_roles=[*map(column_name, self.named_columns())],
            kinds=self.kinds,
            conditions=self.where,
        )

    @property
    def kinds(self) -> dict[str, ColumnKind]:
        """What `columns:` says of each column, here or beside the parts that this is one of."""
        own = {column_name(title): kind for title, kind in self.columns.items()}
        shared = self.asked.kinds if self.asked else {}
        return shared | own | {name: kind for name, kind in shared.items() if kind == "ignore"}

    @property
    def ignored(self) -> set[str]:
        """The columns of which nothing may be stored."""
        return {name for name, kind in self.kinds.items() if kind == "ignore"}

    def kind_of(self, column: str) -> str | None:
        """Return what `columns:` says of a column."""
        return self.kinds.get(column)

    @property
    def is_of_texts(self) -> bool:
        return bool(self.text)

    def named_columns(self) -> list[str]:
        labels = [self.label] if isinstance(self.label, str) else self.label or []
        titles = [*labels, *self.groups, *(getattr(self, role) for role in COLUMN_ROLES)]
        return [title for title in titles if title and title != NO_LABELS]

    def all_columns(self) -> list[str]:
        of_fields = (title for name, spec in self.fields.items() for title in spec.columns(name))
        return [*self.named_columns(), *of_fields, *self.columns]

    def field_columns(self, *kinds: str | None) -> list[str]:
        """Return the columns of the fields that have one of these `as:`. None stands for none."""
        fields = ((name, spec) for name, spec in self.fields.items() if spec.kind in kinds)
        return [column_name(title) for name, spec in fields for title in spec.columns(name)]

    def text_columns(self) -> list[str]:
        if self.text:
            return [self.text]
        return [*self.field_columns(None, "text", "record"), *self.chat_columns()]

    def chat_columns(self) -> list[str]:
        """Return the columns that may hold parts of conversations."""
        if not (self.fields or self.text or self.image):
            return [name for name in CHAT_TITLES if name not in self.kinds]
        named = self.field_columns("chat")
        return [*named, *(n for n in CHAT_TITLES if named and n not in self.kinds)]

    def json_columns(self, inexact: Container[str]) -> list[str]:
        # A message may have to list the parts of a column that a role names.
        others = [*self.field_columns(None, "text"), *map(column_name, self.named_columns())]
        others += self.chat_columns()
        return [*self.field_columns("record", "objects"), *(n for n in others if n in inexact)]

    def keeps_objects(self, column: str, *, is_entered: bool) -> bool:
        return self.may_test(column) or not (is_entered or self.kind_of(column) == "ignore")

    def reads(self, column: str) -> bool:
        is_named = column in map(column_name, self.named_columns())
        return self.kind_of(column) != "ignore" and (is_named or not (self.text or self.image))

    def describes_a_table(self) -> bool:
        """Return whether any setting names a column, or says how a table is written."""
        return bool(self.named_columns() or self.dialect().keys() - {"encoding"})
