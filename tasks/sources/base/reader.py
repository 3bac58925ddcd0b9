"""A kind of source."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from tensorprep.storage.index.database import Index
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec


@dataclass(frozen=True)
class Reader:
    claims: Callable[[File], bool]  # by the name alone
    scan: Callable[[SourceSpec, Listing, Index], Scan]  # leaves in `others` what it does not use
    codec: type[Codec]  # of the field that it usually gives
    settings: Set[str] = frozenset()  # those of `source:` that mean something to it
    likely_suffixes: tuple[str, ...] = ()  # taken where no reader claims a file
    # The name of its one field. Such a kind is inferred only where the others find no data, and a
    # table may name its files.
    field: str | None = None
    takes_all: bool = False  # files, and not just those that it claims
