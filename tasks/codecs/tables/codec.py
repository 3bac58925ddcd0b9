"""A table's features as a field: one float64 for each cell."""

from typing import Any, cast

from tensorprep.storage.keys import Array
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.samples import Samples


class TableCodec(Codec):
    name = "table"
    description = "a table of features"
    default_steps = ("load", "normalise")
    has_copies = False
    hashes_samples = False  # its cells are in memory since the scan, and cannot change

    @property
    def form(self) -> Form:
        return Form("float64", [len(self.schema["columns"])], self.schema["columns"])

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        from tensorprep.tasks.codecs.tables.new_rows import read_new_rows

        return read_new_rows(given, self.schema, self.dialect, categories)

    def decode(self, samples: Samples) -> Array:
        return cast(Array, samples)
