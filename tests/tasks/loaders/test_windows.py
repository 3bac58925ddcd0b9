"""Windows over time series, with `Tensor.unfold` as the oracle."""

import pickle
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
import torch

import tensorprep as tp
from tests.helpers import as_rank, counts, refused, write_lines

START = datetime(2024, 1, 1)
DATED = {"val": "2024-01-04", "test": "2024-01-05"}


def write_series(hours, stations="ab", path="series.csv", empty=()):
    """`level` tells each row's station and hour. The rows are in no order."""
    lines = [
        f"{name},{START + timedelta(hours=hour)},{1000 * at + hour},"
        + ("" if hour in empty else f"{hour % 7}.5")
        for at, name in enumerate(stations)
        for hour in hours
    ]
    np.random.default_rng(0).shuffle(lines)
    return write_lines(path, ["station,when,level,rain", *lines])


def pipeline(split=DATED, loaders=None, **source):
    source = {"path": "series.csv", "time": "when", "group": "station"} | source
    return tp.Pipeline(
        source={"columns": {"level": "number"}} | source, split=split, loaders=loaders or {}
    )


def everything(loader):
    return [torch.cat(parts) for parts in zip(*loader, strict=True)]


def levels(data, split, **options):
    past, future = everything(data.loader(split, "load", shuffle=False, batch_size=7, **options))
    return torch.cat([past, future], 1)[..., 0].long()


@pytest.mark.parametrize("stride", [1, 5])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"transform": torch.clone}])
def test_windows_equal_unfolds(run, stride, options):
    write_series(range(120))
    data = run(pipeline())
    order = data["load"][:][:, 0].argsort()
    series = data["normalise"][:][order].view(2, 120, 2)
    for split, (first, end) in {
        "train": (0, 72),
        "val": (72 - 10, 96),
        "test": (96 - 10, 120),
    }.items():
        loader = data.loader(split, window=10, horizon=4, stride=stride, shuffle=False, **options)
        unfolded = series[:, first:end].unfold(1, 14, stride).flatten(0, 1).mT
        for _ in range(2):  # the second pass reads from memory
            past, future = everything(loader)
            found = torch.cat([past, future], 1)
            assert past.shape[1:] == (10, 2)
            assert torch.equal(found[found[:, 0, 0].argsort()], unfolded)


@pytest.mark.slow
def test_the_weather_has_just_the_windows_without_a_gap(run, real_data):
    file = real_data / "tables/weather/weather.csv"
    data = run(
        pipeline(
            {"val": "2013-10-01"}, path=str(file), time="time_hour", group="origin", columns={}
        )
    )
    table, features = pd.read_csv(file, parse_dates=["time_hour"]), data["normalise"][:]
    expected = []
    for _, rows in table[table.time_hour < "2013-10-01"].groupby("origin"):
        for _, part in rows.groupby((rows.time_hour.diff() != pd.Timedelta("1h")).cumsum()):
            expected += [features[part.index].unfold(0, 120, 1).mT] if len(part) >= 120 else []
    found = everything(data.loader("train", window=96, horizon=24, shuffle=False))
    assert torch.equal(torch.cat(found, 1), torch.cat(expected))


def test_a_gap_ends_a_window_unless_it_is_allowed(run):
    write_series([*range(8), *range(10, 16), *range(30, 34)], "a")
    data = run(pipeline({"train": 1}))
    assert levels(data, None, window=3, horizon=2)[:, 0].tolist() == [0, 1, 2, 3, 10, 11]
    spanning = levels(data, None, window=3, horizon=2, max_gap="3h")
    assert (len(spanning), spanning[4].tolist()) == (10, [4, 5, 6, 7, 10])
    with refused("longest run without a gap has 8. .* max_gap="):
        data.loader(window=9)
    with pytest.warns(UserWarning, match="use only 8 of the 18 rows"):
        data.loader(window=7)
    assert 4 not in levels(data.where("level <> 4"), None, window=2)


def test_months_have_no_gaps(run):
    months = [f"{2020 + n // 12}-{n % 12 + 1:02},{n * n}" for n in range(30)]
    source = {"path": write_lines("months.csv", ["month,sales", *months]), "time": "month"}
    data = run(tp.Pipeline(source=source, split={"train": 1}))
    assert len(data.dataset(window=12, horizon=3)) == 30 - 14


def test_targets(run):
    write_series(range(72), "a", empty=[20])
    data = run(pipeline({"train": 1}))
    past, rain = everything(data.loader(None, "load", window=3, horizon=2, target="Rain"))
    assert (len(rain), past.isnan().any(), rain.isnan().any()) == (72 - 4 - 2, True, False)
    assert torch.equal(rain, (past[:, -1:, 0] + torch.tensor([1, 2])) % 7 + 0.5)
    assert len(data.dataset(window=3, horizon=2, target="rain")) == len(rain)
    assert data.dataset(window=3, target=["rain", "level"])[0][1].shape == (1, 2)
    inputs, raw = data.dataset(None, ["normalise", "id"], window=3, target="load")[0]
    assert (raw[0, 0], data.row(inputs["id"])["load"][0]) == (3, 3)
    with refused("no feature 'rian' to forecast. Did you mean 'rain'"):
        data.loader(window=3, target="rian")

    labelled = tp.run(pipeline({"train": 1}, label="rain"), name="labelled", quiet=True)
    past, rain = everything(labelled.loader(None, "load", window=3, horizon=2))
    assert torch.equal(rain.double(), (past[:, -1:, 0] + torch.tensor([1, 2])) % 7 + 0.5)
    past, rain = everything(labelled.loader(None, "load", window=3, horizon=0))
    assert torch.equal(rain.double(), past[:, -1, 0] % 7 + 0.5)


