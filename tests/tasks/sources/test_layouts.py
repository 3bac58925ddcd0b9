"""Folders of images, as data sets are published."""

import json
import re
from pathlib import Path

import pytest

import tensorprep as tp
from tests.helpers import loaded, planned, refused, said, warned, write_lines, write_tree

AB = {"a": 2, "b": 2}
HALVES = {"train": 2, "test": 2}


@pytest.mark.parametrize(
    ("tree", "classes", "splits"),
    [
        (["images/[a,b]/[1,2].png"], AB, None),
        (["archive/shop v2/[a,b]/[1,2].png"], AB, None),
        (["[a,b]/images/[1,2].png"], AB, None),
        (["images_[001,002]/images/[1,2].png"], {}, None),
        (["images/[1,2].png"], {}, None),
        (["a/[1,2].png"], {"a": 2}, None),
        (["a/[1,2].png", "a/more/3.png", "a/other/4.png"], {"a": 4}, None),
        (["[images,drawings]/1.png"], {"drawings": 1, "images": 1}, None),
        (["class_[1,2]/1.png"], {"class_1": 1, "class_2": 1}, None),
        (["[mask,no_mask,with_mask]/1.png"], {"mask": 1, "no_mask": 1, "with_mask": 1}, None),
        (["[bus,train]/1.png"], {"bus": 1, "train": 1}, None),
        (["[valid,invalid]/1.png"], {"invalid": 1, "valid": 1}, None),
        (["[bullet_train,test_tube]/1.png"], {"bullet_train": 1, "test_tube": 1}, None),
        (["a/[1,2,3,4,5][1,2,3,4].png", "a/driving_test.png"], {"a": 21}, None),
        (["part[1,2]/1.png"], {"part1": 1, "part2": 1}, None),
        (["face_[images,mask]/1.png"], {"face_images": 1, "face_mask": 1}, None),
        (["[,no_]mask_images/1.png"], {"mask_images": 1, "no_mask_images": 1}, None),
        (["[,un]supervised/1.png"], {"supervised": 1, "unsupervised": 1}, None),
        (["[train,test]_[0,1]/1.png"], {"0": 2, "1": 2}, HALVES),
        (["[train,evaluation]/[a,b]/1.png"], AB, HALVES),
        (
            ["fold[1,2]/[train,test]/a/1.png", "fold1/train/b/1.png"],
            {"a": 4, "b": 1},
            {"train": 3, "test": 2},
        ),
        (["archive/[train,test]/[a,b]/1.png"], AB, HALVES),
        (["[a,b]/[train,test]/1.png"], AB, HALVES),
        (["seg_train/seg_train/[a,b]/1.png", "seg_test/seg_test/[a,b]/1.png"], AB, HALVES),
        (["[Training Set,TestData]/[a,b]/1.png"], AB, HALVES),
        (["[trainval2017,test_images]/[a,b]/1.png"], AB, HALVES),
        (["[train,test][A,B]/1.png"], AB, HALVES),
        (["[val,test]/[a,b]/1.png"], AB, {"val": 2, "test": 2}),
        (["train/[a,b]/1.png", "test/unknown/[1,2].png"], {"a": 1, "b": 1}, HALVES),
        (["train/[a,b]/1.png", "test1/test1/[1,2].png"], {"a": 1, "b": 1}, HALVES),
        (["train/[a,b]/1.png", "test/a/[x,y]/1.png"], {"a": 3, "b": 1}, HALVES),
        (["bottle/train/a/[1,2].png", "bottle/test/[a,b]/1.png"], {"a": 3, "b": 1}, HALVES),
    ],
)
def test_what_is_clear_is_read_without_a_warning(tree, classes, splits):
    found = planned(write_tree(*tree))
    assert (found["classes"], found["rejected"], found["ignored"]) == (classes, [], 0)
    assert found["splits"] == splits if splits else "Splits are drawn" in said(found)
    assert not warned(found)


