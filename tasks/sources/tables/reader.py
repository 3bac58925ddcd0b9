"""Tables of features, of texts, or of images with their labels."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from tensorprep.errors import UsageError
from tensorprep.storage.format.table import SPLITS
from tensorprep.tasks.core.files.listing import File, compressible, stem_of
from tensorprep.tasks.core.files.text import read_blocks
from tensorprep.tasks.sources.base.names import split_in_name
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.columns.spec import JSON_LINES, TABLE_SUFFIXES, TableSpec
from tensorprep.tasks.sources.source import Claim, Evidence, Source

_JSON = compressible(".json")
_SAMPLE_SUBMISSION = re.compile("sample.?submission", re.IGNORECASE)
_SUBMISSION = re.compile(r"submission\.|sample.?submission", re.IGNORECASE)
_OF_FILES = ("audio", "video", "volume")  # a table may name the files of these types


class TableSource(Source[TableSpec]):
    """Tables of features, of texts, or of files with their labels."""

    name, settings, takes_any_suffix, has_columns = "table", TableSpec, True, True
    refuses = frozenset({"pattern", "layout", "keypoints", "difficult"})
    suffixes = TABLE_SUFFIXES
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
        if (spec := self.spec).has_paired_files:
            return None
        files = self.recognised()
        if shards := self._lines_named_json():
            files = sorted([*files, *shards])
        if not (spec.fields or spec.describes_a_table()):
            return None if self.field else self.claiming(files, Evidence.NAMED)
        if not files and (spec.join or spec.pattern) and not (spec.image or spec.dialect()):
            return None  # the settings name the columns that other files will get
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

        files = [*self.parts(claim)]
        tables = read_tables(files, self.spec, self.cache)
        scan = scan_tables(tables, files, self.spec, self.cache, self.listing)
        scan.pass_over(
            "sample submission", sorted({f.id for f in claim.files} - {f.id for f in files})
        )
        return scan

    def require_known_settings(self) -> None:
        super().require_known_settings()
        if self.spec.boxes and not self.spec.field_columns("objects"):
            raise UsageError(
                f"{self.spec.place} has no field `as: objects`, so `boxes` has no meaning. Add "
                "one to `fields:`, or remove that setting."
            )

    def _lines_named_json(self) -> list[File]:
        """Return the .json files that hold the same JSON Lines as the .jsonl files beside them."""
        lines, others = map(self.listing.with_suffixes, (JSON_LINES, _JSON))
        if not (lines and others):
            return []
        # 1.json beside 1.jpg is about that file.
        stems = Counter(map(stem_of, self.listing.without(lines).ids))
        stems.subtract(map(stem_of, others.ids))
        tried = [file for file in others if not stems[stem_of(file.id)]]
        (usual, _), *starts = self.cache.read(_first_keys, [lines[0], *tried])
        return [
            file
            for file, (keys, has_more) in zip(tried, starts, strict=True)
            if keys and (keys == usual or (has_more and 2 * len(keys & usual) >= len(usual)))
        ]


def _first_keys(path: str) -> tuple[set[str], bool]:
    """Return the keys of the JSON object in a file's first line, and whether more lines follow."""
    with suppress(UsageError, ValueError, RecursionError, AttributeError):
        blocks = read_blocks(path, "latin-1")[0]  # any encoding gives keys that can be compared
        first, _, rest = "".join(islice(blocks, 2)).lstrip().partition("\n")
        return {*json.loads(first).keys()}, bool(rest.strip())
    return set(), False
