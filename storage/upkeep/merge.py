"""Copy the live rows of some artifacts into as few files as will hold them."""

from dataclasses import fields

import numpy as np

from tensorprep.errors import DamageError, explained
from tensorprep.storage.format import artifact
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.mapping import Gatherer
from tensorprep.storage.store import Store
from tensorprep.storage.upkeep.parts import Part
from tensorprep.storage.writer import Origin, RowWriter


def merge(store: Store, parts: list[Part], into: Store | None = None) -> list[Entry]:
    """Write the parts' live rows to new artifacts, here or `into` another store, and list those.

    The old artifacts stay.
    """
    writer = None
    for entry, is_live in parts:
        path, rows = store.catalog.folder / entry.name, np.flatnonzero(is_live)
        with explained(f"read {path}"):
            try:  # checked again, or a new checksum would vouch for bytes that have rotted
                found = artifact.read(path)
            except (DamageError, FileNotFoundError):
                continue
        (gatherer := Gatherer(found.layout, 1)).add(0, found.arrays)
        parts_known = found.metadata.keys() & {part.name for part in fields(Origin)}
        origin = Origin(**{name: found.metadata[name] for name in sorted(parts_known)})
        writer = writer or RowWriter(into or store, origin)
        # In pieces, so that each new file is nearly full.
        for piece in np.array_split(
            rows, min(len(rows), 1 + 16 * entry.size // artifact.MAX_BYTES)
        ):
            writer.add(found.keys[piece], gatherer.take(np.zeros_like(piece), piece))
    if writer:
        writer.flush()
    return writer.written if writer else []
