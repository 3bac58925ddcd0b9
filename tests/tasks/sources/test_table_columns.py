"""What a table's columns are taken for."""

import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import tensorprep as tp
from tests.helpers import command, loaded, planned, refused, said, version_of, warned, write_lines

SIZES = [n * 7 % 40 + 0.5 for n in range(40)]


def table(name="t.csv", **columns):
    pd.DataFrame(columns).to_csv(name, index=False)
    return name


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("PassengerId", range(1, 41)),
        ("No", range(40, 0, -1)),
        ("Sl. No.", range(1, 41)),
        ("index", [n + n // 3 for n in range(40)]),
        ("customer_id", [15_600_000 + n**3 for n in range(40)]),
        ("CustomerId", [15_600_000 + n**3 for n in range(40)]),
        ("EmployeeNumber", [1 + n**2 for n in range(40)]),
        ("loan_id", [f"LP{n}" for n in range(40)]),
    ],
)
def test_ids_and_counters_are_no_features(name, values):
    data = loaded(table(size=SIZES, **{name: list(values)}))
    assert data["load"].shape == (40, 1)
    assert f"'{name.lower()}' looks like a row's number or id" in said(data.summary)
    kept = planned({"path": "t.csv", "columns": {name: "category"}})
    assert (f"Categories: {name.lower()}." in kept["notes"], warned(kept)) == (True, "")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("amount_paid", [100 + n**2 for n in range(40)]),
        ("steps_per_day", [12_000 + n**2 for n in range(40)]),
        ("area", range(50, 90)),
        ("step", range(40)),
        ("steroid", [1, 2] * 20),
        ("test", [n**2 for n in range(40)]),
    ],
)
def test_other_numbers_stay(name, values):
    found = planned(table(**{name: list(values)}, label=list("ab") * 20))
    assert (f"Numbers: {name}." in found["notes"], warned(found)) == (True, "")


def test_codes_that_are_mostly_digits_are_left_out():
    tickets = [f"{'PC ' * (n % 4 == 0)}{17_000 + 3 * n}" for n in range(120)]
    found = planned(table(size=SIZES * 3, ticket=tickets))
    assert (found["notes"][0], "'ticket' has 120" in warned(found)) == ("Numbers: size.", True)


@pytest.mark.parametrize(
    ("name", "values", "classes", "is_noted"),
    [
        ("dust", np.random.default_rng(0).gamma(1.5, 30, 2000).astype(int), 0, True),
        ("age", np.arange(2000) % 80, 80, True),
        ("label", np.arange(2000) % 80, 80, False),
    ],
)
def test_many_whole_numbers_as_the_label(name, values, classes, is_noted):
    source = {"path": table(size=SIZES * 50, **{name: values}), "label": name}
    found = planned(source)
    assert (len(found["classes"]), "`label_type:" in said(found)) == (classes, is_noted)
    assert not warned(found)


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        (["['a']", "['b', 'a']", "[]"], {}),
        (['["a"]', '["b","a"]', "[]"], {"label_separator": ","}),
        (["['a']", "['b' 'a']", "[]"], {}),
        (["[a]", "[b, a]", "[]"], {"label_separator": ","}),
    ],
)
def test_a_written_list_of_labels(cells, settings):
    data = loaded({"path": table(size=SIZES[:3], label=cells)} | settings)
    assert (data.classes, data.labels.tolist()) == (["a", "b"], [[1, 0], [1, 1], [0, 0]])


@pytest.mark.parametrize(
    "cells",
    [
        ["good", "very good", "[none]"],
        [
            f"{rank} of {suit}"
            for rank in "AKQJ98"
            for suit in ("hearts", "clubs", "spades", "gems")
        ],
    ],
)
def test_labels_of_several_words(cells):
    found = planned(table(size=SIZES[: len(cells)], label=cells))
    assert (len(found["classes"]), warned(found)) == (len(cells), "")


def test_vectors_in_any_format_are_their_columns(run):
    vectors = np.arange(24).reshape(4, 6) / 4
    frame = pd.DataFrame({"v": list(vectors), "label": list("abab")})
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_csv("t.csv")
    data = run(tp.Pipeline(source="t.parquet", split={"train": 1}))
    assert np.array_equal(data["load"].numpy(), vectors)
    assert torch.equal(data.transform(frame), data["normalise"][:])
    assert {version_of(one) for one in ("t.jsonl", "t.csv", frame)} == {version_of("t.parquet")}
    assert command("plan", command("init", "t.parquet")["path"])["steps"]["load"]["computed"] == 0
    pixels = loaded(table(pixels=["0 1 2 3 4 5 6 7", "9 8 7 6 5 4 3 2"]))
    assert pixels["load"][1].tolist() == [9, 8, 7, 6, 5, 4, 3, 2]
    with refused("not equally long vectors"):
        planned(pd.DataFrame({"v": [[1.0], [1.0, 2.0]]}))


