"""Tables of features, of texts, or of images with their labels."""

import re

from tensorprep.storage.index.database import Index
from tensorprep.tasks.codecs.tables.codec import TableCodec
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.sources.base.reader import Reader
from tensorprep.tasks.sources.base.remembered import remembered_scan
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import COLUMN_ROLES, DIALECT, PIXELS, SourceSpec
from tensorprep.tasks.sources.base.split_words import split_in_name
from tensorprep.tasks.sources.kinds import KINDS

# Excel keeps a lock file, ~$name.xlsx, beside an open workbook.
_NAME = re.compile(r"(?!~\$).*\.((csv|tsv|tab|jsonl|ndjson)(\.gz)?|parquet|xlsx?)", re.I | re.S)
_NAMED_SUFFIXES = {suffix for kind in KINDS.values() if kind.adopt for suffix in kind.suffixes}
_SAMPLE_SUBMISSION = re.compile("sample.?submission", re.IGNORECASE)
_SUBMISSION = re.compile(r"submission\.|sample.?submission", re.IGNORECASE)


def claims(file: File) -> bool:
    return _NAME.fullmatch(file.name) is not None


def scan(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    has_splits = any(split_in_name(file.id) is not None for file in listing.files)
    submission = _SUBMISSION if has_splits else _SAMPLE_SUBMISSION
    files = [file for file in listing.files if not submission.search(file.name)]
    files = sorted(files or listing.files, key=lambda file: split_in_name(file.id) or 0)
    if len(files) < len(listing.files):
        samples = (file.id for file in listing.files if submission.search(file.name))
        listing.pass_over("sample submission", samples)
    beside = [file for file in listing.others if file.suffix in _NAMED_SUFFIXES]

    def scan_files() -> Scan:
        from tensorprep.tasks.sources.tables.folders import read_tables  # a rerun needs no pyarrow
        from tensorprep.tasks.sources.tables.scanning import scan_tables

        return scan_tables(read_tables(files, source, index), files, source, index, beside)

    scan = remembered_scan(source, files, index, scan_files, beside)
    listing.others = [file for file in listing.others if file.path not in scan.named_files]
    return scan


_LABELS = {"label", "label_type", "label_separator"}
_SETTINGS = {*DIALECT, *COLUMN_ROLES, *PIXELS, *_LABELS, "columns", "root", "upright"}
_LIKELY = (".feather", ".arrow", ".psv", ".data", ".dat", ".json", ".txt")
READER = Reader(claims, scan, TableCodec, _SETTINGS, _LIKELY)
