import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import tensorprep as tp
from tensorprep.storage.keys import text_keys
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.split_spec import SplitSpec
from tensorprep.tasks.sources.base.splitting import arrange
from tests.helpers import command, planned, refused, said, write_lines, write_photos, write_tree


def splits_of(labels, groups=None, own=None, **split):
    ids, labels = [*map(str, range(len(labels)))], np.array(labels)
    classes = [*map(str, range(labels.shape[1] if labels.ndim > 1 else labels.max() + 1))]
    scan = Scan("text", ids, text_keys(ids), SimpleNamespace, labels, classes, own)
    scan.groups = groups and text_keys(map(str, groups))
    return arrange(scan, None, SplitSpec(**{"stratify": True} | split)).splits


def test_a_class_left_out_is_told_and_stratify_mends_it(tmp_path):
    photos = write_photos(tmp_path / "photos", 30, classes="abcde")
    assert re.search(
        "A split lacks classes: .* has no row of .* `stratify: true`", said(planned(photos))
    )
    summary = planned(photos, split={"stratify": True})
    assert (summary["splits"], summary["warnings"]) == ({"train": 20, "val": 5, "test": 5}, [])
    with refused("`stratify` needs class labels"):
        planned(np.eye(9), split={"stratify": True})


@pytest.mark.parametrize(
    ("rows", "counts"),
    [(1, [1, 0, 0]), (2, [1, 1, 0]), (3, [1, 1, 1]), (18, [14, 2, 2]), (1000, [800, 100, 100])],
)
def test_each_class_has_its_share(rows, counts):
    splits = splits_of([0, 1] * rows)
    assert [np.bincount(splits[at::2], minlength=3).tolist() for at in (0, 1)] == [counts] * 2


def test_a_new_row_moves_at_most_one_at_each_cut_of_its_class():
    labels = np.random.default_rng(0).integers(0, 3, 200)
    for count in range(10, 200):
        old, new = splits_of(labels[:count]), splits_of(labels[: count + 1])[:-1]
        assert (old != new).sum() <= 2
        assert set(labels[:count][old != new]) <= {labels[count]}


def test_it_moves_only_the_rows_that_the_shares_call_for():
    drawn, dealt = splits_of([0] * 1000, stratify=False), splits_of([0] * 1000)
    off = abs((drawn == 0).sum() - 800) + abs((drawn == 2).sum() - 100)
    assert (drawn != dealt).sum() == off


def test_groups_several_labels_and_val_from_train():
    speakers = np.arange(100) // 10
    splits = splits_of(np.arange(100) % 5, speakers.tolist())
    assert Counter(dict(zip(speakers, splits, strict=True)).values()) == {0: 8, 1: 1, 2: 1}
    assert len({*zip(speakers, splits, strict=True)}) == 10
    marks = np.array([[1, n < 3] for n in range(50)], np.float32)
    assert sorted(splits_of(marks)[:3]) == [0, 1, 2]
    own = np.repeat(np.array([0, 2], np.uint8), [40, 10])
    splits = splits_of([0] * 30 + [1] * 20, own=own, val_from_train=0.1)
    assert [np.bincount(part).tolist() for part in np.split(splits, [30, 40])] == [
        [27, 3],
        [9, 1],
        [0, 0, 10],
    ]
    assert set(splits_of([0] * 9, train=0.9, test=0.1)) == {0, 2}


def test_folders_as_groups_in_splits_and_folds(run):
    root = write_tree("[cat,dog]/[a,b,c,d,e,f]/[1,2,3].png")
    source = {"path": root, "pattern": "{label}/{group}/*"}
    data = run(tp.Pipeline(source=source, steps={"load": {"size": 8}}, split={"stratify": True}))
    for view in (data, *tp.open("set").folds(4)):
        pairs = {
            (name.split("/")[1], split) for name, split in zip(view.ids, view.splits, strict=True)
        }
        assert len(pairs) == len(dict(pairs)) == len(view) / 6
    with refused(re.escape('pattern: "{label}/{group}/*"')):
        planned({"path": root, "group": "folder"})


def test_comments_in_a_file_of_exclusions(run):
    root = write_tree("a/[1,2,3,4 #5,6].png", "[#b]/1.png")
    lines = [
        "# blurred",
        "a/1.png  # too dark",
        "a/2.png\t#copy",
        "a/4 #5.png # odd",
        "#b/1.png",
        "#a/3.png",
    ]
    pipeline = tp.Pipeline(source=root, steps={"load": {}}, exclude=write_lines("out.txt", lines))
    data = run(pipeline)
    assert (data.ids, "does not have" in said(data.summary)) == (["a/3.png", "a/6.png"], False)
    excluded = command("show", "set")["settings"]["exclude"]
    assert excluded == ["#b/1.png", "a/1.png", "a/2.png", "a/4 #5.png"]
    write_lines("out.txt", ["a/1.png#0"])
    assert "a/1.png#0 is a child of one" in said(tp.plan(pipeline))
    for near in ("set/a/3.png", "3.png", "A\\3.PNG"):
        write_lines("out.txt", [near])
        assert "is no row's id. Write a/3.png" in said(tp.plan(pipeline))
    write_lines("out.txt", ["#b/3.png", "c/3.png"])
    assert tp.plan(pipeline)["warnings"][0].endswith("does not have: c/3.png.")
    assert "would fail" not in said(tp.plan(pipeline))
