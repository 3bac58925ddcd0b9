"""Tables of features, of texts, or of images with their labels."""

import os
import re
from collections.abc import Sequence

from tensorprep.storage.format.table import SPLITS
from tensorprep.tasks.core.files.listing import File, compressible
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.split_words import split_in_name
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.fields.kinds import KINDS
from tensorprep.tasks.sources.source import Claim, Evidence, Source

_NAMED_SUFFIXES = {suffix for kind in KINDS.values() if kind.adopt for suffix in kind.suffixes}
_SAMPLE_SUBMISSION = re.compile("sample.?submission", re.IGNORECASE)
_SUBMISSION = re.compile(r"submission\.|sample.?submission", re.IGNORECASE)
_OF_FILES = ("audio", "video")  # a table may name the files of these types


class TableSource(Source[TableSpec]):
    """Tables of features, of texts, or of files with their labels."""

    name, settings, takes_any_suffix = "table", TableSpec, True
    refuses = frozenset({"pattern", "layout", "boxes", "keypoints", "difficult"})
    suffixes = compressible(".csv", ".tsv", ".tab", ".jsonl", ".ndjson") | {
        ".parquet",
        ".xls",
        ".xlsx",
    }
    likely_suffixes = (".feather", ".arrow", ".psv", ".data", ".dat", ".json", ".txt")

    @property
    def field(self) -> str | None:
        return self.spec.type if self.spec.type in _OF_FILES else None

    def answers_to(self, kind: str) -> bool:
        return kind in (self.name, *_OF_FILES)

    def recognised(self) -> Sequence[File]:
        # Excel keeps a lock file, ~$name.xlsx, beside an open workbook.
        return [file for file in super().recognised() if not file.name.startswith("~$")]

    def claim(self) -> Claim | None:
        spec, files = self.spec, self.recognised()
        if spec.has_paired_files:
            return None
        if not (spec.fields or spec.describes_a_table()):
            return None if self.field else self.claiming(files, Evidence.NAMED)
        is_certain = spec.text or spec.image or (spec.fields and not self.listing.is_folder)
        are_splits = 0 < len(self.listing.with_suffixes(compressible(".txt"))) <= len(SPLITS)
        if not files and not self.field and (is_certain or (are_splits and not spec.fields)):
            files = self.likeliest(is_asked=True)
        return self.claiming(files, Evidence.ASKED)

    def guess(self) -> Claim | None:
        is_asked = bool(self.spec.type) or self.spec.describes_a_table()
        if self.field:
            return self.claiming(self.recognised(), Evidence.NAMED)
        return self.claiming(self.likeliest(is_asked=is_asked), Evidence.LIKELY)

    def parts(self, claim: Claim) -> Sequence[File]:
        has_splits = any(split_in_name(file.id) is not None for file in claim.files)
        submission = _SUBMISSION if has_splits else _SAMPLE_SUBMISSION
        files = [file for file in claim.files if not submission.search(file.name)]
        return sorted(files or claim.files, key=lambda file: split_in_name(file.id) or 0)

    def scan(self, claim: Claim) -> Scan:
        from tensorprep.tasks.sources.tables.parts import read_tables  # a rerun needs no pyarrow
        from tensorprep.tasks.sources.tables.scanning import scan_tables

        files, beside = [*self.parts(claim)], self.listing.with_suffixes(_NAMED_SUFFIXES)
        tables = read_tables(files, self.spec, self.cache)
        scan = scan_tables(tables, files, self.spec, self.cache, [*beside])
        scan.pass_over(
            "sample submission", sorted({f.id for f in claim.files} - {f.id for f in files})
        )
        scan.used = {file.id for file in beside if os.path.normpath(file.path) in scan.used}
        return scan
