"""Tables of features, of texts, or of images with their labels."""

import re

from tensorprep.storage.index import Index
from tensorprep.tasks.sources.layout import split_in_name
from tensorprep.tasks.sources.remembered import remembered_scan
from tensorprep.tasks.sources.scan import Scan
from tensorprep.tasks.sources.spec import SourceSpec
from tensorprep.tasks.sources.walk import File

# Excel keeps a lock file, ~$name.xlsx, beside an open workbook.
_NAME = re.compile(r"(?!~\$).*\.((csv|tsv|tab|jsonl|ndjson)(\.gz)?|parquet|xlsx?)", re.I | re.S)


def claims(file: File) -> bool:
    return _NAME.fullmatch(file.id.rpartition("/")[2]) is not None


def scan(source: SourceSpec, files: list[File], index: Index) -> Scan:
    files = sorted(files, key=lambda file: split_in_name(file.id) or 0)

    def scan_files() -> Scan:
        from tensorprep.tasks.sources.tables.formats import read_table  # a rerun needs no pyarrow
        from tensorprep.tasks.sources.tables.scanning import scan_tables

        return scan_tables([read_table(file, source) for file in files], files, source, index)

    return remembered_scan(source, files, index, scan_files)
