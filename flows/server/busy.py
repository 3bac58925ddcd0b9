"""Decide how long to wait for a server that answers 429 or 503."""

import logging
import math
import time
from contextlib import suppress
from http import HTTPStatus

BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
PATIENCE_SECONDS = 300
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10
_SILENT_SECONDS = 10


class Backoff:
    """The pauses between the tries of one request."""

    def __init__(self) -> None:
        self._start, self._pause, self._has_told = time.monotonic(), _FIRST_PAUSE, False

    def pause_after(self, status: int, retry_after: str | None) -> float | None:
        """Return the seconds to wait before the next try, or None if this answer is final."""
        waited = time.monotonic() - self._start
        if status not in BUSY or waited >= PATIENCE_SECONDS:
            return None
        pause = max(self._pause, seconds_asked(retry_after))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if waited + pause > _SILENT_SECONDS and not self._has_told:
            self._has_told = True
            logging.getLogger("tensorprep").warning(
                "Waiting for the Prefect server, which is busy (status %d).", status
            )
        return pause


def seconds_asked(retry_after: str | None) -> float:
    """Read a Retry-After header, which holds seconds or a date. Anything else counts as 0."""
    from email.utils import mktime_tz, parsedate_tz

    if date := parsedate_tz(retry_after):
        return max(mktime_tz(date) - time.time(), 0)
    with suppress(ValueError):
        if 0 < (seconds := float(retry_after or 0)) < math.inf:
            return seconds
    return 0
