"""Splits by time."""

import datetime

import pandas as pd
import pytest

import tensorprep as tp
from tests.helpers import command, counts, refused, said, warned, write_lines


def days(count=20, split=None, **source):
    rows = (f"2024-01-{day + 1:02},{day * 0.5},{'ab'[day % 2]}" for day in reversed(range(count)))
    source = {"path": write_lines("days.csv", ["taken,x,label", *rows])} | source
    return tp.Pipeline(source=source, steps={"load": {}}, split=split)


def spans(data, column="taken"):
    frame = data.meta.to_pandas().groupby("split")[column]
    return {split: (first.day, frame.max()[split].day) for split, first in frame.min().items()}


def test_a_source_with_a_time_is_split_by_it_and_it_is_no_feature(run):
    data = run(days(time="taken"))
    assert spans(data) == {"train": (1, 16), "val": (17, 18), "test": (19, 20)}
    assert (data["load"].shape, warned(data.summary)) == ((20, 1), "")
    assert "the time in 'taken' (val from 2024-01-17, test from 2024-01-19)" in said(data.summary)
    drawn = run(days(time="taken", split={"by": "none", "test": 0.5}), name="drawn")
    assert spans(drawn)["test"][0] < spans(drawn)["train"][1]


def test_dates_and_a_gap_stay_as_rows_are_added(run):
    split = {"by": "Taken", "val": "2024-01-10", "test": datetime.date(2024, 1, 15), "gap": "2d"}
    data = run(days(split=split))
    assert spans(data) == {"train": (1, 7), "val": (10, 12), "test": (15, 20)}
    assert "The gap of 2d dropped 4 rows." in said(data.summary)
    data = run(days(25, split))
    assert (spans(data)["val"], counts(data), data.summary["filtered"]) == (
        (10, 12),
        {"load": 5},
        4,
    )
    (saved,) = command("show", "days", "--save", "again")["saved"]
    assert tp.plan(saved)["version"] == data.version


@pytest.mark.parametrize(
    "start", ["15/01/2024", "1/15/2024", "15.1.2024", "2024/01/15", "15 Jan 2024"]
)
def test_a_date_may_be_spelled_as_in_a_table(start):
    assert days(split={"by": "taken", "test": start}).split.test == "2024-01-15"


def test_a_longer_gap_is_no_loss_of_rows(run):
    run(days(split={"by": "taken", "test": "2024-01-18"}))
    assert len(run(days(split={"by": "taken", "test": "2024-01-18", "gap": "2w"}))) == 6


def test_equal_times_share_a_split_whatever_their_group(run, real_data):
    source = {
        "path": real_data / "tables/weather/weather.csv",
        "time": "time_hour",
        "group": "origin",
    }
    data = run(
        tp.Pipeline(source=source, steps={"load": {}}, split={"val": 0.2, "test": 0.1, "gap": "1d"})
    )
    times = data.meta.to_pandas().groupby("split")["time_hour"]
    assert times.min()["val"] - times.max()["train"] > pd.Timedelta("1D")
    assert times.min()["test"] - times.max()["val"] > pd.Timedelta("1D")
    assert times.count()["test"] / len(data) == pytest.approx(0.1, abs=0.002)


def test_the_sources_own_splits_stay_unless_time_is_asked_for(run):
    for name, part in {"train": range(1, 11), "test": range(11, 15)}.items():
        write_lines(f"set/{name}.csv", ["day,x", *(f"{day} Jan 2024,{day}.5" for day in part)])

    def of(name, **split):
        source = {"path": "set", "time": "day"}
        return spans(run(tp.Pipeline(source=source, split=split or None), name=name), "day")

    assert of("a") == {"train": (1, 10), "test": (11, 14)}
    assert of("b", val_from_train=0.2) == {"train": (1, 8), "val": (9, 10), "test": (11, 14)}
    assert of("c", test="2024-01-13") == {"train": (1, 12), "test": (13, 14)}


def test_years_and_rows_without_a_time(run):
    write_lines("t.csv", ["year,x", "2019,1.5", "2020,2.5", ",3.5", "2021,4.5"])
    data = run(tp.Pipeline(source="t.csv", split={"by": "year", "val": 2020, "test": "2020-06"}))
    assert data.splits == ["train", "val", "test"]
    assert data.summary["rejected"] == [{"id": "t.csv, line 4", "reason": "it has no year"}]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"val": "2024-01-10"}, "Name the rows' column of dates"),
        ({"by": "taken", "val": "10/01/2024"}, "may start with the day or the month"),
        ({"by": "taken", "gap": "1m"}, "A month is 30d"),
        ({"by": "tkaen"}, "Did you mean 'taken'"),
        ({"by": "label"}, "must hold dates"),
        (
            {"by": "taken", "val": "2023-01-10"},
            "No row is left for train.*2024-01-01 to 2024-01-20",
        ),
        ({"by": "taken", "val": "2024-01-10", "test": 0.1}, "dates or shares, not both"),
        ({"by": "taken", "val": "2024-02-10", "test": "2024-01-10"}, "val must start before test"),
        ({"by": "taken", "val": "soon"}, "a date such as 2024-06-01"),
        ({"by": "taken", "gap": 3}, "a time such as"),
        ({"by": "taken", "stratify": True}, "cannot be stratified"),
    ],
)
def test_mistakes(split, message):
    with refused(message):
        tp.plan(days(split=split))