@pytest.mark.parametrize(
    ("tree", "rows", "warning", "settings", "rows_then"),
    [
        (["[images,masks]/[1,2].png"], 2, "masks/1.png", {"classes": ["images", "masks"]}, 4),
        (["[a,b]/[images,masks]/[1,2].png"], 4, "a/masks/1.png", {"ignore": "masks"}, 4),
        (["[train,trainannot,test,testannot]/1.png"], 2, "masks", {"ignore": "*annot/"}, 2),
        (["[a,b]/[1,1_mask].png"], 2, "a/1_mask.png", {"ignore": ["*_mask.png"]}, 2),
        (["labeled/[a,b]/1.png", "unlabeled/1.png"], 2, "`label: none`", {"label": "none"}, 3),
        (["[train,test,extra]/a/1.png"], 2, "not used: extra", {"ignore": ["extra/**"]}, 2),
        (["train/a/[1,test_2].png", "val/a/3.png"], 3, "has them in train", {"ignore": "test*"}, 2),
        (["[cat,dog].[1,2].jpg"], 4, r'cat, dog.*"\{label\}\.\*"', {"pattern": "{label}.*"}, 4),
        (["test/[a,b]/1.png"], 2, "test/a/1.png", {"pattern": "{split}/*/*"}, 2),
    ],
)
def test_what_is_worth_knowing_is_warned_of_until_a_setting_settles_it(
    tree, rows, warning, settings, rows_then
):
    found = planned(write_tree(*tree))
    assert (found["rows"], found["rejected"]) == (rows, [])
    assert re.search(warning, warned(found))
    settled = planned({"path": "set"} | settings)
    assert (settled["rows"], warned(settled)) == (rows_then, "")


@pytest.mark.parametrize(
    ("tree", "pattern", "classes"),
    [
        ("[great_dane,pug]_[1,2].JPG", "{label}_*.jpg", {"great_dane": 2, "pug": 2}),
        ("[10,9]_[0,1]_2017.png", "{label}_*", {"9": 2, "10": 2}),
        ("x/1_[a,b]_[1,2].png", "*_{label}_?.png", AB),
        ("[day,night]/[a,b]/1.png", "{label}/*", AB),
        ("[a,b]/[day,night]/1.png", "{label}/**", AB),
        ("[ann,bob]/[a,b]/1.png", "{group}/*/*", AB),
        ("(x+)_[a,b]_[1,2].png", "(x+)_{label}_*", AB),
    ],
)
def test_a_pattern_gives_labels(tree, pattern, classes):
    found = planned({"path": write_tree(tree), "pattern": pattern})
    assert list(found["classes"].items()) == list(classes.items())


def test_a_pattern_gives_groups_and_splits():
    people = ",".join(f"p{number}" for number in range(30))
    write_tree(f"[cat,dog]_[{people}]_[1,2].png", "stray.png")
    data = loaded({"path": "set", "pattern": "{label}_{group}_*.png"})
    splits = {
        (name.split("_")[1], split) for name, split in zip(data.ids, data.splits, strict=True)
    }
    assert (len(splits), len(set(data.splits)), data.classes) == (30, 3, ["cat", "dog"])
    assert "does not fit 1 file, such as stray.png" in warned(data.summary)

    write_tree("train/[cat,dog].[1,2].jpg", "test1/1.jpg", root="pets")
    pets = loaded({"path": "pets", "pattern": "{label}.*.jpg"})
    assert (pets.labels.tolist(), pets.splits[:2]) == ([-1, 0, 0, 1, 1], ["test", "train"])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{lable}_*", "Did you mean 'label'"),
        ("{label}_{label}", "twice"),
        ("{label}-*.gif", "fits none of its files, such as a_1.png"),
    ],
)
def test_a_wrong_pattern(pattern, message):
    with refused(message):
        planned({"path": write_tree("a_1.png"), "pattern": pattern})


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_the_hubs_metadata(suffix):
    write_tree("[train,test]/images/[1,2].png")
    for split, labels in (("train", [10, 9]), ("test", [9, 9])):
        rows = [{"file_name": f"images/{n}.png", "label": c} for n, c in enumerate(labels, 1)]
        lines = ["File_Name;label", *(f"{row['file_name']};{row['label']}" for row in rows)]
        write_lines(
            f"set/{split}/metadata.{suffix}", lines if suffix == "csv" else map(json.dumps, rows)
        )
    data = loaded("set")
    assert (data.classes, data.labels.tolist()) == (["9", "10"], [0, 0, 1, 0])
    assert (data.summary["ignored"], warned(data.summary)) == (0, "")
    named = loaded({"path": "set", "label": "label"})
    assert {name: named.row(name)["label"] for name in data.ids} == dict(
        zip(data.ids, data.labels, strict=True)
    )