@pytest.mark.parametrize("is_dated", [True, False])
def test_an_appended_day_computes_a_day(run, is_dated):
    steps = None if is_dated else {"load": {}, "normalise": {"freeze": True}}
    given = pipeline(DATED if is_dated else None, {"window": 6, "horizon": 2}).model_copy(
        update={"steps": steps and tp.Pipeline(source="x", steps=steps).steps}
    )
    write_series(range(120))
    before = len(run(given).dataset())
    write_series(range(144))
    after = run(given)
    assert counts(after) == {"load": 48, "normalise": 48}
    assert len(after.dataset()) >= before + 48


def test_windows_shard_and_resume(run):
    write_series(range(120))
    data = run(pipeline(loaders={"column": "load", "window": 6, "horizon": 2, "batch_size": 5}))
    whole = [*data.loader("train")]
    next(iter(loader := data.loader("train")))
    (resumed := data.loader("train")).load_state_dict(state := loader.state_dict())
    torch.testing.assert_close([*resumed], whole[1:])
    with refused("saved with draws"):
        data.loader("train", window=2, horizon=6).load_state_dict(state)
    starts = []
    for rank in range(2):
        with as_rank(rank, 2):
            starts += everything(data.loader("val"))[0][:, 0, 0].tolist()
    assert len(starts) == len({*starts}) == 2 * 23
    torch.testing.assert_close(pickle.loads(pickle.dumps(resumed.dataset))[3], resumed.dataset[3])
    assert next(iter(data.loader("train", window=None)))[0].shape == (5, 2)


def test_a_large_column_is_cut_from_the_store(run, monkeypatch):
    write_series(range(120))
    data = run(pipeline())
    kept = levels(data, "train", window=5)
    monkeypatch.setattr("tensorprep.tasks.loaders.windows.JOINED_BYTES", 0)
    assert torch.equal(levels(data, "train", window=5), kept)


def test_a_split_that_has_just_begun_has_no_loader_yet(run):
    write_series(range(98))
    with pytest.warns(UserWarning, match="no loader for test"):
        assert [*run(pipeline(loaders={"window": 6, "horizon": 4})).loaders()] == ["train", "val"]


def test_what_cannot_give_windows_says_why(run):
    write_series(range(120))
    with refused("name the column that tells them apart in its `group:`"):
        run(pipeline(group=None)).loader(window=4)
    with refused("Name the column of dates in the source's `time:`"):
        tp.run(pipeline(None, time=None), name="plain", quiet=True).loader(window=4)
    with refused("not in order of time"):
        drawn = pipeline({"by": "none", "val": 0.5}, group=None, where="station = 'a'")
        tp.run(drawn, name="drawn", quiet=True).loader("train", window=24, horizon=12)
    data = tp.run(pipeline(), name="grouped", quiet=True)
    wrong = [
        ({"horizon": 3}, "`horizon` goes with `window`"),
        ({"window": 0}, "`window` cannot be 0"),
        ({"window": 3, "patch": 4}, "`window` and `patch`"),
        ({"window": 3, "max_gap": "3 days"}, "such as 90s"),
        ({"windows": 3}, "no option `windows`. Did you mean 'window'"),
    ]
    for options, message in wrong:
        with refused(message):
            data.loader("train", **options)
    with refused("not in order of time"):
        data.folds(2)[0].loader(window=3)
    with refused("give the source a `time:`, and the loaders a `window:`"):
        tp.plan(
            tp.Pipeline(
                source="series.csv", steps={"load": {}, "windows": {"seconds": 1, "rate": 4}}
            )
        )


@pytest.mark.parametrize(
    ("name", "start", "windows"), [("s{}", 20, 3 * 7), ("day{}", 600, 27), ("part-0{}", 20, 27)]
)
def test_files_that_overlap_in_time_are_series_of_their_own(run, name, start, windows):
    for file in range(3):
        times = (START + timedelta(seconds=start * file + 60 * row) for row in range(10))
        lines = (f"{time},{file}.{row}" for row, time in enumerate(times))
        write_lines(f"runs/{name.format(file)}.csv", ["when,level", *lines])
    data = run(tp.Pipeline(source={"path": "runs", "time": "when"}, split={"train": 1}))
    assert len(data.dataset(window=3)) == windows


@pytest.mark.parametrize("step", [1, 0.01])
def test_several_columns_tell_the_series_and_time_may_be_a_number(run, step):
    rows = (f"{a},{b},{n * step:g},{100 * a + 10 * b + n}.5" for n, a, b in np.ndindex(10, 2, 3))
    write_lines("series.csv", ["store,item,when,level", *rows])
    data = run(pipeline({"val": 0.3}, group=["store", "item"]))
    assert f"val from {7 * step:g})" in data.summary["reading"][0]
    found = levels(data, "train", window=2)
    assert (len(found), found.diff().unique().tolist()) == (6 * 5, [1])
    with refused("has numbers, and no dates"):
        tp.plan(pipeline(group=["store", "item"]))


def test_a_series_that_is_spelled_in_two_ways_is_pointed_out(run):
    write_series(range(9), "aA")
    with pytest.warns(UserWarning, match="'station' has both .* two series"):
        run(pipeline({"train": 1})).loader(window=2)


def test_a_series_with_another_step_is_pointed_out(run):
    hours = [*(("a", n) for n in range(40)), *(("b", 2 * n) for n in range(20))]
    lines = (f"{name},{START + timedelta(hours=hour)},{hour}.5" for name, hour in hours)
    write_lines("series.csv", ["station,when,level", *lines])
    with pytest.warns(UserWarning, match="1 of the series are long enough, but give no window"):
        run(pipeline({"train": 1})).loader(window=4)
