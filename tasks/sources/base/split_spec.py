"""The `split:` settings of a pipeline."""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from tensorprep.tasks.core.settings import Settings, seconds_in

NOT_BY_TIME = "none"
_YEARS = range(1000, 3000)


class SplitSpec(Settings):
    """The shares of the rows in train, val and test, or the dates on which val and test start."""

    train: float = Field(0.8, gt=0, le=1)
    val: float | str = Field(0.1, description="A share, or its first date.")
    test: float | str = Field(0.1, description="A share, or its first date.")
    val_from_train: float | None = Field(None, gt=0, lt=1, description="If there is no val.")
    seed: int = 0
    stratify: bool = Field(False, description="Give each class its share of each split.")
    by: str | None = Field(None, description="The column of dates, or `none` to draw the splits.")
    gap: str | None = Field(None, description="The time before val and test that is left out.")

    @property
    def shares(self) -> tuple[float, float]:
        """The shares of val and test, which are 0 if those start on dates."""
        val, test = (0 if isinstance(given, str) else given for given in (self.val, self.test))
        return val, test

    @property
    def starts(self) -> dict[str, float]:
        """The seconds since 1970 at which val and test start, if they are given as dates."""
        given = {"val": self.val, "test": self.test}
        return {name: _seconds(start) for name, start in given.items() if isinstance(start, str)}

    @property
    def asks_for_time(self) -> bool:
        """Whether these settings make sense only for a split by time."""
        return bool(self.starts or self.gap or self.by not in (None, NOT_BY_TIME))

    def as_recorded(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"train"} if self.starts else None)

    @field_validator("val", "test", mode="before")
    @classmethod
    def _share_or_date(cls, given: Any) -> Any:
        with suppress(TypeError, ValueError):
            if isinstance(given, date) or given in _YEARS or re.match(r"\d{4}", str(given)):
                _seconds(text := str(given))
                return text
            if 0 <= float(given) < 1:
                return float(given)
        from tensorprep.tasks.codecs.tables.dates import readings_of

        if len(readings := readings_of(str(given))) == 1:
            moment = datetime.fromtimestamp(readings.pop(), UTC)
            return moment.isoformat().removesuffix("T00:00:00+00:00")
        if readings:
            raise ValueError(f"{given!r} may start with the day or the month. Put the year first.")
        raise ValueError(f"should be a share below 1, or a date such as 2024-06-01, not {given!r}")

    @field_validator("gap")
    @classmethod
    def _duration(cls, gap: str | None) -> str | None:
        if gap and (seconds_in(gap) is None or (gap.isdigit() and int(gap))):
            raise ValueError(f"takes a time such as 90s, 30m, 12h, 1d or 2w, not {gap!r}")
        return gap

    @model_validator(mode="after")
    def _add_up(self) -> Self:
        given = self.model_fields_set & {"train", "val", "test"}
        if self.val_from_train and "val" in given and self.val:
            raise ValueError("takes `val` or `val_from_train`, not both")
        if given or self.val_from_train:
            self.val, self.test = (getattr(self, s) if s in given else 0.0 for s in ("val", "test"))
            if "train" not in given:
                self.train = 1 - sum(self.shares)
        if self.starts and (any(self.shares) or "train" in given):
            raise ValueError("takes dates or shares, not both. Train is all before the first date.")
        if self.starts.get("val", -math.inf) >= self.starts.get("test", math.inf):
            raise ValueError(
                f"val must start before test, but {self.val} is not before {self.test}"
            )
        if self.asks_for_time and self.by == NOT_BY_TIME:
            raise ValueError("has `by: none`, and so takes no dates and no `gap`")
        val, test = self.shares
        if self.train <= 0 or not math.isclose(self.train + val + test, 1, abs_tol=1e-6):
            raise ValueError(
                f"train, val and test must add up to 1, with some rows in train; they are "
                f"{self.train:g}, {val:g} and {test:g}"
            )
        return self


def _seconds(text: str) -> float:
    """Read a date, a month or a year. Without a zone it is in UTC, as the rows' dates are."""
    moment = datetime.fromisoformat(text + "-01-01"[len(text) - 4 :] * (len(text) in (4, 7)))
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
