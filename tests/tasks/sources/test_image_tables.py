"""Tables that point at images."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import tensorprep as tp
from tests.helpers import computed, loaded, planned, said, warned, write_lines, write_tree


def assert_rows_are(data, paths):
    assert torch.equal(data["load"][:], data.transform([f"set/{path}" for path in paths], "load"))


@pytest.mark.parametrize(
    "written",
    [
        "{}",
        "{}.PNG",
        "pics/{}",
        r"C:\Users\ann\pics\{}.png",
        "/home/ann/other/{}.png",
        "download/pics/{}.png",
    ],
)
@pytest.mark.parametrize(
    "source",
    [
        {"path": "set"},
        {"path": "set/list.csv", "image": "photo"},
        {"path": "set/list.csv", "root": "set/pics"},
    ],
)
def test_images_are_found_however_they_are_named(written, source):
    write_tree("pics/[11,12,13].png")
    write_lines(
        "set/list.csv", ["photo,kind", *(f"{written.format(n)},k{n}" for n in (13, 11, 12))]
    )
    data = loaded(source | {"label": "kind"})
    assert_rows_are(data, ["pics/13.png", "pics/11.png", "pics/12.png"])
    assert (data.labels.tolist(), data.summary["ignored"]) == ([2, 0, 1], 0)


def test_a_competitions_download():
    write_tree("[train,test]_images/[1,2].png", "train_masks/[1,2].png", "train_images/3.png")
    write_lines("set/train.csv", ["image_id,label", "2,a", "1,b", "3,a"])
    write_lines("set/test.csv", ["image_id", "1", "2"])
    write_lines("set/sample_submission.csv", ["image_id,label", "1,a"])
    data = loaded({"path": "set", "label": "label"})
    assert data.splits == ["train"] * 3 + ["test"] * 2
    train, test = (
        [f"{s}_images/{n}.png" for n in ns] for s, ns in (("train", "213"), ("test", "12"))
    )
    assert_rows_are(data, train + test)
    assert "sample submission: sample_submission.csv" in said(data.summary)


@pytest.mark.parametrize("written", ["{}", "/old/train/{}.png", "train/{}.png"])
def test_a_missing_file_gets_no_stand_in(written):
    write_tree("train/[1,2].png", "test/[1,3].png")
    write_lines("set/labels.csv", ["photo,label", *(f"{written.format(n)},a" for n in (1, 2, 3))])
    data = loaded({"path": "set", "image": "photo"})
    assert_rows_are(data, ["train/1.png", "train/2.png"])
    assert [row["id"] for row in data.summary["rejected"]] == [written.format(3)]
    assert "Not used: test/1.png, test/3.png" in warned(data.summary)


@pytest.mark.parametrize(
    "lines",
    [
        ["photo,split", "1.png,test", "1.png,train"],
        ["photo", "/old/test_images/1.png", "/old/train_images/1.png"],
        ["photo", "test/1.png", "train/1.png"],
    ],
)
def test_a_rows_split_tells_which_file_it_means(lines):
    write_tree("pics/[train,test]/1.png")
    data = loaded(write_lines("set/labels.csv", lines))
    assert_rows_are(data, ["pics/test/1.png", "pics/train/1.png"])
    assert data.splits == ["test", "train"]


def test_paths_that_end_in_one_file_get_none():
    write_tree("1.png")
    assert not planned(write_lines("set/t.csv", ["path", "/old/cat/1.png", "/old/dog/1.png"]))[
        "rows"
    ]


def test_numbers_name_images_only_where_that_is_clear():
    write_tree("pics/00[1,2,3,4,5,6].png")
    source = {"path": "set", "label": "label"}
    write_lines("set/t.csv", ["index,image_id,label", "1,2,a", "2,1,b"])
    assert_rows_are(loaded(source), ["pics/002.png", "pics/001.png"])
    write_lines("set/t.csv", ["id,rooms,label", "1,2,a", "2,1,b"])
    found = planned(source)
    assert ("Numbers: rooms." in found["notes"], "`image:`" in warned(found)) == (True, True)


def test_a_name_that_several_files_have_is_rejected():
    write_tree("[day,night]/1.png", "day/[2,3].png")
    write_lines("set/labels.csv", ["photo,label", "1.png,a", "2.png,a", "3.png,b"])
    (rejected,) = planned("set/labels.csv")["rejected"]
    assert "any of day/1.png, night/1.png; set the source's `root:`" in rejected["reason"]


def test_the_images_folders_give_the_splits():
    write_tree("[train,test]/[1,2].png")
    lines = [f"{split}/{n}.png,a" for split in ("test", "train") for n in (1, 2)]
    data = loaded(write_lines("set/labels.csv", ["path,label", *lines]))
    assert data.splits == ["test", "test", "train", "train"]


def test_images_that_arrive_later_are_seen(run):
    write_lines("set/t.csv", ["photo,size,label", "1,5,a", "2,7,b"])
    pipeline = tp.Pipeline(source={"path": "set", "label": "label"}, steps={"load": {}})
    assert run(pipeline)["load"].shape == (2, 2)
    write_tree("pics/[1,2].png")
    assert run(pipeline)["load"].shape == (2, 3, 224, 224)


def test_a_frame_in_memory_is_read_as_its_file_is():
    write_tree("pics/[1,2].png")
    frame = pd.DataFrame({"path": ["set/pics/2.png", "set/pics/1.png"], "label": ["a", "b"]})
    frame.to_csv("t.csv")
    saved = loaded("t.csv")
    assert (loaded(frame).version, computed(loaded(frame))) == (saved.version, [0])
    by_id = loaded({"data": frame.assign(path=[2, 1]), "image": "path", "root": "set/pics"})
    assert torch.equal(by_id["load"][:], saved["load"][:])
    Path("set").rename("gone")
    assert "Categories: path." in planned(frame)["notes"]
