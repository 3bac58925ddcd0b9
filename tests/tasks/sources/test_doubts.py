"""A source with two readings stops, and each reading's lines can be pasted into the pipeline."""

import json
import re
import wave
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import tifffile
from PIL import Image

import tensorprep as tp
from tests.helpers import planned, refused, said, warned, write_lines, write_photo, write_tree

SIZES = [n * 7 % 40 + 0.5 for n in range(40)]
DRAWN = "Splits are drawn"


def plan_with(source, lines=""):
    """Through a pipeline file, in which the lines take the place of the same settings."""
    kept = {name: value for name, value in source.items() if f"  {name}:" not in lines}
    settings = "".join(f"  {name}: {json.dumps(value)}\n" for name, value in kept.items())
    Path("p.yaml").write_text(f"steps: {{load: {{}}}}\nsource:\n{settings}{lines}")
    return tp.plan("p.yaml")


def readings(source, evidence):
    """The plan that each of the refusal's readings gives."""
    source = source if isinstance(source, dict) else {"path": source}
    with pytest.raises(tp.TensorprepError, match=evidence) as refusal:
        plan_with(source)
    assert refusal.value.exit_code == 2
    _, *choices = re.split(r"(?m)^(?=  # )", str(refusal.value))
    return [plan_with(source, lines) for lines in choices]


def rows(plans):
    return [plan["rows"] for plan in plans]


def table(**columns):
    pd.DataFrame({"size": SIZES} | columns).to_csv("t.csv", index=False)
    return "t.csv"


def assert_said(plans, *words):
    for plan, word in zip(plans, words, strict=True):
        assert word in said(plan)


@pytest.mark.parametrize("tree", ["[a,b]/[train,test]_1.png", "[a,b]/x_[train,test].png"])
def test_splits_in_names(tree):
    named, drawn = readings(write_tree(tree), "but gives no split")
    assert (named["splits"], named["classes"]) == ({"train": 2, "test": 2}, {"a": 2, "b": 2})
    assert (DRAWN in said(drawn), warned(named), warned(drawn)) == (True, "", "")


@pytest.mark.parametrize(
    ("tree", "classes"),
    [
        (["[a,b,test]/1.png"], [["a", "b"], ["a", "b", "test"]]),
        (["[a,a_test]/1.png"], [["a"], ["a", "a_test"]]),
        (["train/[a,b]/1.png", "predict/1.png"], [["predict"], ["predict", "train"]]),
    ],
)
def test_a_split_among_the_classes(tree, classes):
    assert [[*plan["classes"]] for plan in readings(write_tree(*tree), "no split")] == classes


def test_the_lines_keep_what_the_source_lists_already():
    source = {"path": write_tree("[a,b,drafts,test]/1.png"), "ignore": ["drafts"]}
    assert rows(readings(source, "no split")) == [2, 3]
    source = {"path": table(shop_id=[1, 2, 3, 4] * 10), "columns": {"size": "category"}}
    assert all("Categories: size" in said(plan) for plan in readings(source, "shop_id"))


def test_resplit_never_overrides_real_splits():
    with refused("Remove `resplit`"):
        planned({"path": write_tree("[train,test]/a/1.png"), "resplit": True})


def test_held_out_names_in_a_table():
    write_tree("[Train,Test]_1.png")
    path = write_lines("set/t.csv", ["file_name,label", "Train_1.png,a", "Test_1.png,a"])
    assert rows(readings(path, "Test_1.png.*column 'split'")) == [2]


def test_a_table_of_splits_beside_the_images():
    write_tree("[a,b]/[1,2].png")
    cells = ["a/1.png,a,train", "a/2.png,a,test", "b/1.png,b,train", "b/2.png,b,train"]
    write_lines("set/metadata.csv", ["file_name,label,split", *cells])
    listed, drawn = readings("set", "metadata.csv lists files")
    assert (listed["splits"], DRAWN in said(drawn)) == ({"train": 3, "test": 1}, True)


@pytest.mark.parametrize("fields", [{}, {"fields": {"image": "**/*.png"}}])
def test_lists_that_cannot_give_the_splits(fields):
    write_tree("[a,b]/[x,y].png")
    write_lines("set/train.txt", ["x.png"])
    write_lines("set/test.txt", ["y.png"])
    assert rows(readings({"path": "set"} | fields, "test.txt lists files")) == [4]


def test_a_table_of_labels_beside_the_images():
    write_tree("[x,y].png")
    write_lines("set/labels.csv", ["image,Label", "x,a", "y,b"])
    assert [plan["classes"] for plan in readings("set", "no label")] == [{"a": 1, "b": 1}, {}]


def test_an_archive_beside_a_preview():
    write_photo("set/docs/preview.png", 0, (2, 2))
    with zipfile.ZipFile("set/photos.zip", "w") as archive:
        for seed in range(4):
            archive.write(write_photo(f"{seed}.png", seed))
    assert rows(readings("set", "lies in photos.zip")) == [4, 1]


