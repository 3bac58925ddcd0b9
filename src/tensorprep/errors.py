"""The errors that tensorprep raises on purpose. Each message gives a cause and a remedy."""

import difflib
import errno
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TensorprepError(Exception):
    """A run or a read failed."""

    exit_code = 1
    is_logged = False  # the traceback of its cause, which is to be shown once


class UsageError(TensorprepError):
    """The command, the pipeline or the source is wrong; trying again cannot help."""

    exit_code = 2


class NoDataError(UsageError):
    """None of the source's files is of the kind that was looked for."""


class StaleError(UsageError):
    """A step no longer gives the rows that are stored under its key."""


class DamageError(TensorprepError):
    """A stored file is damaged or missing."""


class NoSpaceError(TensorprepError):
    """A disk or a quota is full."""


class TransientError(TensorprepError):
    """Trouble in the environment that may pass, so that a retry is worthwhile."""


class SourceChangedError(TensorprepError):
    """The source no longer holds what the scan saw."""


class CancelledError(TensorprepError):
    """The run was asked to stop."""


class Reject(Exception):
    """Raise it in a step, with the reason, to set a row aside and go on with the others."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known word, else the first few."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {some(known, 20)}." if known else "There are none."


def some(names: Iterable[str], limit: int = 5) -> str:
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def nearly_the_same(words: Iterable[str]) -> str | None:
    """Two of the words that may be one, spelled in two ways."""
    spellings: dict[str, str] = {}
    for word in words:
        plain = unicodedata.normalize("NFKC", word).casefold().rstrip(".")
        if (first := spellings.setdefault(plain, word)) != word:
            return f"{first!r} and {word!r}"
    return None


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def missing_extra(purpose: str, package: str, extra: str) -> TensorprepError:
    return TensorprepError(
        f"{purpose} needs the '{extra}' extra. Install it with: pip install {package}"
    )


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn an OSError met while doing `action` ("read photos/a.jpg") into a message for users."""
    try:
        yield
    except OSError as error:
        cause = f"Cannot {action}: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space and run again; finished work is kept."
            raise NoSpaceError(f"{cause} {remedy}") from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise TransientError(f"{cause} Check its permissions and run again.") from error
        raise TransientError(f"{cause} Check the path and its disk, and run again.") from error
