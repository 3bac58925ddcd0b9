"""What a version keeps of its rows besides their values, and where that shows."""

import datetime
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open

import tensorprep as tp
from tests.helpers import (
    cli,
    command,
    counts,
    flip,
    gc,
    loaded,
    page_rows,
    planned,
    refused,
    verify,
    write_lines,
    write_tree,
)

HEADER = "text,label,price,stars,zip,taken,seen,email"
ROWS = [
    f"Text {n},{'ab'[n % 2]},{n}.5,{n},0{n},2024-01-{n + 10},{n % 3 == 0},{n}@x.org"
    for n in range(20)
]
STEPS = {"load": {}, "vector": lambda texts: torch.tensor([[1.0, int(t[5:])] for t in texts])}


def pipeline(rows=ROWS, columns=None, **settings):
    source = {"path": write_lines("t.csv", [HEADER, *rows]), "text": "text"}
    source["columns"] = {"email": "ignore"} if columns is None else columns
    return tp.Pipeline(source=source, steps=STEPS, **settings)


def edited(row=3):
    return [line.replace(".5,", ".75,") if n == row else line for n, line in enumerate(ROWS)]


def files():
    return {*Path(".tensorprep/runs").glob("*/*.parquet")}


def test_a_tables_other_columns_have_their_types(run):
    meta = run(pipeline()).meta
    assert meta.drop_columns("split").to_pylist()[3] == {
        "id": "3",
        "label": "b",
        "price": 3.5,
        "stars": 3,
        "zip": "03",
        "taken": datetime.datetime(2024, 1, 13),
        "seen": True,
    }
    (file,) = files()
    assert pq.read_table(file).column_names == meta.column_names[3:]
    assert tp.open("t").meta == meta


def test_a_pattern_captures_columns_that_can_have_roles():
    write_tree("[cat,dog]/[anna,bo]_[2019,2020].png")
    source = {"path": "set", "pattern": "{label}/{Owner}_{year}.png"}
    assert loaded(source).meta.to_pylist()[1].items() >= {"owner": "anna", "year": 2020}.items()
    data = loaded(source | {"label": "owner", "where": "year > 2019"})
    assert (data.classes, data.labels.tolist()) == (["anna", "bo"], [0, 1, 0, 1])
    assert loaded({"path": "set", "pattern": "{group}_*"}).meta["group"][2].as_py() == "bo"
    with refused("Did you mean 'label'"):
        planned({"path": "set", "pattern": "{lable}_*"})


def test_a_plain_pipeline_has_the_id_that_it_had_without_metadata(run):
    nothing = dict.fromkeys(HEADER.split(",")[2:], "ignore")
    assert run(pipeline()).version == run(pipeline(columns=nothing), store="other").version


def test_edited_metadata_is_a_new_version_and_the_old_one_stays(run):
    first = run(pipeline())
    data = run(pipeline(edited()))
    assert (counts(data), data["price"][3], data.version != first.version) == ({}, 3.75, True)
    assert tp.open(f"t@{first.version}")["price"][3] == 3.5
    assert command("diff", "t")["metadata"] == {"price": [{"id": "3", "from": 3.5, "to": 3.75}]}
    assert run(pipeline()).version == first.version
    version = run(pipeline(edited())).version
    del first
    gc()
    assert (run(pipeline(edited())).version, version, len(files())) == (data.version, version, 1)


def test_ignoring_a_column_later_takes_it_out_of_the_versions(run):
    assert "email" in run(pipeline(columns={})).meta.column_names
    run(pipeline())
    assert command("diff", "t")["metadata"] == {"email": "removed"}
    gc()
    assert not any("email" in pq.read_schema(file).names for file in files())


def test_versions_share_the_pages_of_their_metadata(run):
    with page_rows(3):
        run(pipeline())
        before = files()
        data = run(pipeline(edited()))
    assert (len(before) > 2, len(files() - before)) == (True, 1)
    assert data["stars"][:].tolist() == [*range(20)]


