"""Decide which kind of source reads the files. No kind decides that alone."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tensorprep.errors import NoDataError, UsageError, counted, some, suggest
from tensorprep.tasks.core.files.listing import File, Files, stem_of, total_size
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.remarks import Doubt, UnclearError
from tensorprep.tasks.sources.base.names import splits_in_name
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.source import FEW_FILES, Claim, Evidence, Source

_LEAD = 4  # a claim gives way to one that is so many times its size
_LOOSE = 20  # so many pictures in one folder may be plots of train.csv and test.csv
_FEW_BYTES = 1024  # so small a table may just list a few files
_TRIFLE, _BULK = 0.01, 0.9  # shares of the bytes

_Claims: TypeAlias = dict[Source[Any], Claim]


def choose(sources: Sequence[Source[Any]]) -> tuple[Source[Any], Claim]:
    """Return the one kind whose claim no other rivals, with that claim. Stop if there is none."""
    spec = sources[0].spec
    asked = [source for source in sources if not spec.type or source.answers_to(spec.type)]
    if not asked:
        names = [source.name for source in sources if source.answers_to(source.name)]
        raise UsageError(f"Unknown source type '{spec.type}'. {suggest(str(spec.type), names)}")
    claims = {source: claim for source in asked if (claim := source.claim())}
    if not claims or (not spec.type and all(map(_may_be_notes, claims.values()))):
        claims = _with_guesses(claims, asked)
    if not claims:
        raise no_data(spec, sources[0].listing)
    strongest = max(claim.evidence for claim in claims.values())
    weighed = _distinct({s: claim for s, claim in claims.items() if claim.evidence == strongest})
    standing = {
        source: claim
        for source, claim in weighed.items()
        if not any(
            _gives_way(claim, other) and not (rival.may_be_origin and _may_be_made(source, claim))
            for rival, other in weighed.items()
            if other is not claim
        )
    }
    if len(standing) != 1:
        raise UnclearError(_doubt(standing or weighed))
    (source,) = standing
    return source, claims[source]


def no_data(spec: SourceSpec, listing: Listing) -> NoDataError:
    """Return the error for a source that gives no row."""
    files = listing.files
    found = f", only {counted(len(files), 'other file')} ({some(files.ids, 3)})" * bool(files)
    if files and not listing.is_folder and files[0].suffix == ".txt":
        found = "; it is empty"
    if len(files) == 1 and files[0].suffix in (".sqlite", ".sqlite3", ".db"):
        return NoDataError(
            f"{files[0].id} looks like a database. Name that file in a pipeline, with the source's "
            '`query:`, such as "select * from orders".'
        )
    return NoDataError(
        f"The source {spec.place} holds no data that tensorprep reads{found}. "
        "Point it at images, audio, video, volumes, arrays, tables or text files, or set the "
        "source's `type: table`, `arrays` or `text`."
    )


def are_the_bulk(some_files: Sequence[File], files: Sequence[File]) -> bool:
    """Return whether some of the files have nearly all of their bytes."""
    return bool(some_files) and total_size(some_files) >= _BULK * total_size(files)


def _may_be_made(source: Source[Any], claim: Claim) -> bool:
    """Return whether the files may be the data, made from larger ones, and not just about those."""
    is_about = source.has_columns or claim.may_accompany
    return not is_about and (claim.holds_many_rows or len(claim.files) > FEW_FILES)


def _may_be_notes(claim: Claim) -> bool:
    """Return whether the claim is of a few loose documents, such as requirements.txt."""
    is_few = len(claim.files) <= FEW_FILES and not claim.holds_many_rows
    return claim.may_accompany and is_few and not _is_laid_out(claim)


def _with_guesses(claims: _Claims, sources: Sequence[Source[Any]]) -> _Claims:
    """Add the kinds' guesses at the other files. A likely one is as good as a claim of notes."""
    rest = sources[0].listing
    rest = rest.with_files(rest.without([f for claim in claims.values() for f in claim.files]))
    guesses = {s: guess for s in sources if s not in claims and (guess := s.of(rest).guess())}
    likely = {s: guess for s, guess in guesses.items() if guess.evidence > Evidence.NONE}
    raised = {source: replace(guess, evidence=Evidence.NAMED) for source, guess in likely.items()}
    return claims | raised if claims else guesses


def _distinct(claims: _Claims) -> _Claims:
    """Return the claims without the files that an earlier one has, or that accompany another's."""
    if len(claims) < 2:
        return claims
    ids = {source: [*Files.of(claim.files).ids] for source, claim in claims.items()}
    leading = (name for s, claim in claims.items() if not claim.may_accompany for name in ids[s])
    stems = {*map(stem_of, leading)} if any(c.may_accompany for c in claims.values()) else set()
    left, taken = {}, set[str]()
    for source, claim in claims.items():
        is_left = [
            name not in taken and not (claim.may_accompany and stems & _subjects(name))
            for name in ids[source]
        ]
        if any(is_left):
            left[source] = replace(claim, files=Files.of(claim.files).take(np.flatnonzero(is_left)))
        taken.update(ids[source])
    return left


def _subjects(name: str) -> set[str]:
    """Return the stems that a file may be about: 1.txt, 1.jpg.txt, 1_b.txt and gt_1.txt give 1."""
    stem = stem_of(name)
    return {stem, re.sub(r"[._-][^._-]*$", "", stem), re.sub(r"^[^._-]*[._-]", "", stem)}


def _is_laid_out(claim: Claim) -> bool:
    """Return whether the files lie in several folders or, if they hold many rows, name splits."""
    names = Files.of(claim.files).ids
    if not claim.holds_many_rows:
        return len({posixpath.dirname(name) for name in names}) > 1
    is_large = total_size(claim.files) > _FEW_BYTES
    return is_large and len(names) > 1 and all(map(splits_in_name, names))


def _gives_way(claim: Claim, other: Claim) -> bool:
    """Return whether the claim's files are too slight beside the other's to be the data."""
    ours, theirs = claim.files, other.files
    if (is_laid_out := _is_laid_out(claim)) != _is_laid_out(other):
        loose = other if is_laid_out else claim
        ordered = claim if is_laid_out else other
        if len(loose.files) <= max(len(ordered.files) // 2, _LOOSE * ordered.holds_many_rows, 1):
            return not is_laid_out
    if claim.holds_many_rows and other.holds_many_rows:
        return _LEAD * total_size(ours) < total_size(theirs) and len(ours) <= len(theirs)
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


def _doubt(claims: _Claims) -> Doubt:
    found = [
        f"{counted(len(claim.files), 'file')} of {source.name}, such as {claim.files[0].id}"
        for source, claim in claims.items()
    ]
    readings = {f"Read the {source.name}.": {"type": source.name} for source in claims}
    return f"The source has {', and '.join(found)}.", readings
