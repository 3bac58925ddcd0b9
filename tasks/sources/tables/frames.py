"""Tables that a program holds: data frames, records and Hugging Face Datasets."""

from typing import Any

from tensorprep.errors import UsageError
from tensorprep.storage.index.database import Index
from tensorprep.tasks.codecs.tables.formats.raw_table import RawTable
from tensorprep.tasks.codecs.tables.formats.values import table_of_values
from tensorprep.tasks.sources.arrays.pairing import is_pair
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.split_words import split_in_name
from tensorprep.tasks.sources.spool import SpooledField
from tensorprep.tasks.sources.tables.scanning import scan_tables


def scan_frames(
    frames: dict[str, Any], source: SourceSpec, held: dict[str, SpooledField] | None = None
) -> Scan:
    names = sorted(frames, key=lambda name: split_in_name(name) or 0)
    tables = [_table(name, frames[name], source.text_columns()) for name in names]
    return scan_tables(tables, [], source, Index(None), held=held)


def _table(name: str, data: Any, texts: list[str]) -> RawTable:
    if not is_pair(data):
        return table_of_values(name, data, texts=texts)
    table = table_of_values(name, data[0], texts=texts)
    labels = table_of_values(name, {"label": data[1]})
    if len(labels) != len(table) or "label" in table.columns:
        raise UsageError(
            f"In {name}, a frame needs one target for each row, and no column 'label' of its own. "
            "Or give one frame, and name its column of labels with `label`."
        )
    table.columns |= labels.columns
    return table
