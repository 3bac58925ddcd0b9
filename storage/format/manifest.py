"""Write a version's manifest."""

from typing import Any

from tensorprep.storage.backend.files import Place, atomic_write
from tensorprep.storage.format.artifact import checksum
from tensorprep.storage.format.metadata import file_metadata
from tensorprep.storage.format.ptfile import leaves
from tensorprep.storage.format.ptwriter import save_arrays
from tensorprep.storage.format.version import Version
from tensorprep.storage.keys import KEY_BYTES, as_bytes


def write_manifest(path: Place, version: Version, flow_run_id: str | None) -> None:
    data = version.arrays()
    content: dict[str, Any] = {
        "data": data,
        "keys": as_bytes(version.rows.keys).reshape(-1, KEY_BYTES),
    }
    shapes = {name: list(array.shape) for name, array in data.items()}
    metadata = file_metadata(shapes, {name: array.dtype.name for name, array in data.items()})
    description = f"The {len(version.rows):,} rows of a dataset, and the steps of its columns"
    metadata |= {"kind": "version", "key": version.id, "description": description}
    metadata |= version.metadata() | {"flow_run_id": flow_run_id, "format": version.format}
    arrays = {name: (array.dtype.name, array) for name, array in leaves(content)}
    metadata["checksum"] = checksum(metadata, arrays)
    with atomic_write(path) as file:
        save_arrays(content | {"metadata": metadata}, file)
