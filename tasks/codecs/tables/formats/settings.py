"""The settings that say how a table is written."""

import unicodedata
from typing import Any, Literal

from pydantic import Field, PositiveInt, StrictBool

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

    def reads(self, column: str) -> bool:
        """Return whether a column gives a label, a feature or the like."""
        return True


def column_name(title: object) -> str:
    """Case, padding and the spelling of accents make no other column."""
    return " ".join(unicodedata.normalize("NFC", str(title)).casefold().split())
