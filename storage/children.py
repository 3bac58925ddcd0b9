"""Store an expansion: its children under keys of their own, and each parent's list of those."""

import threading
from dataclasses import replace
from typing import cast

import numpy as np

from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.format.artifact import children_key
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.keys import (
    KEY_BYTES,
    Keys,
    as_keys,
    as_lines,
    combined,
    content_key,
    digest,
)
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import Dense, compact, to_array, to_tensor
from tensorprep.storage.writer import Origin, RowWriter


class ChildWriter:
    """Writes the artifacts of an expansion: the children, and each parent's list of them."""

    def __init__(self, store: Store, origin: Origin) -> None:
        about_lists = replace(
            origin,
            step=origin.step | {"key": children_key(origin.step["key"])},
            description=f"The keys of the children that '{origin.step['name']}' gave these rows",
        )
        self._children, self._lists = RowWriter(store, origin), RowWriter(store, about_lists)
        self._lock = threading.Lock()

    @property
    def written(self) -> list[Entry]:
        return self._children.written + self._lists.written

    def put_away(self, children: Batch) -> Batch:
        """Store some children, and return a batch of their keys. Any thread may call it."""
        keys = child_keys(children) if len(children) else as_keys([])
        if len(keys):
            with self._lock:
                self._children.add(keys, children)
        return Batch(as_lines(keys))

    def add(self, parents: Keys, batch: Batch) -> None:
        """Store each parent's list of children. `batch` has the keys that `put_away` returned."""
        assert batch.counts is not None
        shapes = np.stack([batch.counts, np.full(len(batch), KEY_BYTES)], axis=1)
        self._lists.add(
            parents, Batch(Ragged(to_tensor(cast(Dense, batch.values)).flatten(), shapes))
        )

    def flush(self) -> None:
        self._children.flush()
        self._lists.flush()


def child_keys(children: Batch) -> Keys:
    """Hash each child's values, so that equal children share a key whatever their parents."""

    def of_part(values: Values) -> Keys:
        if isinstance(values, list):
            return as_keys(content_key(v.encode() if isinstance(v, str) else v) for v in values)
        rows = values.rows() if isinstance(values, Ragged) else values
        return as_keys(bytes.fromhex(digest("child", to_array(compact(row)))) for row in rows)

    return combined([of_part(part) for part in children.parts()])
