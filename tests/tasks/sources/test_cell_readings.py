"""Totals, units and counters in a table."""

import numpy as np
import pandas as pd
import pytest

import tensorprep as tp
from tests.helpers import counts, loaded, planned, refused, said, version_of, write_lines

SIZES = [n * 7 % 40 + 0.5 for n in range(40)]
ROWS = [f"{'ns'[n // 20]},{size},{100 + n * n}" for n, size in enumerate(SIZES)]
SUMS = f"{sum(SIZES)},{sum(100 + n * n for n in range(40))}"


def flats(lines):
    return {"path": write_lines("t.csv", ["district,area,price", *lines]), "label": "price"}


def subtotal(name, rows):
    return f"{name} Total," + ",".join(
        str(sum(float(r.split(",")[at]) for r in rows)) for at in (1, 2)
    )


def table(**columns):
    pd.DataFrame({"size": SIZES} | columns).to_csv("t.csv", index=False)
    return "t.csv"


@pytest.mark.parametrize(
    "lines",
    [
        [*ROWS, "", f"Summe:,{SUMS}"],
        [*ROWS, f",{SUMS}"],
        [f"Total,{SUMS}", *ROWS],
        [*ROWS, "TOTAL,9999,99999"],
        [*ROWS, f"Total,{SUMS}", "Average,20,614"],
        [
            *ROWS[:20],
            subtotal("n", ROWS[:20]),
            *ROWS[20:],
            subtotal("s", ROWS[20:]),
            f"Grand Total,{SUMS}",
        ],
    ],
    ids=["German", "uncaptioned", "first", "stale", "mean", "subtotals"],
)
def test_a_total_is_no_sample(lines):
    assert "as a total of other rows" in said(planned(flats(lines)))
    assert version_of(flats(lines)) == version_of(flats(ROWS))


@pytest.mark.parametrize("name", ["Total", "Average"])
def test_a_category_that_is_named_like_one_stays(name):
    rows = [f"{name},3,4", *ROWS, f"{name},20,613.5"]
    assert planned(flats(rows))["rows"] == 42


@pytest.mark.parametrize(
    "line", ["Mean Girls,20,7", "average,20,7", "Total Recall,800,7", "Total,30,500"]
)
def test_a_last_row_that_sums_nothing_up_stays(line):
    assert planned(flats([*ROWS, line]))["rows"] == 41


def test_a_few_labels_with_a_unit_are_classes():
    assert planned(table(label=["0.5mg", "2.5mg"] * 20))["classes"] == {"0.5mg": 20, "2.5mg": 20}


def test_a_total_in_a_column_of_years():
    lines = ["year,sales", *(f"{2000 + n},{size}" for n, size in enumerate(SIZES)), "Total,800"]
    assert loaded(write_lines("t.csv", lines))["load"][:].amax(0).tolist() == [2039, 39.5]


@pytest.mark.parametrize("form", ["{}kg", "{} km/h", "{}\xa0°C", "USD {}", "{} widgets", "{} m²"])
def test_a_number_with_a_unit(form):
    data = loaded(table(amount=["NA", *map(form.format, SIZES[1:])]))
    np.testing.assert_array_equal(data["load"][:][:, 1], [np.nan, *SIZES[1:]])
    assert data.transform([{"size": 1, "amount": form.format(2.5)}]).tolist() == [[1, 2.5]]
    with refused("'amount' is in cm, but"):
        data.transform([{"size": 1, "amount": "2.5 cm"}])


def test_a_label_with_a_unit_and_a_decimal_comma():
    lines = ["x;mass", *(f"{2 * n};{size} g".replace(".", ",") for n, size in enumerate(SIZES))]
    assert loaded({"path": write_lines("t.csv", lines), "label": "mass"}).labels.tolist() == SIZES


@pytest.mark.parametrize(
    "words",
    [
        ["1st", "2nd"],
        ["2D", "3D"],
        ["12A", "12B"],
        ["1 week", "6 months"],
        ["720p", "1080p"],
        ["1 PM", "12 PM"],
        ["1 year", "2 years", "3 years", "Monthly"],
    ],
)
def test_names_with_digits_stay_categories(words):
    assert "Categories: kind." in planned(table(kind=(words * 20)[:40]))["notes"]


@pytest.mark.parametrize("forms", [["{} g", "{} kg"], ["${}", "€{}"]])
def test_several_units_stop_the_run(forms):
    with refused("'amount' has amounts in several units"):
        planned(table(amount=[forms[n % 2].format(size) for n, size in enumerate(SIZES)]))


def test_a_bare_number_beside_thousands_is_refused():
    with refused("has '900'"):
        planned(table(views=["900", *(f"{size}k" for size in SIZES[1:])]))


@pytest.mark.parametrize(
    "counter", [range(40), range(40, 0, -1), [n + n // 15 for n in range(1, 41)]]
)
def test_a_counter_is_no_feature(counter):
    plan = planned(table(case=list(counter)))
    assert ("Numbers: size." in plan["notes"], "'case' counts the rows" in said(plan)) == (
        True,
        True,
    )


def test_hours_are_no_counter():
    assert "Numbers: size, hour." in planned(table(hour=[n % 24 for n in range(40)]))["notes"]


def test_a_counter_in_each_file():
    for split in ("train", "test"):
        write_lines(f"set/{split}.csv", ["obs,x", *(f"{n},{size}" for n, size in enumerate(SIZES))])
    assert "Numbers: x." in planned("set")["notes"]


def test_rows_keep_their_splits_without_their_counter_or_with_their_unit(run):
    def pipeline(**source):
        return tp.Pipeline(source={"path": "t.csv"} | source, steps={"load": {}})

    table(case=range(40), length=[f"{n % 9}.5 mm" for n in range(40)])
    before = run(pipeline(columns={"case": "number", "length": "category"}))
    after = run(pipeline())
    assert (after.splits, after["load"].shape, counts(after)) == (
        before.splits,
        (40, 2),
        {"load": 40},
    )

    renumbered = pd.read_csv("t.csv")[1:].assign(case=range(39))
    renumbered.to_csv("t.csv", index=False)
    with pytest.raises(tp.TensorprepError, match="would move to another split"):
        tp.run(pipeline(), quiet=True)