def test_a_cover_among_recordings():
    write_photo("set/cover.png", 0)
    for number in range(3):
        with wave.open(f"set/{number}.wav", "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes([number] * 800))
    assert planned("set")["rows"] == 3
    write_tree("[1,2].png")
    assert rows(readings("set", "3 files of audio")) == [3, 3]


def test_an_array_beside_each_image():
    write_tree("[1,2,3,4,5].png")
    for number in range(1, 6):
        np.save(f"set/{number}.npy", np.full(4, number))
    assert_said(readings("set", "5 files of images"), "Read as arrays", "Read as images")


def test_lines_that_may_have_columns():
    path = write_lines("t.txt", ["mood\tsentence", *(f"joy\tsome words {n}" for n in range(5))])
    plans = readings(path, "Each line of t.txt has")
    assert rows(plans) == [6, 5, 6]
    assert_said(plans, "Text: 2.", "Text: sentence.", "Read as text")


def test_few_bits_in_sixteen():
    Path("set").mkdir()
    tifffile.imwrite("set/a.tif", np.full((8, 8), 2000, np.uint16))
    assert rows(readings("set", "(?s)only 11 bits.*bits: 12")) == [1, 1]


def test_a_fourth_band():
    Path("set").mkdir()
    pixels = np.full((8, 8, 4), 25, np.uint8)
    pixels[0, 0, 3], pixels[4:, :, 3] = 255, 30  # a bright roof
    Image.fromarray(pixels).save("set/a.tif")
    assert_said(readings("set", "fourth band"), "uint8[3,", "uint8[4,", "taken for transparency")
    pixels[1:4, :, 3], pixels[4:, :, 3] = 0, 255
    Image.fromarray(pixels).save("set/a.tif")
    assert not warned(planned("set"))


def test_masks_that_jpeg_has_blurred():
    write_tree("images/1.png")
    Path("set/masks").mkdir()
    (mask := Image.new("L", (8, 8))).save("set/masks/1.jpg")
    source = {"path": "set", "fields": {"image": "images/*", "mask": "masks/*"}}
    assert planned(source)["rows"] == 1
    mask.paste(1, (1, 1, 4, 6))
    mask.paste(9, (4, 1, 8, 6))
    mask.save("set/masks/1.jpg")
    assert rows(readings(source, "JPEG or smoothing has blurred 1 mask")) == [1, 1]


@pytest.mark.parametrize(
    ("names", "lengths", "counts"),
    [(["1", "2", "3", "4"], [3] * 4, [4, 12]), (["a/1", "a/2", "b/1"], [2, 3, 4], [3, 9])],
)
def test_array_files_of_one_row_or_many(names, lengths, counts):
    for number, (name, length) in enumerate(zip(names, lengths, strict=True)):
        (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.arange(5.0 * length).reshape(-1, 5) + number / 10)
    assert rows(readings("set", "one row or many")) == counts


def test_an_array_that_may_give_splits():
    np.savez("d.npz", x=np.eye(6), y=np.arange(6) % 2, test_idx=[4, 5])
    assert rows(readings("d.npz", "'test_idx' .* may give splits")) == [6]


def test_a_header_that_may_be_a_row():
    path = write_lines("t.csv", ["ann,paris,31", "bob,rome,45", "cy,oslo,28"])
    assert rows(readings(path, "Line 1 of t.csv .* '31'")) == [2, 3]


def test_an_unused_table_raises_no_doubt():
    for name in ("train", "test"):
        write_lines(f"set/{name}.csv", ["size,label", f"{len(name)},a"])
    write_lines("set/people.csv", ["ann,paris,31", "bob,rome,45"])
    assert planned("set")["rows"] == 2


@pytest.mark.parametrize("mark", ",;")
def test_a_quotation_mark_that_may_join_lines(mark):
    lines = ["n,text", '1,"never', "2,fine", '3,15"']
    source = {"path": write_lines("t.csv", [n.replace(",", mark) for n in lines]), "text": "text"}
    assert rows(readings(source, "line 2 of t.csv")) == [3, 1]


def test_formulas_without_values():
    book = openpyxl.Workbook()
    for row in (["price", "Total", "note"], [1, "=A2*2", "low"], [2, "=A3*2", "high"]):
        book.active.append(row)
    book.save("t.xlsx")
    assert_said(readings("t.xlsx", "'total' of t.xlsx has 2 formulas"), "Numbers: price.")
    assert planned({"path": "t.xlsx", "text": "note"})["rows"] == 2


@pytest.mark.parametrize("mark", " |")
def test_labels_that_may_be_several(mark):
    plans = readings(table(label=["a", "b", f"a{mark}b", "a"] * 10), "has cells such as")
    assert [len(plan["classes"]) for plan in plans] == [2, 3]


def test_a_counter_of_a_table_that_was_once_sorted():
    order = [n * 7 % 40 for n in range(40)]
    shuffled = table(sample=order, label=["ab"[n >= 20] for n in order])
    plans = readings(shuffled, "'sample' counts the rows")
    assert_said(plans, "Numbers: size.", "Numbers: size, sample.")


def test_ids_that_repeat():
    plans = readings(table(patient_id=[n // 4 for n in range(40)]), "named like ids")
    assert_said(plans, "Numbers: size.", "Categories: pat", "Numbers: size.", "size, patient_id.")


def test_numbers_among_more_words():
    plans = readings(table(dose=["unknown"] * 30 + SIZES[:10]), "more words: unknown")
    assert_said(plans, "Numbers: size, dose.", "Categories: dose.")
    assert not warned(planned(table(deck=["1", "A", "B", "C"] * 10)))


@pytest.mark.parametrize(
    ("name", "cells", "splits"),
    [
        ("is_train", [1, 1, 1, 0] * 10, {"train": 30, "test": 10}),
        ("set", ["train"] * 30 + ["extra"] + ["test"] * 9, {"train": 30, "test": 9}),
        ("partition", [0, 0, 1, 2] * 10, None),
        ("usage", ["train", "holdout"] * 20, None),
    ],
)
def test_a_column_that_may_give_splits(name, cells, splits):
    *given, ignored, kept = readings(table(**{name: cells}), f"'{name}' may give splits")
    assert [plan["splits"] for plan in given] == ([splits] if splits else [])
    assert_said([ignored, kept], DRAWN, f"Categories: {name}.")
