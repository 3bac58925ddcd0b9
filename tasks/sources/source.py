"""The contract of a kind of source: which files it claims, their parts, and how one is read."""

from collections.abc import Callable, Sequence, Set
from copy import copy
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar

from tensorprep.errors import UsageError
from tensorprep.tasks.core.files.listing import File, compressible
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.part_rows import joined_parts
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import NO_LABELS, SourceSpec
from tensorprep.tasks.sources.layouts import read_layout

Spec = TypeVar("Spec", bound=SourceSpec)

FEW_FILES = 5  # so few may just show or describe the data


class Evidence(IntEnum):
    """Why a kind of source claims files. Stronger evidence wins, whatever their number."""

    NONE = 0
    LIKELY = 1  # they have a suffix that other formats use too
    NAMED = 2  # their suffix or their first bytes say so
    ASKED = 3  # the settings, or a mark in the file, leave no other kind


@dataclass(frozen=True)
class Claim:
    """The files that a kind of source would read, and on what evidence."""

    files: Sequence[File]
    evidence: Evidence
    holds_many_rows: bool  # each of the files
    may_accompany: bool = False  # such a file is about any other that has its stem


class Source(Generic[Spec]):
    """One subclass for each kind of source. An instance is that kind's view of one listing.

    A kind whose files hold many rows sets `name` and `suffixes`, and defines `read`. One whose
    rows need more than their own file defines `scan`, and reads its files through `cache`.
    """

    name: str  # its `type:`
    version: ClassVar[int] = 1  # raise it whenever `read` would give other rows
    settings: ClassVar[type[SourceSpec]] = SourceSpec
    refuses: ClassVar[Set[str]] = {"label", "root", "fields"}  # of the settings that it inherits
    suffixes: Set[str] = frozenset()
    likely_suffixes: ClassVar[Sequence[str]] = ()  # tried in turn, if no kind knows any file
    takes_any_suffix: ClassVar[bool] = False  # if the settings ask for this kind
    holds_many_rows: ClassVar[bool] = True  # each of its files
    may_be_origin: ClassVar[bool] = False  # the images or arrays beside it may be made from it
    has_columns: ClassVar[bool] = False  # then it applies joins and conditions itself

    def __init__(self, spec: Spec, listing: Listing, cache: PartCache) -> None:
        self.spec, self.listing, self.cache = spec, listing, cache

    def of(self, listing: Listing) -> Self:
        """Return this kind's view of other files."""
        (other := copy(self)).listing = listing
        return other

    def answers_to(self, kind: str) -> bool:
        """Return whether it may read a source that has this `type:`."""
        return kind == self.name

    def recognised(self) -> Sequence[File]:
        """Return the files whose names say that they are of this kind."""
        return self.listing.with_suffixes(self.suffixes)

    def claim(self) -> Claim | None:
        """Return the files that it would read, if it is sure of any."""
        return self.claiming(self.recognised(), Evidence.NAMED)

    def guess(self) -> Claim | None:
        """Return the files that it would try, where no kind is sure of any."""
        return self.claiming(self.likeliest(is_asked=bool(self.spec.type)), Evidence.LIKELY)

    def parts(self, claim: Claim) -> Sequence[File]:
        """Return the files whose content decides the scan, so that it is remembered by them.

        There are none if each row is a file, since the cache then knows each row anyway.
        """
        return claim.files if claim.holds_many_rows else ()

    @staticmethod
    def read(spec: Spec, path: str) -> Scan:
        """Return the rows of one part. It may be called in any process, and only if that is new."""
        raise NotImplementedError

    def scan(self, claim: Claim) -> Scan:
        """Return all rows, with the labels and splits that the paths of their parts give."""
        # No other file has a say, since the scan is remembered by its parts' content alone.
        layout = read_layout([file.id for file in claim.files], self.spec, whole_files=False)
        files = [claim.files[at] for at in layout.used]
        scans = self.cache.scans(partial(_read, self.read, self.version, self.spec), files)
        if any(scan.classes for scan in scans):  # a row's own label says more than its folder
            layout.classes, layout.remarks.labels_from = [], ""
        return layout.describe(joined_parts(files, scans), [len(scan.keys) for scan in scans])

    @property
    def field(self) -> str | None:
        """The name of its rows' one field, if a `load` step may go by that."""
        return None

    def claiming(self, files: Sequence[File], evidence: Evidence) -> Claim | None:
        """Return a claim of the files, if there are any."""
        return Claim(files, evidence, self.holds_many_rows) if files else None

    def likeliest(self, *, is_asked: bool) -> Sequence[File]:
        """Return the files with a likely suffix or, if this kind `is_asked` for, the commonest."""
        if is_asked and not self.listing.is_folder:
            return self.listing.files
        common = self.listing.suffix_counts().most_common(is_asked and self.takes_any_suffix)
        groups = [*map(compressible, self.likely_suffixes), *({suffix} for suffix, _ in common)]
        return next(filter(None, map(self.listing.with_suffixes, groups)), ())

    def require_known_settings(self) -> None:
        """Refuse a setting that would have no effect, since it may hide a misread source."""
        known = self.settings.model_fields.keys() - self.refuses
        unused = self.spec.given() - known - ({"label"} if self.spec.label == NO_LABELS else set())
        place = self.spec.place
        if "fields" in unused:
            raise UsageError(
                f"The fields of {place} name columns, but it is not read as a table. For files, "
                'give each field wildcards, such as "**/*.png".'
            )
        if "group" in unused and "pattern" in known:
            raise UsageError(
                f"`group` names a column, and {place} is read as {self.name}. To take groups from "
                'the paths, write a pattern instead, such as `pattern: "{label}/{group}/*"`.'
            )
        if unused:
            raise UsageError(
                f"{place} is read as {self.name}, for which `{min(unused)}` has no meaning. "
                "Remove that setting, point at another file, or set the source's `type:`."
            )


def _read(read: Callable[[Any, str], Scan], version: int, spec: SourceSpec, path: str) -> Scan:
    """Call a kind's `read`. The cache tells readers by their arguments, and so by the version."""
    return read(spec, path)
