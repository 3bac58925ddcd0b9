"""`transform` gives a table's new rows what training gave them."""

import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch

import tensorprep as tp


def table(**columns):
    lines = [",".join(columns)]
    lines += [",".join(words[n % len(words)] for words in columns.values()) for n in range(120)]
    Path("t.csv").write_text("\n".join(f"{line},{2 * n or 'x'}" for n, line in enumerate(lines)))
    source = {"path": "t.csv", "columns": dict.fromkeys(columns, "category")}
    return tp.Pipeline(source=source)


def test_penguins_through_pandas(run, real_data):
    (path,) = real_data.rglob("penguins.csv")
    data = run(path, label="species")
    assert torch.equal(data.transform(pd.read_csv(path)), data["normalise"][:])


@pytest.mark.parametrize("options", [{}, {"dtype": str}, {"dtype_backend": "numpy_nullable"}])
def test_words_that_pandas_reads_as_values(run, options):
    data = run(
        table(
            sex=["f", "m", "NA"],
            code=["007", "012", "None"],
            grade=["1.0", "2.50", ""],
            ok=["TRUE", "FALSE"],
            maybe=["True", "False", "null"],
        )
    )
    frame = pd.read_csv("t.csv", **options)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for samples in (frame, frame.to_dict("records"), "t.csv"):
            assert torch.equal(data.transform(samples), data["normalise"][:])


def test_nan_that_may_be_either_of_two_categories(run):
    data = run(table(region=["EU", "NA", ""]))
    with pytest.raises(tp.TensorprepError, match=r"'region'.*any of '', 'NA'"):
        data.transform(pd.read_csv("t.csv"))


def test_nan_where_no_fit_knows_the_categories(run):
    with pytest.warns(UserWarning, match="'region'.*no fit"):
        run(table(region=["EU", "NA"])).transform(pd.read_csv("t.csv"), "load")


def test_an_unseen_category_is_warned_of(run):
    steps = {"load": {}, "normalise": {"freeze": True}}
    frozen = tp.Pipeline(source=table(**{"{c}": ["red", "blue"]}).source, steps=steps)
    data = run(frozen)
    with pytest.warns(UserWarning, match="'{c}' has categories .* not seen: 'green'") as caught:
        assert data.transform([{"{c}": "green", "x": 1}])[0, 1:].tolist() == [0, 0]
    assert caught[0].filename == __file__
    Path("t.csv").write_text(Path("t.csv").read_text() + "\ngreen,1\ngreen,2")
    assert "'{c}' has a category that the fit has not seen in 2 rows" in str(run(frozen).summary)
