"""Decide which kind of source reads the files. No kind decides that alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorprep.errors import NoDataError, UsageError, counted, some, suggest
from tensorprep.tasks.core.files.listing import File, Files, stem_of, total_size
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.remarks import Doubt, UnclearError
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.source import FEW_FILES, Claim, Source

_LEAD = 4  # a claim gives way to one that is so many times its size
_FEW_BYTES = 4096  # so small a table may just list a few files
_TRIFLE, _BULK = 0.01, 0.9  # shares of the bytes


def choose(sources: Sequence[Source[Any]]) -> tuple[Source[Any], Claim]:
    """Return the one kind whose claim no other rivals, with that claim. Stop if there is none."""
    spec = sources[0].spec
    asked = [source for source in sources if not spec.type or source.answers_to(spec.type)]
    if not asked:
        names = [source.name for source in sources if source.answers_to(source.name)]
        raise UsageError(f"Unknown source type '{spec.type}'. {suggest(str(spec.type), names)}")
    claims = {source: claim for source in asked if (claim := source.claim())}
    claims = claims or {source: claim for source in asked if (claim := source.guess())}
    if not claims:
        raise no_data(spec, sources[0].listing)
    strongest = max(claim.evidence for claim in claims.values())
    claims = _distinct({s: claim for s, claim in claims.items() if claim.evidence == strongest})
    standing = {
        source: claim
        for source, claim in claims.items()
        if not any(_gives_way(claim, other) for other in claims.values() if other is not claim)
    }
    if len(standing) != 1:
        raise UnclearError(_doubt(standing or claims))
    return next(iter(standing.items()))


def no_data(spec: SourceSpec, listing: Listing) -> NoDataError:
    """Return the error for a source that gives no row."""
    files = listing.files
    found = f", only {counted(len(files), 'other file')} ({some(files.ids, 3)})" * bool(files)
    if files and not listing.is_folder and files[0].suffix == ".txt":
        found = "; it is empty"
    return NoDataError(
        f"The source {spec.place} holds no data that tensorprep reads{found}. "
        "Point it at images, audio, video, arrays, tables or text files, or set the source's "
        "`type: table`, `arrays` or `text`."
    )


def are_the_bulk(some_files: Sequence[File], files: Sequence[File]) -> bool:
    """Return whether some of the files have nearly all of their bytes."""
    return bool(some_files) and total_size(some_files) >= _BULK * total_size(files)


def _distinct(claims: dict[Source[Any], Claim]) -> dict[Source[Any], Claim]:
    """Return the claims without the files that an earlier one has, or that accompany another's."""
    if len(claims) < 2:
        return claims
    ids = {source: [*Files.of(claim.files).ids] for source, claim in claims.items()}
    leading = (name for s, claim in claims.items() if not claim.may_accompany for name in ids[s])
    stems = {*map(stem_of, leading)} if any(c.may_accompany for c in claims.values()) else set()
    left, taken = {}, set[str]()
    for source, claim in claims.items():
        is_left = [
            not (n in taken or (claim.may_accompany and stem_of(n) in stems)) for n in ids[source]
        ]
        if any(is_left):
            left[source] = replace(
                claim, weighed=Files.of(claim.files).take(np.flatnonzero(is_left))
            )
        taken.update(ids[source])
    return left


def _gives_way(claim: Claim, other: Claim) -> bool:
    """Return whether the claim's files are too slight beside the other's to be the data."""
    ours, theirs = claim.weighed or claim.files, other.weighed or other.files
    if claim.holds_many_rows and other.holds_many_rows:
        return _LEAD * total_size(ours) < total_size(theirs)
    if claim.holds_many_rows:  # such as a table of labels beside photos
        if (size := total_size(ours)) <= _FEW_BYTES:
            return len(ours) < len(theirs)
        share = size / (size + total_size(theirs))
        is_outnumbered = len(theirs) >= len(ours) * (1 if share < _TRIFLE else 2)
        return len(theirs) > FEW_FILES and is_outnumbered and share < _BULK
    if other.holds_many_rows:  # such as plots beside a table
        most = FEW_FILES if total_size(theirs) > _FEW_BYTES else 1
        return len(ours) <= most or _LEAD * len(ours) <= len(theirs)
    return len(ours) < min(FEW_FILES + 1, len(theirs)) or _LEAD * len(ours) <= len(theirs)


def _doubt(claims: dict[Source[Any], Claim]) -> Doubt:
    found = [
        f"{counted(len(claim.files), 'file')} of {source.name}, such as {claim.files[0].id}"
        for source, claim in claims.items()
    ]
    readings = {f"Read the {source.name}.": {"type": source.name} for source in claims}
    return f"The source has {', and '.join(found)}.", readings
