"""Read the classes that a table beside some images gives them."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from tensorprep.errors import UsageError
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.formats import read_table
from tensorprep.tasks.codecs.tables.formats.raw_table import as_text
from tensorprep.tasks.codecs.tables.numbers import NumberReader
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.sources.columns.labels import read_labels
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.columns.splits import split_column


def classes_by_file(file: File) -> dict[str, str]:
    """Return each file's class, if `label` plainly gives one and no column gives a split."""
    source = TableSpec(path=Path(file.path))
    try:
        rows = Combined([read_table(file, source)])
        if not {"file_name", "label"} <= set(rows.names) or not len(rows) or split_column(rows, ()):
            return {}
        labels, classes, _ = read_labels(rows, ["label"], source, NumberReader(rows, source))
        names = as_text(rows.cells("file_name")).to_pylist()
    except (UsageError, pa.ArrowException):  # the run then says that the file is not used
        return {}
    if not classes or labels.ndim > 1:
        return {}
    pairs = zip(names, np.asarray(labels).tolist(), strict=True)
    return {name: classes[label] for name, label in pairs if name and label >= 0}
