import csv
import datetime
import io
import json
import os
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.preprocessing import StandardScaler

import tensorprep as tp
from tests.helpers import (
    PIXELS_ONLY,
    computed,
    loaded,
    only_load,
    refused,
    version_of,
    warned,
    write_photo,
)

HEADER = ["city", "size", "price", "kind"]
ROWS = [
    ["Málaga", 1.5, 1200, "flat"],
    ["Köln", None, 98000, "NA"],
    ["Oslo, Nord", -2.25, 310, "flat"],
    ["Two\nlines", 40.75, 7, "null"],
]


def written(rows=ROWS, header=HEADER, cell=lambda value: value, **dialect):
    out = io.StringIO()
    writer = csv.writer(out, **{"lineterminator": "\n"} | dialect)
    writer.writerows([header, *([cell(value) for value in row] for row in rows)])
    return out.getvalue()


def saved(content, name="t.csv", **settings):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return {"path": name, "label": "kind"} | settings


def read(*file, **settings):
    return loaded(saved(*file, **settings))


def numbers_as(format_number):
    return lambda value: format_number(value) if isinstance(value, int | float) else value


def spreadsheet():
    book = openpyxl.Workbook()
    for row in [["Prices"], [], HEADER, *ROWS]:
        book.active.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


def parquet():
    pq.write_table(
        pa.table(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))), out := io.BytesIO()
    )
    return out.getvalue()