def test_a_copy_never_gives_a_version_other_metadata(run):
    for store, stars in {"other": 1, ".tensorprep": 2}.items():
        write_lines("t.csv", ["text,stars", f"a,{stars}"])
        run(tp.Pipeline(source={"path": "t.csv", "text": "text"}, steps={"load": {}}), store=store)
    assert "has other metadata" in cli("copy", "t", "other", code=2).stderr
    command("copy", "t", "other", "--name", "u")
    assert [tp.open(name, store="other").meta["stars"][0].as_py() for name in "tu"] == [1, 2]


def test_it_survives_a_copy_and_damage_is_found_and_mended(run):
    meta = run(pipeline()).meta
    command("copy", "t", "other")
    assert tp.open("t", store="other").meta == meta
    flip(*files())
    assert not verify()["ok"]
    with pytest.raises(tp.TensorprepError, match="damaged"):
        tp.open("t").where("stars > 1")
    assert (run(pipeline()).meta, verify()["ok"]) == (meta, True)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"transform": lambda row: row}])
def test_a_loader_names_it_as_a_column_or_the_target(run, options):
    data = run(pipeline())
    loader = data.loader([3, 4], ["vector", "Stars", "zip", "seen"], target="price", **options)
    inputs, targets = next(iter(loader))
    assert (inputs["Stars"].tolist(), [*inputs["zip"]]) == ([3, 4], ["03", "04"])
    assert (inputs["seen"].dtype, targets.dtype) == (torch.bool, torch.float32)
    assert (targets.tolist(), inputs["vector"][:, 1].tolist()) == ([3.5, 4.5], [3, 4])
    assert data.row("3")["zip"] == "03"


def test_a_target_must_be_filled(run):
    assert run(pipeline(loaders={"target": "stars"})).dataset()[5][1] == 5
    rows = [ROWS[0].replace(".5,0,", ".5,,"), *ROWS[1:]]
    with refused("'stars' is empty in 1 row"):
        run(pipeline(rows, loaders={"target": "stars"}))
    assert run(pipeline(rows)).where("stars IS NOT NULL").dataset(target="stars")[0][1] == 1


def test_show_search_and_the_report_have_it(run):
    run(pipeline([line.replace(",03,", ",<b>,") for line in ROWS]))
    assert command("show", "t")["metadata"]["taken"] == "date"
    assert command("show", "t", "--rows", 2)["first_rows"]["t"][1]["taken"] == "2024-01-11"
    assert command("search", "t", "19", "-k", 1)["rows"][0]["meta"]["price"] == "18.5"
    columns = {each["name"]: each["values"] for each in command("report", "t")["metadata"]}
    assert (columns["stars"], columns["seen"]) == ("0 to 19", "false (13), true (7)")
    page = Path("t-report.html").read_text()
    assert "&lt;b&gt; (1)" in page
    assert "price: 0.5; stars: 0" in page


@pytest.mark.slow
def test_the_commands_print_it(run):
    run(pipeline())
    run(pipeline(edited()))
    assert "1 row with another price:\n  3: 3.5 -> 3.75" in cli("diff", "t").stdout
    assert "Metadata: price (number), stars (integer)" in cli("show", "t").stdout
    assert "18.5" in cli("search", "t", "19").stdout


@pytest.mark.parametrize("suffix", ["pt", "npz", "safetensors", "parquet"])
def test_an_export_has_it(run, suffix):
    data = run(pipeline(split={"train": 1}))
    path = command("export", "t", f"out.{suffix}")["path"]
    if suffix == "safetensors":
        with safe_open(path, "pt") as file:
            found = (
                file.get_tensor("train.meta.price"),
                json.loads(file.metadata()["train.meta.zip"]),
            )
    elif suffix == "pt":
        found = [tp.load(path)["train"]["meta"][name] for name in ("price", "zip")]
    elif suffix == "npz":
        found = [np.load(path)[f"train_meta_{name}"] for name in ("price", "zip")]
    else:
        found = [pq.read_table(path)[f"meta.{name}"].to_pylist() for name in ("price", "zip")]
    assert (found[0][3], found[1][3]) == (3.5, "03")
    assert torch.equal(loaded(path)["load"][:], data["vector"][:])
