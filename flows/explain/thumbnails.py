"""Pictures of some of a version's rows, as Markdown. Drawing them takes torch."""

import numpy as np

from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.store import Store

_SPACE = "thumbnails"
_COUNT, _ACROSS, _SIDE, _GAP = 10, 5, 136, 4


def remembered_thumbnails(store: Store, name: str, run: RunRecord) -> str | None:
    version, thumbnails = store.index.get(_SPACE, name) or (None, None)
    return thumbnails if version == run.version else None


def thumbnails(store: Store, name: str, run: RunRecord) -> str:
    if (found := remembered_thumbnails(store, name, run)) is None:
        found = "" if store.catalog.is_remote else _drawn(store, name, run)  # downloads are dear
        store.index.put(_SPACE, {name: (run.version, found)})
    return found


def _drawn(store: Store, name: str, run: RunRecord) -> str:
    from PIL import Image, ImageOps

    from tensorprep.tasks.loaders.data import Data
    from tensorprep.tasks.report.pictures import data_url, painter

    if not (paint := painter(data := Data(store, name, run))):
        return ""
    rows = np.unique(np.linspace(0, len(data) - 1, _COUNT).astype(int)).tolist()
    sheet = Image.new("RGB", (_ACROSS * _SIDE, -(-len(rows) // _ACROSS) * _SIDE), "white")
    for at, row in enumerate(rows):
        picture = ImageOps.pad(paint(row, _SIDE - _GAP), (_SIDE - _GAP,) * 2, color="white")
        sheet.paste(picture, (at % _ACROSS * _SIDE + _GAP // 2, at // _ACROSS * _SIDE + _GAP // 2))
    return f"![Samples]({data_url(sheet)})"