def test_true_in_any_case(run):
    mixed = table("mixed.csv", ok=["TRUE", "true", "False"], label=["true", "FALSE", "True"])
    assert version_of(mixed) == version_of(
        pd.DataFrame({"ok": [True, True, False], "label": [True, False, True]})
    )
    data = run(tp.Pipeline(source=mixed, split={"train": 1}))
    assert torch.equal(data.transform(table(ok=["TRUE", "TRUE", "FALSE"])), data["normalise"][:])


MOMENTS = [datetime.datetime(2024, 1, 2, 15, 4, 5), datetime.datetime(1999, 12, 25, 0, 30)]


@pytest.mark.parametrize(
    "spelling",
    [
        "%m/%d/%Y %I:%M:%S %p",
        "%d.%m.%Y %H:%M:%S,000",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m-%d %H:%M:%S.0000000 +00:00",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%a %b %d %Y %H:%M:%S GMT+0000 (Coordinated Universal Time)",
        "%A, %B %dth, %Y at %I:%M:%S %p",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%d%b%Y:%H:%M:%S",
        "%d-%b-%y %I.%M.%S.000000 %p",
        "%Y:%m:%d %H:%M:%S",
        "%Y%m%dT%H%M%SZ",
        "%Y年%m月%d日 %H:%M:%S",
    ],
)
def test_moments_as_exporters_spell_them(spelling):
    data = loaded(table(when=[f"{moment:{spelling}}" for moment in MOMENTS]))
    assert data["load"][:, 0].tolist() == [
        m.replace(tzinfo=datetime.UTC).timestamp() for m in MOMENTS
    ]


@pytest.mark.parametrize(
    ("name", "cells", "clean"),
    [
        ("x", ["1990-01", "1990-07"], ["1990-01-01", "1990-07-01"]),
        ("x", ["Jan-90", "July 1990"], ["1990-01-01", "1990-07-01"]),
        ("x", ["1990M01", "07/1990"], ["1990-01-01", "1990-07-01"]),
        ("x", ["1990Q1", "Q3 1990"], ["1990-01-01", "1990-07-01"]),
        ("x", ["9:30", "1:05:07 PM"], ["1970-01-01 09:30", "1970-01-01 13:05:07"]),
        (
            "x",
            ["Apr 6 2009 22:00 PDT", "6.4.2009 1:00 +05:30"],
            ["2009-04-07 05:00", "2009-04-05 19:30"],
        ),
        ("x", ["45292", "2024-01-25", "NA"], ["2024-01-01", "2024-01-25", ""]),
        ("order date", [45292, 45292.75], ["2024-01-01", "2024-01-01 18:00"]),
        ("date", [20240101, 20240125], ["2024-01-01", "2024-01-25"]),
    ],
)
def test_other_dates(name, cells, clean):
    def version(values):
        return version_of({"path": table(y=1, **{name: values}), "day_first": True})

    assert version(cells) == version(clean)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([45292, 45293], "Numbers"),
        (["2010-11", "2011-12", "2012-13"], "Categories"),
        (["2010-11", "2011-12"], "Categories"),
        (["1:10", "1:20"], "Categories"),
        (["Marketing 2020", "Decor 2019"], "Categories"),
        (["[0, 10]", "[10, 20]"] * 2, "Categories"),
        (["Mon", "May"], "Categories"),
        (["1.2.10", "1234-5"], "Categories"),
        (["12:30", "25:10", "3:15"], "Categories"),
    ],
)
def test_what_only_resembles_a_date(cells, kind):
    assert planned(table(x=cells))["notes"][0] == f"{kind}: x."


def test_a_column_of_splits_under_another_name():
    usage = ["Training", "PublicTest", "PrivateTest", "Training"]
    assert loaded(table(size=SIZES[:4], usage=usage)).splits == ["train", "test", "test", "train"]
    for name, splits in {"is_train": ["test", "train"], "is_valid": ["train", "val"]}.items():
        source = {"path": table(size=SIZES[:2], **{name: [False, True]}), "split": name}
        assert loaded(source).splits == splits


ROWS = [["A1", 5.1, "good"], ["A2", 4.9, "bad"], ["A1", 6.0, "good"], ["A2", 4.0, "good"]]
FRAME = pd.DataFrame(ROWS, columns=["code", "size", "label"])


