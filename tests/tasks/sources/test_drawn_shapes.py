"""LabelMe's and CVAT's own files, and the hints that name each format."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.ops import masks_to_boxes

import tensorprep as tp
from tests.helpers import counts, planned, refused, said
from tests.sources import put, write_source
from tests.tasks.sources.test_objects import CORNERS, found, photos, pipeline, rejected

FORMATS = ["coco", "yolo", "voc", "labelme", "cvat"]
RECTANGLE = ("nut", "rectangle", [[36, 10], [12, 30]])  # drawn from right to left
BOX = '<box label="cat" xtl="12.00" ytl="10.00" xbr="36.00" ybr="30.00"/>'
HOOK = np.array([[0, 0, 0, 0], [0, 1, 1, 1], [0, 1, 0, 0]], np.uint8)


def square(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side]]


def write_labelme(path, *shapes):
    """Each shape is a label, a type and points, and then perhaps a group and a mask."""
    keys = "label", "shape_type", "points", "group_id", "mask"
    content = {"shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes]}
    put(path, json.dumps(content | {"imageData": None, "imageHeight": 40, "imageWidth": 48}))


def write_cvat(path, *images, meta=""):
    """Each image is a name, its shapes, and then perhaps more attributes."""
    labels = "<label><name>dog</name></label><label><name>cat</name></label>"
    labels += "<label><name>nose</name><parent>dog</parent></label>"
    body = "".join(
        f'<image name="{name}" width="48" height="40" {"".join(more)}>{shapes}</image>'
        for name, shapes, *more in images
    )
    put(
        path,
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>'
        f"<meta><task>{meta}<labels>{labels}</labels></task></meta>{body}</annotations>",
    )


def test_labelmes_shapes(run):
    photos("a.jpg", "b.jpg", "c.jpg", "bare.jpg")
    write_labelme(
        "set/a.json",
        (*RECTANGLE, 1),
        ("nut", "rectangle", [[1, 1], [2, 2]], 1),
        ("nut", "rectangle", [[5, 5], [5, 9]]),
        ("tip", "point", [[3, 3]], 1),
        ("edge", "linestrip", square(1, 1, 9)),
        ("__ignore__", "polygon", square(1, 1, 9)),
    )
    write_labelme("set/b.json")
    write_labelme("set/c.json", ("bolt", None, square(2, 4, 6)))
    data = run(pipeline("labelme"))
    assert {name: row[1:] for name, row in found(data).items()} == {
        "a.jpg": (("nut", CORNERS), ("nut", [1, 1, 2, 2])),
        "b.jpg": (),
        "c.jpg": (("bolt", [2, 4, 8, 10]),),
    }
    assert data.classes == ["bolt", "nut"]
    assert (
        "Skipped: boxes of no area (1), 'point' annotations (1), 'linestrip' annotations (1), "
        "'__ignore__' annotations (1)." in said(data.summary)
    )
    assert "Not annotated, and not used: 1 image" in said(data.summary)
    write_labelme("set/b.json", RECTANGLE)
    assert counts(run(pipeline("labelme"))) == {"objects": 1}
    fields = {"image": "*.jpg", "objects": {"files": "*.json", "as": "objects"}}
    paired = run(pipeline(None, fields=fields))
    assert (counts(paired), rejected(paired)) == ({}, {"bare.jpg": "it has no objects"})


def test_labelmes_outlines_and_groups(run):
    photos("a.jpg")
    Image.fromarray(HOOK).save(png := io.BytesIO(), "PNG")
    hook = base64.b64encode(png.getvalue()).decode()
    write_labelme(
        "set/a.json",
        ("nut", "polygon", square(2, 2, 4), 0),
        ("bolt", "polygon", square(20, 2, 4), 0),
        ("nut", "polygon", square(10, 10, 4), 0),
        ("ring", "circle", [[24, 20], [30, 28]]),
        ("hook", "mask", [[30, 5], [33, 7]], None, hook),
        ("bolt", "mask", [[45, 38], [48, 40]], 0, hook),  # it runs beyond the photo
    )
    row = run(pipeline("labelme", objects={"masks": True}))["objects"][0]
    boxes = [[2, 2, 14, 14], [20, 2, 48, 40], [14, 10, 34, 30], [31, 6, 34, 8]]
    assert (
        row["boxes"].tolist()
        == boxes
        == np.add(masks_to_boxes(row["masks"]).numpy(), [0, 0, 1, 1]).tolist()
    )
    assert row["masks"].sum((1, 2)).tolist() == [32, 16 + 2, pytest.approx(314, abs=6), 4]
    assert np.array_equal(row["masks"][3][5:8, 30:34], HOOK)


def test_labelmes_bad_files_are_rejected():
    bad = {
        "0": ("nut", "polygon", [[1, 2], [3, float("nan")], [5, 9]]),
        "1": ("nut", "circle", [[1, 2]]),
        "2": ("nut", "mask", [[1, 1], [2, 2]], None, "bm8gUE5H"),
        "3": (" ", *RECTANGLE[1:]),
        "6": RECTANGLE,
    }
    photos(*(f"{n}.jpg" for n in range(7)))
    for name, shape in bad.items():
        write_labelme(f"set/{name}.json", shape)
    put("set/4.json", "[]")
    put("set/5.json", '{"shapes": [')
    assert [row["reason"].split(" (")[0] for row in tp.plan(pipeline("labelme"))["rejected"]] == [
        "in 0.json, a shape or the image's size is malformed",
        "in 1.json, a shape or the image's size is malformed",
        "in 2.json, a mask is no whole PNG file",
        "in 3.json, a class has no name",
        "in 4.json, the file is no LabelMe annotation",
        "in 5.json, the file is no whole JSON text",
    ]
    with refused("`boxes` has no meaning"):
        tp.plan(pipeline("labelme", boxes="xywh"))


def test_cvats_shapes(run):
    photos("images/a.jpg", "images/b.jpg", "images/frame_000001.PNG", "images/c.jpg")
    turned = BOX.replace("/>", ' rotation="90.00"/>')
    others = '<tag label="dog"/><polyline label="dog" points="1,1;9,9"/>'
    outlines = (
        '<polygon label="dog" points="2,2;6,2;6,6;2,6" group_id="3"/>'
        '<box label="dog" xtl="1" ytl="1" xbr="6" ybr="6" group_id="3"/>'
        '<ellipse label="fox" cx="24" cy="20" rx="12" ry="3" rotation="45"/>'
        '<mask label="cat" rle="5, 3, 1, 1, 2" left="30" top="5" width="4" height="3"/>'
    )
    short = '<mask label="cat" rle="5, 3" left="30" top="5" width="4" height="3"/>'
    images = ("a.jpg", BOX + turned + others), ("frame_000001", outlines), ("b.jpg", "")
    write_cvat("set/annotations.xml", *images, ("c.jpg", short), ("gone.jpg", BOX))
    data = run(pipeline("cvat"))
    assert data.classes == ["dog", "cat", "fox"]
    assert found(data)["images/a.jpg"][1:] == (("cat", CORNERS), ("cat", [14, 8, 34, 32]))
    assert "'tag' annotations (1), 'polyline' annotations (1)" in said(data.summary)
    assert rejected(data) == {
        "images/c.jpg": "in annotations.xml, a mask's runs do not fill 4 x 3 pixels",
        "images/gone.jpg": "annotations.xml names it, but there is no such image",
    }
    masked = run(pipeline("cvat", objects={"masks": True}), foreseen=False)
    row, reach = masked["objects"][1], ((12**2 + 3**2) / 2) ** 0.5
    boxes = [[1, 1, 6, 6], [24 - reach, 20 - reach, 24 + reach, 20 + reach], [31, 6, 34, 8]]
    np.testing.assert_allclose(row["boxes"], boxes, atol=0.001)
    assert (row["masks"][1][26, 30], row["masks"][1][14, 30]) == (1, 0)  # it is turned clockwise
    assert np.array_equal(row["masks"][2][5:8, 30:34], HOOK)
    assert found(run(pipeline("cvat", path="set/annotations.xml"))) == found(data)


def test_cvats_subsets_are_the_splits(run):
    photos("images/Train/1.jpg", "images/Validation/1.jpg", "images/Train/2.jpg")
    train, val = 'subset="Train"', 'subset="Validation"'
    images = ("1.jpg", BOX, train), ("1.jpg", "", val), ("2.jpg", "", train), ("2.jpg", BOX, val)
    write_cvat("set/annotations.xml", *images)
    data = run(pipeline("cvat"))
    assert found(data) == {
        "images/Train/1.jpg": ("train", ("cat", CORNERS)),
        "images/Train/2.jpg": ("train",),
        "images/Validation/1.jpg": ("val",),
    }
    assert [*rejected(data)] == ["images/Validation/2.jpg"]


def test_cvats_tasks_side_by_side_and_as_a_field(run):
    for task, subset in {"a": "Test", "b": "Train"}.items():
        photos(f"{task}/images/1.jpg")
        images = ("1.jpg", BOX * (task == "a")), ("2.jpg", BOX)
        write_cvat(f"set/{task}/annotations.xml", *images, meta=f"<subset>{subset}</subset>")
    expected = {"a/images/1.jpg": ("test", ("cat", CORNERS)), "b/images/1.jpg": ("train",)}
    assert found(run(pipeline("cvat"))) == expected
    paired = run(pipeline(None, fields={"image": "**/*.jpg", "objects": "**/*.xml"}))
    assert (found(paired), counts(paired)) == (expected, {})
    assert "annotations of no image (2)" in said(paired.summary)


def test_cocos_file_as_a_field(run):
    write_source("coco", "set")
    data = run(pipeline("coco"))
    fields = {"image": "images/*", "objects": {"files": "*.json", "as": "objects"}}
    paired = run(pipeline(None, fields=fields))
    assert (found(paired), counts(paired)) == (found(data), {})


def test_cvats_files_that_cannot_be_read():
    photos("images/frame_000000.png")
    write_cvat("set/annotations.xml")
    text = Path("set/annotations.xml").read_text()
    put("set/annotations.xml", text.replace("</meta>", f'</meta><track label="cat">{BOX}</track>'))
    with refused('tracks of a video. Export it from CVAT as "CVAT for images"'):
        tp.plan(pipeline("cvat"))
    put("set/annotations.xml", text[:-5])
    with refused("Cannot read .*annotations.xml as CVAT's XML"):
        tp.plan(pipeline("cvat"))


@pytest.mark.parametrize("kind", FORMATS)
def test_no_type_or_a_wrong_one_is_told_the_right_one(kind):
    write_source(kind, "set")
    assert f"`type: {kind}`" in said(planned("set"))
    for other in {*FORMATS} - {kind}:
        with refused(f"has no images with .*`type: {kind}`"):
            tp.plan(pipeline(other))


def test_files_that_are_all_rejected_may_be_of_another_type():
    write_source("voc", "set")
    put("set/JPEGImages/1.txt", "An owl.")
    with refused("`type: voc`"):
        tp.plan(pipeline("yolo"))