GERMAN = str.maketrans(",.", ".,")
VARIANTS = {
    "semicolons.csv": written(delimiter=";"),
    "tabs.tsv": written(delimiter="\t"),
    "excel-hint.csv": "sep=|\n" + written(delimiter="|"),
    "decimal-commas.csv": written(
        delimiter=";", cell=numbers_as(lambda n: f"{n:,}".translate(GERMAN))
    ),
    "thousands.csv": written(cell=numbers_as("{:,}".format)),
    "units.csv": written(
        cell=numbers_as(lambda n: f"{n:_} €".replace("_", "\u00a0").replace("-", "\u2212"))
    ),
    "bom.csv": written().encode("utf-8-sig"),
    "utf16.csv": written().encode("utf-16"),
    "utf16-unmarked.csv": written().encode("utf-16-be"),
    "cp1252.csv": written().encode("cp1252"),
    "crlf.csv": written().replace("\n", "\r\n"),
    "cr.csv": written().replace("\n", "\r"),
    "quoted.csv": written(quoting=csv.QUOTE_ALL),
    "padded.csv": written(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "padded-inside.csv": written(cell=lambda value: f"  {value or ''} "),
    "titles.csv": "Prices of 2024,,,\nby town\n\n" + written(),
    "blank-rows.csv": written([[], *ROWS[:2], [""] * 4, *ROWS[2:], []]),
    "header-case.csv": written(header=[" CITY", "Size ", "Price", "KIND"]),
    "trailing-delimiter.csv": written([[*row, ""] for row in ROWS]),
    "row-numbers.csv": written([[n, *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "joined.csv": written(ROWS[:2]) + written(ROWS[2:]),
    "missing-word.csv": written(cell=lambda value: "N/A" if value is None else value),
    "infinity.csv": written(cell=lambda value: "inf" if value is None else value),
    "lines.jsonl": "\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS),
    "book.xlsx": spreadsheet(),
    "columns.parquet": parquet(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_each_way_of_saving_gives_the_clean_files_version(name):
    clean, found = version_of(saved(written())), tp.plan(only_load(saved(VARIANTS[name], name)))
    assert (found["version"], found["rejected"]) == (clean, [])


def test_the_clean_files_values(run):
    Path("t.csv").write_text(written())
    data = run(tp.Pipeline(source="t.csv", split={"train": 1}), label="kind")
    assert [data.classes[label] for label in data.labels] == ["flat", "NA", "flat", "null"]
    np.testing.assert_array_equal(
        data["load"].numpy()[:, 1:], np.array([r[1:3] for r in ROWS], float)
    )
    cities = [f"city={city}" for city in ("Köln", "Málaga", "Oslo, Nord", "Two\nlines")]
    assert data.stats()["features"] == ["size", "price", "size is missing", *cities]
    assert data["normalise"][1].tolist() == [0, pytest.approx(1.732, abs=0.001), 1, 1, 0, 0, 0]
    assert data.summary["notes"] == [
        "Numbers: size, price.",
        "Categories: city.",
        "Label: kind (3 classes).",
    ]

    assert torch.equal(data.transform("t.csv"), data["normalise"][:])
    with pytest.warns(UserWarning, match="Rome"):
        unseen = data.transform([{"Price": None, "city": "Rome", "size": "1.5"}])
    assert unseen[0].tolist() == [data["normalise"][0, 0].item(), 0, 0, 0, 0, 0, 0]
    with refused("no column 'price'"):
        data.transform({"city": ["Köln"], "size": [1]})


def test_another_code_page_has_to_be_named():
    russian = "n,kind\n1,Москва\n2,Омск\n".encode("cp1251")
    with refused("such as 'Москва Омск', set the source's `encoding: cp1251`"):
        read(russian)
    assert read(russian, encoding="cp1251").classes == ["Москва", "Омск"]
    with refused("not utf-8 text .line 2.*`encoding:`"):
        read(russian, encoding="utf-8")


def test_korean_code_page():
    text = "city,n,kind\n서울,1,가게\n부산,2,학교\n"
    assert version_of(saved(text.encode("cp949"))) == version_of(saved(text))


@pytest.mark.parametrize(
    ("content", "message", "settings"),
    [
        ("n,kind\n1,a\n2,b\nsoon,c\n", "line 4 has 'soon'.*missing:", {"missing": ["soon"]}),
        ("n,kind\n1,a\n2,b\n3+,c\n", "n: category", {"columns": {"n": "category"}}),
        ("n;kind\n1.234;a\n5;b\n", "'1.234'.*`decimal:", {"decimal": ","}),
        ('n,kind\n"1,234",a\n5,b\n', "'1,234'.*`decimal:", {"decimal": "."}),
        ('n,kind\n1,"a\n2,b\n3,c\n', "line 2.*`quoted: false`", {"quoted": False}),
        ("1,2,a\n3,4,b\n", "`header: false`", {"header": False, "label": 3}),
        ("n,kinds\n1,a\n2,b\n", "Did you mean 'kinds'", {"label": "kinds"}),
        ("n,kind\n", "no rows", None),
        ("", "is empty", None),
    ],
)
def test_what_is_unclear_names_the_setting_that_settles_it(content, message, settings):
    with refused(message):
        tp.plan(only_load(saved(content)))
    if settings:
        assert tp.plan(only_load(saved(content, **settings)))["rows"] >= 2


def test_broken_rows_are_rejected_by_line():
    found = read("a,b,kind\n1,2,x\n3,4\n5,6,y,7\n8,9,\n1,1,z\n2,2,z\n")
    assert len(found) == 3
    assert [(row["id"], row["reason"]) for row in found.summary["rejected"]] == [
        ("t.csv, line 3", "the header has 3 cells, but this line has 2"),
        ("t.csv, line 4", "the header has 3 cells, but this line has 4"),
        ("t.csv, line 5", "it has no label"),
    ]


@pytest.mark.parametrize(
    ("cells", "settings", "labels", "classes"),
    [
        (["10", "9", "9.0"], {}, [1, 0, 0], ["9", "10"]),
        (["01", "1", "01"], {}, [0, 1, 0], ["01", "1"]),
        (["0.5", "2", "NA"], {}, [0.5, 2], []),
        (["3750", "3800", "3250"], {}, [3750, 3800, 3250], []),
        (["1", "2", "2"], {"label_type": "number"}, [1, 2, 2], []),
        (["b/a", "", "a"], {"label_separator": "/"}, [[1, 1], [0, 0], [1, 0]], ["a", "b"]),
        (["5", "6", "7"], {"label": ["kind", "m"]}, [[5, 0], [6, 1], [7, 2]], []),
        (["a", "b", "c"], {"label": "none"}, [-1, -1, -1], []),
    ],
)
def test_labels(cells, settings, labels, classes):
    rows = read("n,m,kind\n" + "".join(f"{n},{n},{c}\n" for n, c in enumerate(cells)), **settings)
    assert (rows.labels.tolist(), rows.classes) == (labels, classes)


def test_lists_of_labels():
    rows = read('{"n": 1, "kind": ["b", "a"]}\n{"n": 2, "kind": []}\n', "t.jsonl")
    assert (rows.labels.tolist(), rows.classes) == ([[1, 1], [0, 0]], ["a", "b"])


def test_codes_and_dates_are_not_plain_numbers(run):
    Path("t.csv").write_text("id,zip,day,n\n0001,01234,1970-01-02,1\n0002,99999,NA,2\n")
    data = run(tp.Pipeline(source="t.csv", split={"train": 1}))
    assert data.row("0001")["load"][1] == 86400
    assert data.stats()["features"] == ["day", "n", "day is missing", "zip=01234", "zip=99999"]


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet"])
def test_a_number_may_stand_for_a_missing_one_in_any_spelling_or_format(name):
    columns = {"a": [-999.0, 1.5], "b": [7, -999], "c": np.float32([99.9, 2]), "kind": ["x", "y"]}
    pq.write_table(pa.table(columns), "t.parquet")
    rows = [[-999.0, 7, 99.9, "x"], [1.5, -999, 2, "y"]]
    Path("t.csv").write_text(written(rows, list(columns)))
    lines = (json.dumps(dict(zip(columns, row, strict=True))) for row in rows)
    Path("t.jsonl").write_text("\n".join(lines))
    found = version_of({"path": name, "label": "kind", "missing": [-999, 99.9]})
    assert found == version_of(saved("a,b,c,kind\n,7,,x\n1.5,,2,y\n", "clean.csv"))


def test_a_folder_of_tables_and_groups():
    os.mkdir("set")
    Path("set/train.csv").write_text("a,b,kind\n1,2,x\n3,4,y\n")
    Path("set/test.csv").write_text("B;A\n2;1\n")
    rows = loaded({"path": "set", "label": "kind"})
    assert (rows.ids, rows.labels.tolist()) == (
        ["train.csv:0", "train.csv:1", "test.csv:0"],
        [0, 1, -1],
    )
    assert torch.equal(rows["load"][0], rows["load"][2])
    Path("set/sample.csv").write_text("a,b\n1,2\n")
    with refused(r"sample\.csv is not"):
        tp.plan("set", label="kind")
    visits = "n,patient,kind\n" + "".join(f"{n},p{n % 50},a\n" for n in range(200))
    splits = np.array(read(visits, group="patient").splits).reshape(4, 50)
    assert (splits == splits[0]).all()
    assert set(splits[0]) == {"train", "val", "test"}


def test_a_remembered_scan_follows_the_file(run):
    Path("t.csv").write_text(written())
    first = run("t.csv", label="kind")
    for artifact in Path(".tensorprep/artifacts/load").glob("*/*"):
        artifact.unlink()
    again = run("t.csv", label="kind")
    assert (computed(again), again.version) == ([4, 0], first.version)
    Path("t.csv").write_text(written().replace("310", "311"))
    assert run("t.csv", label="kind")["load"][2, 2] == 311


def test_penguins_match_standard_scaler(run, real_data):
    path = real_data / "tables/penguins/penguins.csv"
    data, rows = run(path, label="species"), list(csv.DictReader(path.open()))
    names = data.stats()["features"][:5]
    values = np.array([[row[name].replace("NA", "nan") for name in names] for row in rows], float)
    scaler = StandardScaler().fit(values[np.array(data.splits) == "train"])
    np.testing.assert_allclose(
        data["normalise"][:, :5], np.nan_to_num(scaler.transform(values)), atol=1e-6
    )
    assert [data.classes[label] for label in data.labels] == [row["species"] for row in rows]


def test_images_with_a_label_table(run):
    for seed in range(4):
        write_photo(f"set/img/000{seed}.png", seed)
    rows = [
        "img/0000.png,cat,train",
        r"img\0001.png,dog,Validation",
        "img/0002.png,cat,test",
        "img/gone.png,cat,test",
    ]
    Path("set/labels.csv").write_text("\n".join(["path,label,split", *rows]))
    data = run(tp.Pipeline(source="set/labels.csv", steps=PIXELS_ONLY))
    assert (data.ids[1], data.labels.tolist(), data.splits) == (
        "img/0001.png",
        [0, 1, 0],
        ["train", "val", "test"],
    )
    assert data.summary["rejected"][0]["id"] == "img/gone.png"
    write_photo("set/img/0000.png", 9)
    assert computed(run(tp.Pipeline(source="set/labels.csv", steps=PIXELS_ONLY))) == [1]

    Path("stems.csv").write_text("id,breed\n0001,dog\n0003,cat\n")
    source = {"path": "stems.csv", "image": "id", "root": "set/img", "label": "breed"}
    stems = run(tp.Pipeline(source=source, steps=PIXELS_ONLY))
    assert (stems.ids, computed(stems)) == (["0001", "0003"], [1])
    assert torch.equal(stems.row("0001")["load"], data["load"][1])


def test_parquet_with_embedded_images_as_on_the_hub(run, photos):
    files = run(tp.Pipeline(source=photos, steps=PIXELS_ONLY), store="files")
    images = [{"bytes": (photos / name).read_bytes(), "path": None} for name in files.ids]
    about = {"info": {"features": {"label": {"names": ["kitten", "hound"], "_type": "ClassLabel"}}}}
    table = pa.table(
        {"image": images, "label": files.labels.tolist()},
        metadata={"huggingface": json.dumps(about)},
    )
    os.makedirs("hub/data")
    pq.write_table(table[:20], "hub/data/train-00000-of-00001.parquet", row_group_size=7)
    pq.write_table(table[20:], "hub/data/validation-00000-of-00001.parquet")
    data = run(tp.Pipeline(source="hub", steps=PIXELS_ONLY))
    assert (data.classes, data.summary["splits"]) == (["kitten", "hound"], {"train": 20, "val": 4})
    assert torch.equal(data["load"][:], files["load"][:])
    assert torch.equal(data.labels, files.labels)


@pytest.mark.parametrize(
    "spelling",
    ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%d-%b-%y"],
)
def test_dates_in_any_spelling_are_the_same_rows(tmp_path, spelling):
    def keys(form):
        days = [datetime.date(2024, 1, 2), datetime.date(2024, 3, 25)]
        (tmp_path / "t.csv").write_text("x,day\n" + "".join(f'1,"{d:{form}}"\n' for d in days))
        return version_of("t.csv")

    assert keys(spelling) == keys("%Y-%m-%d")


def test_an_ambiguous_date_asks_for_the_order(tmp_path):
    (tmp_path / "t.csv").write_text("x,day\n1,01/02/2024 1:30 pm\n2,\n")
    (tmp_path / "iso.csv").write_text("x,day\n1,2024-02-01 13:30\n2,\n")
    with pytest.raises(tp.TensorprepError, match="day_first"):
        tp.plan("t.csv")
    assert version_of({"path": "t.csv", "day_first": True}) == version_of("iso.csv")


def test_words_that_differ_in_case_alone_are_pointed_out(tmp_path):
    (tmp_path / "t.csv").write_text("sex,label\nmale,Cat\nMALE,cat\n")
    source = tp.Pipeline(source="t.csv", split={"train": 1})
    warnings = " ".join(tp.plan(source)["warnings"])
    assert "'male' and 'MALE'" in warnings
    assert "'Cat' and 'cat'" in warnings
    (tmp_path / "t.csv").write_text("n,label\n1,>50K\n2,>50K.\n")
    assert "'>50K' and '>50K.'" in " ".join(tp.plan(source)["warnings"])


def test_a_stray_word_among_dates_and_a_space_that_does_not_break(tmp_path):
    lines = "day,colour\n2024-01-01,dark blue\n2024-01-02,dark\xa0blue\n2024-01-03,red\nTotal,red\n"
    (tmp_path / "t.csv").write_text(lines, "utf-8")
    with pytest.raises(tp.TensorprepError, match="dates, but also 'Total'"):
        tp.plan("t.csv")
    notes = tp.plan(only_load({"path": "t.csv", "missing": ["total"]}))["notes"]
    assert notes[:2] == ["Dates: day.", "Categories: colour."]
    first, second, *_ = loaded({"path": "t.csv", "columns": {"day": "ignore"}})["load"]
    assert first == second


def test_other_columns_are_named_as_the_reason(run):
    header = ["name", *(f"a_long_measurement_{n}" for n in range(4)), "kind"]
    table = [[f"r{n}", n / 2, n * 2, n * 3, n % 7, "ab"[n % 2]] for n in range(60)]
    Path("t.csv").write_text(written(table, header))

    def outcome(ignored=()):
        columns = dict.fromkeys(ignored, "ignore")
        source = {"path": "t.csv", "label": "kind", "id": "name", "columns": columns}
        summary = run(tp.Pipeline(source=source)).summary
        return summary["steps"]["load"]["reason"], warned(summary)

    assert outcome() == ("first run", "")
    assert outcome(header[4:5]) == ("columns: [[a_long_measurement_3, number]] -> none", "")


def test_a_negative_label_that_shifts_the_classes_is_warned_of():
    pair = torch.rand(60, 3), torch.tensor([0, 1, -100] * 20)
    assert "the label 0 has the number 1" in " ".join(tp.plan(pair)["warnings"])
    pinned = {"data": pair, "classes": ["0", "1", "-100"]}
    assert loaded(pinned).labels[:3].tolist() == [0, 1, 2]
    assert "counts as a class" not in " ".join(tp.plan(tp.Pipeline(source=pinned))["warnings"])


def test_an_empty_cell_is_told_from_the_word_na(run):
    Path("t.csv").write_text("region,size\n" + "EU,1\nNA,2\n,3\n")
    data = run(tp.Pipeline(source="t.csv", split={"train": 1}))
    with refused("may stand for any of '', 'NA'"):
        data.transform(pd.read_csv("t.csv"))
    as_text = pd.read_csv("t.csv", keep_default_na=False)
    for samples in (as_text, as_text.to_dict("records")):
        assert torch.equal(data.transform(samples), data["normalise"][:])
