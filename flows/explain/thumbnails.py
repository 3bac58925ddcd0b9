"""Pictures of some of a version's rows, as Markdown. Drawing them takes torch."""

import numpy as np

from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.version import Version
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import as_keys
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import has_torch

_SPACE = "sample pictures"
_COUNT, _ACROSS, _SIDE, _GAP = 10, 5, 136, 4


def earlier_thumbnails(store: Store, name: str, version: Version) -> str | None:
    """Return the pictures last drawn for the dataset, if this version has their rows and steps."""
    _, steps, keys, found = store.index.get(_SPACE, name) or (None, None, b"", None)
    is_valid = steps == _steps_of(version) and contains(version.rows.keys, as_keys([keys])).all()
    return found if is_valid else None


def thumbnails(store: Store, name: str, run: RunRecord, version: Version) -> str:
    """Return pictures of a version. Earlier ones will do where new ones would import torch."""
    if not has_torch() and (earlier := earlier_thumbnails(store, name, version)) is not None:
        return earlier
    drawn, _, _, found = store.index.get(_SPACE, name) or (None, None, b"", "")
    if drawn != run.version and not store.catalog.is_remote:  # downloads are dear
        keys, found = _drawn(store, name, run, version)
        store.index.put(_SPACE, {name: (run.version, _steps_of(version), keys, found)})
    return str(found)


def _steps_of(version: Version) -> list[str]:
    return [column.key for column in version.columns.values()]


def _drawn(store: Store, name: str, run: RunRecord, version: Version) -> tuple[bytes, str]:
    """Draw a sheet of sample rows. Return those rows' keys, and the sheet as Markdown."""
    from PIL import Image, ImageOps

    from tensorprep.tasks.data.data import Data
    from tensorprep.tasks.data.pictures import data_url, painter

    if not (paint := painter(data := Data(store, name, run, version=version))):
        return b"", ""
    rows = np.unique(np.linspace(0, len(data) - 1, _COUNT).astype(int)).tolist()
    sheet = Image.new("RGB", (_ACROSS * _SIDE, -(-len(rows) // _ACROSS) * _SIDE), "white")
    for at, row in enumerate(rows):
        picture = ImageOps.pad(paint(row, _SIDE - _GAP), (_SIDE - _GAP,) * 2, color="white")
        sheet.paste(picture, (at % _ACROSS * _SIDE + _GAP // 2, at // _ACROSS * _SIDE + _GAP // 2))
    return data._version.rows.keys[rows].tobytes(), f"![Samples]({data_url(sheet)})"
