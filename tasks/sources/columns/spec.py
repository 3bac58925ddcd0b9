"""The settings of a table."""

from collections.abc import Container
from typing import Literal

from pydantic import Field

from tensorprep.tasks.codecs.tables.formats.settings import Dialect, column_name
from tensorprep.tasks.sources.base.spec import NO_LABELS, FieldsSpec

COLUMN_ROLES = ("text", "image", "id", "split", "group")


class TableSpec(FieldsSpec, Dialect):
    """How a table is written, and what each of its columns is for."""

    label_separator: str | None = Field(None, min_length=1, description="Between a row's labels.")
    text: str | None = Field(None, description="The column of texts to embed.")
    image: str | None = Field(None, description="The column of image paths or bytes.")
    id: str | None = Field(None, description="The column that names each row.")
    split: str | None = Field(None, description="The column that says train, val or test.")
    group: str | None = Field(None, description="Rows with one value here share a split.")
    columns: dict[str, Literal["number", "category", "date", "ignore"]] = Field({})

    @property
    def is_of_texts(self) -> bool:
        return bool(self.text)

    def named_columns(self) -> list[str]:
        labels = [self.label] if isinstance(self.label, str) else self.label or []
        titles = [*labels, *(getattr(self, role) for role in COLUMN_ROLES)]
        return [title for title in titles if title and title != NO_LABELS]

    def all_columns(self) -> list[str]:
        of_fields = (title for name, spec in self.fields.items() for title in spec.columns(name))
        return [*self.named_columns(), *of_fields, *self.columns]

    def field_columns(self, *kinds: str | None) -> list[str]:
        """Return the columns of the fields that have one of these `as:`. None stands for none."""
        fields = ((name, spec) for name, spec in self.fields.items() if spec.kind in kinds)
        return [column_name(title) for name, spec in fields for title in spec.columns(name)]

    def text_columns(self) -> list[str]:
        return [self.text] if self.text else self.field_columns(None, "text", "record")

    def json_columns(self, inexact: Container[str]) -> list[str]:
        # A message may have to list the parts of a column that a role names.
        others = [*self.field_columns(None, "text"), *map(column_name, self.named_columns())]
        return [*self.field_columns("record", "objects"), *(n for n in others if n in inexact)]

    def reads(self, column: str) -> bool:
        kinds = {column_name(title): kind for title, kind in self.columns.items()}
        is_named = column in map(column_name, self.named_columns())
        return kinds.get(column) != "ignore" and (is_named or not (self.text or self.image))

    def describes_a_table(self) -> bool:
        """Return whether any setting names a column, or says how a table is written."""
        return bool(self.named_columns() or self.dialect().keys() - {"encoding"})
