"""Turn `--cron` or `--every` into a Prefect schedule."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

import tzlocal
from prefect.schedules import Cron, Interval, Schedule

from tensorprep.errors import UsageError, suggest
from tensorprep.flows.spec.durations import seconds_in

_SHORTEST = timedelta(seconds=10)
_FIRST_RUN_DELAY = timedelta(seconds=15)  # time for the server's scheduler to notice


def make_schedule(cron: str | None, every: str | None, timezone: str | None) -> Schedule:
    timezone = timezone or tzlocal.get_localzone_name() or "UTC"
    if timezone not in (known := available_timezones()):
        raise UsageError(f"Unknown time zone '{timezone}'. {suggest(timezone, sorted(known))}")
    if (cron is None) == (every is None):
        raise UsageError('Give one schedule: --cron "0 2 * * *" or --every 15m.')
    if every is not None:
        start = (datetime.now(UTC) + _FIRST_RUN_DELAY).astimezone(ZoneInfo(timezone))
        return Interval(_duration(every), anchor_date=start, timezone=timezone)
    try:
        return Cron(str(cron), timezone=timezone)
    except ValueError:
        raise UsageError(
            f"'{cron}' is not a cron expression. Give minute, hour, day, month and weekday in "
            'quotes, such as "0 2 * * *" for 02:00 daily.'
        ) from None


def _duration(text: str) -> timedelta:
    duration = timedelta(seconds=seconds_in(text) or 0)
    if duration >= _SHORTEST and not text.isdecimal():
        return duration
    raise UsageError(f"--every takes a time of 10s or more, such as 15m or 1h30m, not '{text}'.")
