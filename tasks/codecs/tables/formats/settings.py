"""The settings that say how a table is written."""

import unicodedata
from collections.abc import Container
from typing import Any, Literal

from pydantic import Field, PositiveInt, StrictBool

from tensorprep.storage.records import first_steps
from tensorprep.tasks.core.settings import Encoded


class Dialect(Encoded):
    """How to read a table's cells. A source's settings also tell what the columns are for."""

    delimiter: str | None = Field(None, min_length=1, max_length=4)
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = Field(None, description="Whether 01/02/2024 is in February.")
    quoted: bool | None = Field(None, description="If false, quotes are ordinary characters.")
    header: StrictBool | PositiveInt | None = Field(None, description="Its line, or false.")
    sheet: str | None = None
    missing: list[str] = Field([], description="What else stands for a missing number.")

    def dialect(self) -> dict[str, Any]:
        """Return those of these settings that were given."""
        return self.model_dump(include={*Dialect.model_fields}, exclude_defaults=True)

    @property
    def is_of_texts(self) -> bool:
        """Whether each row is the text of one column."""
        return False

    def named_columns(self) -> list[str]:
        """Return the titles of the columns that have a role, such as the label."""
        return []

    def text_columns(self) -> list[str]:
        """Return the titles of the columns that may be read as texts, and so stay as written."""
        return []

    def all_columns(self) -> list[str]:
        """Return the title of each column that any setting names."""
        return []

    def dotted_columns(self, names: Container[str]) -> dict[str, tuple[str, str]]:
        """For each dotted name that is none of the columns, return its column and the rest."""
        found = ((column_name(title), outer_column(title, names)) for title in self.all_columns())
        return {name: outer for name, outer in found if outer and name not in names}

    def json_columns(self, inexact: Container[str]) -> list[str]:
        """Return the columns to keep as JSON too, given those that Arrow cannot hold exactly."""
        return []

    def keeps_objects(self, column: str, *, is_entered: bool) -> bool:
        """Return whether a column of objects that no field reads is wanted as JSON."""
        return False

    def reads(self, column: str) -> bool:
        """Return whether a column gives a label, a feature or the like."""
        return True


def column_name(title: object) -> str:
    """Return a title without its case, its padding and the spelling of its accents."""
    return " ".join(unicodedata.normalize("NFC", str(title)).casefold().split())


def outer_column(title: str, names: Container[str]) -> tuple[str, str] | None:
    """Return the column that a title is or starts with, and the dotted name inside that."""
    steps = ((column_name(key), rest) for key, rest in first_steps(title))
    return next((step for step in steps if step[0] in names), None)