def joined(gap, header=True):
    return [gap.join(map(str, row)) for row in [list(FRAME)] * header + ROWS]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.data", lambda name: write_lines(name, joined(","))),
        ("t.psv", lambda name: write_lines(name, joined("|"))),
        ("t.dat", lambda name: write_lines(name, joined("::"))),
        ("t.dat", lambda name: write_lines(name, (f" {line} " for line in joined("  \t ")))),
        ("t.csv", lambda name: write_lines(name, joined("^"))),
        ("t.txt", lambda name: write_lines(name, joined("\t"))),
        ("t.export", lambda name: write_lines(name, joined(";"))),
        ("t.csv", lambda name: FRAME.to_csv(name, index_label=False)),
        ("t.feather", FRAME.to_feather),
        ("t.json", lambda name: FRAME.to_json(name, orient="records", lines=True)),
        ("t.json", lambda name: FRAME.to_json(name, orient="records", indent=2)),
        ("t.json", FRAME.set_axis(list("wxyz")).to_json),
        ("t.json.gz", FRAME.to_json),
        ("t.json", lambda name: FRAME.to_json(name, orient="split")),
        ("t.json", lambda name: FRAME.to_json(name, orient="index")),
        ("t.json", lambda name: write_lines(name, [json.dumps(FRAME.to_dict("list"))])),
        (
            "t.json",
            lambda name: write_lines(
                name, [json.dumps({"v": 1, "data": FRAME.to_dict("records")})]
            ),
        ),
    ],
)
def test_other_formats(name, write):
    Path("set").mkdir()
    write(f"set/{name}")
    clean = version_of(FRAME)
    assert [version_of({"path": path, "label": "label"}) for path in ("set", f"set/{name}")] == [
        clean
    ] * 2


def test_a_table_without_a_header():
    found = planned(write_lines("t.data", joined(",", header=False)))
    assert (found["rows"], "called 1, 2" in said(found), warned(found)) == (4, True, "")
    assert version_of({"path": "t.data", "label": 3}) == version_of(
        {"path": "t.data", "label": 3, "header": False}
    )
    assert planned({"path": "t.data", "header": True})["rows"] == 3
    numbered = {"path": write_lines("t.csv", ["1,a,x", "2,a,y", "1,b,x", "2,b,y"]), "label": 2}
    assert planned(numbered)["classes"] == {"a": 2, "b": 2}
    years = planned(write_lines("t.csv", ["town,area,2020", "Rome,3,45", "Oslo,4,28"]))
    assert (years["rows"], warned(years)) == (2, "")
    assert planned(write_lines("t.csv", ["smoker,age", "smoker,31", "never,45"]))["rows"] == 2


def test_blanks_part_only_a_table_of_numbers():
    aligned = ['18.0   8  307.0\t"ford torino"', '15.0   8   97.0\t"fiat"']
    assert "Numbers: 1, 2, 3." in planned(write_lines("t.data", aligned))["notes"]
    names = ["full name\tage", "Ann Lee\t31", "Bob Ray\t45"]
    assert "Categories: full name." in planned(write_lines("t.tsv", names))["notes"]
    assert (
        planned(write_lines("t.csv", ["my phone", "Pixel 7"]))["notes"][0]
        == "Categories: my phone."
    )


def test_a_label_that_holds_objects():
    with refused("holds objects"):
        planned(write_lines("t.jsonl", ['{"id": {"a": 1}, "x": 1, "label": {"a": 1}}']))


def test_a_repeated_column_name():
    data = loaded(write_lines("t.csv", ["a,A,a.1,a", "1,2,3,4", "5,6,7,8"]))
    assert data["load"][0].tolist() == [1, 2, 3, 4]
    assert "'a' again as column 2, which is called 'a.1'" in said(data.summary)


@pytest.mark.parametrize("last", ['15"', "15"])
def test_a_stray_quote_in_a_tsv_swallows_no_rows(last):
    texts = ['"never, he said', "fine", f"it measures {last}", '"quite" so']
    source = {
        "path": write_lines("t.tsv", ["n\ttext", *(f"1\t{t}" for t in texts)]),
        "text": "text",
    }
    assert loaded(source)["load"][:] == texts
    source["path"] = write_lines("u.tsv", ["n\ttext", '1\t"two', 'lines, ""quoted"""'])
    assert loaded(source)["load"][:] == ['two\nlines, "quoted"']


def test_other_tables_beside_the_splits():
    for name in ("TrainData", "test1"):
        write_lines(f"set/{name}.csv", ["size,label", f"{len(name)},a"])
    write_lines("set/gender_submission.csv", ["size,label", "3,a"])
    write_lines("set/stores.csv", ["town,area", "Rome,3"])
    found = planned("set")
    assert (found["splits"], found["ignored"]) == ({"train": 1, "test": 1}, 2)
    assert warned(found).startswith("Not used: stores.csv.")
    assert "sample submission" in said(found)
