import re

import pytest

import tensorprep as tp
from tests import every_step
from tests.helpers import command, write_lines


def test_a_tables_cells_read_as_in_its_file(run):
    lines = [f"{n}.5,<b>{'ab'[n % 2]}</b>,2024-01-{n + 1:02},{'xy'[n % 2]}" for n in range(20)]
    data = run(write_lines("t.csv", ["mass,kind,day,label", ",rare,2024-02-01,x", *lines]))
    first, second = command("show", "t", "--rows", 2)["first_rows"]["t"]
    assert (first["load"], first["label"]) == ("mass: (empty), kind: rare, day: 2024-02-01", "x")
    assert second["load"] == "mass: 0.5, kind: <b>a</b>, day: 2024-01-01"
    assert second["normalise"].endswith("kind=<b>a</b>: 1")
    assert "kind: &lt;b&gt;" in data._repr_html_()
    assert "<b>a" not in data._repr_html_()


@pytest.mark.slow
def test_each_step_is_shown_in_a_notebook(run, tmp_path):
    for n in range(4):
        every_step.write_row(tmp_path / f"rows/a/{n}.png", n, 100 + n)
    data = tp.preview(every_step.pipeline(tmp_path / "rows"), rows=3, quiet=True)
    tables = data._repr_html_().split("<table")[1:]
    views = [data, *map(data.table, data.summary["tables"])]
    pictured = set()
    for table, view in zip(tables, views, strict=True):
        headings = re.findall("<th .*>(.*)</th>", table)
        assert headings == ["id", "label", "split", *view.columns]
        cells = zip(headings, table.split("<td")[1:], strict=False)
        pictured |= {name for name, cell in cells if "<img" in cell}
    assert pictured == {
        *("image", "mask", "objects.boxes", "sound", "frames", "windows", "spectrogram", "tiles"),
        *("augment.image", "augment.mask", "augment.objects.boxes", "pool"),
    }
    shown = command("show", "rows@preview", "--rows", 1)["first_rows"]
    assert [*shown] == ["rows", *data.summary["tables"]]
