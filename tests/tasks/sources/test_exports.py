import pytest
import torch

import tensorprep as tp
from tests.helpers import command, counts, write_lines

FORMATS = ["pt", "pt.gz", "npz", "safetensors", "parquet"]


def assert_reads_back(run, data, column, suffix):
    path = command("export", data.name, f"{column}.{suffix}", "--column", column)["path"]
    back = run(path, name="back")
    own = data.table(data[column]._table) if data[column]._table else data
    assert (back.ids, back.classes, back.splits) == (own.ids, own.classes, own.splits)
    assert (back.columns, back["load"].dtype) == (["load"], data[column].dtype)
    torch.testing.assert_close(back.labels, own.labels)
    if back["load"].dtype in (str, bytes):
        assert back["load"][:] == data[column][:]
    else:
        torch.testing.assert_close(back["load"][:], data[column][:], atol=0, rtol=0)
    return back


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_table_with_its_features_and_fitted_values(run, suffix):
    lines = [f"r{n},{n * 1.5},{'ab'[n % 2]},{['owl', 'wren', 'tit'][n % 3]}" for n in range(40)]
    source = {"path": write_lines("t.csv", ["name,x,kind,label", *lines]), "id": "name"}
    data = run(tp.Pipeline(source=source))
    back = assert_reads_back(run, data, "normalise", suffix)
    assert back.stats().pop("features") == ["x", "kind=a", "kind=b"]
    assert torch.equal(back.stats()["std"], data.stats()["std"])
    assert not counts(run(f"normalise.{suffix}", name="back"))


@pytest.mark.parametrize("suffix", ["pt", "npz", "safetensors", "parquet"])
def test_each_kind_of_column(run, suffix):
    @tp.step(expand=True)
    def parts(text):
        return [torch.full((1 + n, 2), len(text) / 3).bfloat16() for n in range(2)]

    def pictures(texts):
        return torch.stack([torch.full((3, 5, 3), len(text)).byte() for text in texts])

    steps = {"load": {}, "pictures": pictures, "parts": {"use": parts, "input": "load"}}
    data = run(tp.Pipeline(source=["é" * n for n in range(1, 20)], steps=steps))
    for column in ("load", "pictures", "parts"):
        assert_reads_back(run, data, column, suffix)


def test_raw_cells_stay_readable_and_lost_groups_are_told(run):
    lines = [f"p{n // 4},{n},{'ab'[n % 2]}" for n in range(40)]
    run(tp.Pipeline(source={"path": write_lines("t.csv", ["who,x,kind", *lines]), "group": "who"}))
    back = run(command("export", "t", "cells.npz", "--column", "load")["path"])
    assert (
        command("show", "cells", "--rows", 1)["first_rows"]["cells"][0]["load"] == "x: 0, kind: a"
    )
    with pytest.warns(UserWarning, match="does not keep groups"):
        back.folds(2)
