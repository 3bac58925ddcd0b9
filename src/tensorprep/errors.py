"""The errors that tensorprep raises on purpose. Each message gives a cause and a remedy."""

import difflib
import errno
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_LEAST_LIKENESS = 0.66  # at difflib's own 0.6, "sheet" passes for "where"


class TensorprepError(Exception):
    """A failure that tensorprep foresees. Its message gives the cause and the remedy.

    Example:
        try:
            data = tp.run("photos")
        except tp.TensorprepError as error:
            print(error)
    """

    exit_code = 1
    is_logged = False  # whether the traceback of its cause has been shown already
    told_traceback: str | None = None  # that of its cause, if that arose in another process


class UsageError(TensorprepError):
    """The command, the pipeline or the source is wrong; trying again cannot help."""

    exit_code = 2


class NoDataError(UsageError):
    """None of the source's files is of the kind that was looked for."""


class FormError(UsageError):
    """A step's rows differ in their outputs, dtype or shape."""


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
    """Raise it in a step to set one row aside. The run goes on with the other rows.

    Its one argument is the reason, which the run's summary lists beside the row's id.

    Example:
        @tp.step(per_row=True)
        def words(text):
            if not text.strip():
                raise tp.Reject("it is empty")
            return len(text.split())
    """


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known word nearest to `word`, or else lists some."""
    known = list(known)
    if nearest := difflib.get_close_matches(word, known, n=1, cutoff=_LEAST_LIKENESS):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {some(known, 20)}." if known else "There are none."


def some(names: Iterable[str], limit: int = 5) -> str:
    """Join up to `limit` names with commas, and say how many more there are."""
    names = list(names)
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def nearly_the_same(words: Iterable[str]) -> str | None:
    """Name two words that differ only in case, Unicode form or a final dot, or return None."""
    spellings: dict[str, str] = {}
    for word in words:
        plain = unicodedata.normalize("NFKC", word).casefold().rstrip(".")
        if (first := spellings.setdefault(plain, word)) != word:
            return f"{first!r} and {word!r}"
    return None


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 row" or "2,000 rows"."""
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
