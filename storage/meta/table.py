"""The metadata of some rows. Only reading its cells imports pyarrow, which a rerun does without."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Self, TypeAlias

import numpy as np
from blake3 import blake3

from tensorprep.storage.backend import scratch
from tensorprep.storage.keys import Array, Positions, as_bytes, digest

Arrow: TypeAlias = Any  # a pyarrow table
Cells: TypeAlias = Any  # a pyarrow array or chunked array

PART = "part"  # the column that names each row's part
PROBLEM = b"problem"  # in a field's own metadata: why its texts could not be read as they look
LENT = b"lent"  # there too: a part gives it only for the joins and conditions of all parts
_TYPES = {"large_string": "text", "timestamp[us]": "date", "double": "number", "float": "number"}


@dataclass(frozen=True)
class Meta:
    """Columns of texts, numbers, dates, truth values or lists, with a cell for each row."""

    content: Array = field(compare=False)  # in Arrow's own format, and mapped if it is large
    types: dict[str, str]  # of each column, in a word
    digest: str  # of the names and the values, however they are laid out

    @classmethod
    def of(cls, parts: Iterable[Arrow]) -> Self:
        """Lay at least one table end to end. All have the same columns."""
        import pyarrow as pa

        schema = (first := next(parts := iter(parts))).schema
        hashers: dict[tuple[str, int], Any] = defaultdict(blake3)
        with pa.ipc.new_stream(sink := scratch.Sink(), schema) as writer:
            batches = (part.to_batches(scratch.page_rows()) for part in chain([first], parts))
            for batch in filter(len, chain.from_iterable(batches)):
                writer.write_batch(batch)
                for name, cells in zip(schema.names, batch.columns, strict=True):
                    for number, array in enumerate(_as_arrays(cells)):
                        hashers[name, number].update(as_bytes(array).data)
        types = {column.name: _type_in_a_word(column.type) for column in schema}
        hashes = [[*place, hasher.hexdigest()] for place, hasher in hashers.items()]
        return cls(sink.pile.array(), types, digest([types, hashes]))

    @cached_property
    def table(self) -> Arrow:
        import pyarrow as pa

        return pa.ipc.open_stream(pa.py_buffer(self.content)).read_all()

    def take(self, rows: Positions) -> Self:
        return self.of(self.at(rows[page]) for page in scratch.spans(len(rows)))

    def at(self, rows: Positions) -> Arrow:
        """Return some rows. Arrow would first copy all of a table that has several chunks."""
        start, end = (int(rows.min()), int(rows.max()) + 1) if len(rows) else (0, 0)
        return self.table[start:end].take(rows - start)


def _as_arrays(cells: Cells) -> Iterator[Array]:
    """Yield arrays that tell these cells from any others, and that can be laid end to end."""
    import pyarrow as pa
    import pyarrow.compute as pc

    yield np.asarray(cells.is_valid())
    if pa.types.is_large_list(cells.type):
        yield np.asarray(pc.list_value_length(cells).drop_null())
        yield from _as_arrays(cells.flatten())
    elif pa.types.is_large_string(cells.type):
        _, offsets, content = (cells := cells.drop_null()).buffers()
        edges = np.frombuffer(offsets or bytes(8), np.int64)[cells.offset :][: len(cells) + 1]
        yield np.diff(edges)
        yield np.frombuffer(content or b"", np.uint8)[edges[0] : edges[-1]]
    else:
        yield np.asarray(cells.drop_null())


def _type_in_a_word(kind: Any) -> str:
    if hasattr(kind, "value_field"):
        return f"list of {_type_in_a_word(kind.value_type)}"
    return _TYPES.get(str(kind), "integer" if kind == "int64" else str(kind))