@pytest.mark.parametrize("line", ["{}/{}", "./images/{}/{}.png 7", "{1}"])
def test_lists_of_each_splits_files(line):
    write_tree("images/a/[1,2,3].png", "images/b/4.png")
    for split, names in {"train": ["a1", "b4"], "trainval": ["a1", "a2"], "val": ["a2"]}.items():
        write_lines(f"set/meta/{split}.txt", (line.format(*name) for name in names))
    found = planned("set")
    assert (found["splits"], found["classes"]) == ({"train": 2, "val": 1}, {"a": 2, "b": 1})
    assert "In no split's list, and not used: 1 file, such as images/a/3.png" in warned(found)
    write_lines("set/meta/test.txt", [line.format("a", 1)])
    (rejected,) = planned("set")["rejected"]
    assert (rejected["id"], "another split's list" in rejected["reason"]) == (
        "images/a/1.png",
        True,
    )


def test_lists_of_the_held_out_files_alone():
    write_tree("[a,b]/[1,2,3].png")
    write_lines("set/testing_list.txt", ["a/1.png", "b/1.png"])
    write_lines("set/validation_list.txt", ["a/2.png"])
    found = planned("set")
    assert (found["splits"], warned(found)) == ({"train": 3, "val": 1, "test": 2}, "")


def test_metadata_for_the_split_that_has_no_class_folders():
    write_tree("train/[a,b]/1.png", "test/1.png")
    write_lines("set/test/metadata.csv", ["file_name,label", "1.png,b"])
    assert planned("set")["classes"] == {"a": 1, "b": 2}


def test_tiny_imagenet():
    write_tree("train/[n01,n02]/images/1.JPEG", "val/images/val_[0,1].JPEG", "test/images/2.JPEG")
    write_lines("set/val/val_annotations.txt", ["val_0.JPEG\tn02\t0\t9", "val_1.JPEG\tn01\t0\t9"])
    data = loaded("set")
    assert (data.classes, data.labels.tolist()) == (["n01", "n02"], [-1, 0, 1, 1, 0])


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("labels.csv", "--label"),
        ("metadata.jsonl", "--label"),
        ("meta/test.txt", "`type: table`"),
        ("imagelabels.mat", "`type: table`"),
        ("y.npy", "`type: arrays`"),
    ],
)
def test_data_beside_the_images_is_warned_of(name, remedy):
    write_tree("[1,2,3].png")
    write_lines(f"set/{name}", ['{"text": "a caption"}'])
    write_lines("set/README.md", ["About"])
    warning = warned(planned("set"))
    assert (warning.startswith(f"Not used: {name}."), remedy in warning) == (True, True)
    assert not warned(planned({"path": "set", "ignore": [name]}))


def test_val_is_drawn_from_train_and_never_moves():
    def splits(source, **settings):
        data = tp.run(
            tp.Pipeline(source=source, steps={"load": {"size": 4}}, **settings), quiet=True
        )
        return dict(zip(data.ids, data.splits, strict=True)), warned(data.summary)

    numbers = ",".join(map(str, range(100)))
    own, _ = splits(write_tree(f"train/a/[{numbers}].png", "test/a/[1,2,3].png"))
    drawn, warnings = splits("set", split={"val_from_train": 0.2})
    assert {own[name] for name in own if own[name] != drawn[name]} == {"train"}
    assert (10 < list(drawn.values()).count("val") < 30, warnings) == (True, "")
    write_tree(f"train/b/[{numbers}].png")
    assert drawn.items() < splits("set", split={"val_from_train": 0.2})[0].items()
    assert set(planned("set/train", split={"val_from_train": 0.2})["splits"]) == {"train", "val"}
    assert "`val_from_train` adds" in warned(planned("set", split={"val": 0.2}))
    write_tree("val/a/1.png")
    assert "`split:` is not used" in warned(planned("set", split={"val_from_train": 0.2}))
    with refused("not both"):
        planned("set", split={"val": 0.1, "val_from_train": 0.2})


def test_held_out_rows_that_stand_alone_are_warned_of():
    write_tree("test/[a,b]/1.png")
    Path("test.csv").write_text("x\n1\n2\n")
    for source in ("set/test", "test.csv"):
        assert "is named like held-out data" in warned(planned(source))
