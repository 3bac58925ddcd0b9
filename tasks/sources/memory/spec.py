"""The settings of data in memory."""

from typing import Any

from pydantic import Field

from tensorprep.tasks.sources.arrays.rows import ArraySpec
from tensorprep.tasks.sources.columns.spec import TableSpec


class MemorySpec(TableSpec, ArraySpec):
    """Data in memory may be a table or arrays, and may come from a user's reader."""

    options: dict[str, Any] = Field({}, description="Arguments for a reader of your own.")
