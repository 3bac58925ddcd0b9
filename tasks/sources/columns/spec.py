"""The settings of a table."""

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

    def text_columns(self) -> list[str]:
        fields = ((name, spec) for name, spec in self.fields.items() if spec.kind in (None, "text"))
        titles = (title for name, spec in fields for title in spec.columns(name))
        return [self.text] if self.text else [*titles]

    def reads(self, column: str) -> bool:
        kinds = {column_name(title): kind for title, kind in self.columns.items()}
        is_named = column in map(column_name, self.named_columns())
        return kinds.get(column) != "ignore" and (is_named or not (self.text or self.image))

    def describes_a_table(self) -> bool:
        """Return whether any setting names a column, or says how a table is written."""
        return bool(self.named_columns() or self.dialect().keys() - {"encoding"})
