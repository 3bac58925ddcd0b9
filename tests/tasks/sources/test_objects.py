import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_masks
from torchvision.ops import masks_to_boxes

import tensorprep as tp
from tensorprep.tasks.codecs.objects.outlines import mask_of
from tests.helpers import (
    artifacts,
    command,
    counts,
    gc,
    planned,
    refused,
    said,
    verify,
    write_lines,
    write_photo,
)
from tests.media import made, write_coco, write_voc

BOX = [12, 10, 24, 20]  # as COCO has it, in a photo of 48 x 40
CORNERS = [12, 10, 36, 30]
SQUARE = {"segmentation": [[12, 10, 36, 10, 36, 30, 12, 30]]}
LINE = "0.5 0.5 0.5 0.5"


def pipeline(kind, image=None, objects=None, steps=None, **source):
    own = {"image": {"use": "load", **(image or {})}, "objects": {"use": "load", **(objects or {})}}
    source = {"path": "set", "type": kind} | source
    return tp.Pipeline(source=source, steps=own | (steps or {}), name="set", max_rejected=0.9)


def photos(*names):
    for seed, name in enumerate(names):
        write_photo(f"set/{name}", seed)


def found(data):
    """Each row's split, and its objects."""
    rows = zip(data.ids, data.splits, data["objects.labels"], data["objects.boxes"], strict=True)
    return {
        name: (
            split,
            *((data.classes[n], box) for n, box in zip(labels, boxes.tolist(), strict=True)),
        )
        for name, split, labels, boxes in rows
    }


def rejected(data):
    return {row["id"]: row["reason"] for row in data.summary["rejected"]}


@pytest.mark.filterwarnings("ignore:__array__")
def test_outlines_equal_pycocotools():
    draws = np.random.default_rng(0)
    for case in range(400):
        width, height = draws.integers(1, 40, 2).tolist()
        polygons = [
            draws.uniform(-9, 49, 2 * draws.integers(3, 9)).round(case % 3).tolist() for _ in "ab"
        ]
        runs = coco_masks.merge(coco_masks.frPyObjects(polygons, height, width))
        expected = coco_masks.decode(runs)
        assert np.array_equal(mask_of(polygons, width, height), expected)
        packed = {"size": [height, width], "counts": runs["counts"].decode()}
        assert np.array_equal(mask_of(packed, width, height), expected)


def test_coco(run):
    photos("train2017/a.jpg", "train2017/b.jpg", "train2017/extra.jpg", "val2017/a.jpg")
    crowd = {"iscrowd": 1, "segmentation": {"size": [40, 48], "counts": [40, 80, 1800]}}
    objects = [(17, BOX, SQUARE), (2, [1, 0, 2, 40], crowd), (2, [5, 5, 0, 9])]
    write_coco("set/annotations/instances_train2017.json", {"a.jpg": objects, "b.jpg": []})
    write_coco("set/annotations/instances_val2017.json", {"a.jpg": objects[:1], "b.jpg": []})
    write_coco("set/annotations/person_keypoints_val2017.json", {"a.jpg": objects})
    data = run(pipeline("coco", objects={"masks": True}))
    assert found(data) == {
        "train2017/a.jpg": ("train", ("dog", CORNERS), ("cat", [1, 0, 3, 40])),
        "train2017/b.jpg": ("train",),
        "val2017/a.jpg": ("val", ("dog", CORNERS)),
    }
    assert masks_to_boxes(data["objects.masks"][0]).tolist() == [[12, 10, 35, 29], [1, 0, 2, 39]]
    assert (data["objects.iscrowd"][0].tolist(), data["objects.masks"][1].shape) == (
        [0, 1],
        (0, 40, 48),
    )
    assert [*rejected(data)] == ["val2017/b.jpg"]  # and not train2017's in its place
    assert "Boxes of no area are dropped: 1, in train2017/a.jpg" in said(data.summary)
    assert "Not annotated, and not used: 1 image" in said(data.summary)
    assert len(run(pipeline("coco", objects={"crowds": False}))["objects.boxes"][0]) == 1
    alone = run(pipeline("coco", path="set/annotations/instances_val2017.json"))
    assert found(alone) == {"val2017/a.jpg": ("val", ("dog", CORNERS))}


@pytest.mark.slow
def test_each_image_has_a_key_of_its_own(run):
    def sizes(objects):
        return torch.tensor([len(labels) and int(labels[0]) for labels in objects["labels"]])

    photos(*(rows := {f"{n}.png": [(17, BOX)] for n in range(4)}))
    own = pipeline("coco", steps={"first": {"use": sizes}})
    write_coco("set/all.json", rows)
    assert run(own)["first"][:].tolist() == [1] * 4
    write_coco("set/all.json", dict(reversed(rows.items())) | {"2.png": [(17, [1, 2, 3, 4])]})
    assert counts(run(own)) == {"objects": 1, "first": 1}
    assert command("diff", "set")["fields"] == {"objects": ["2.png"]}

    write_coco("set/all.json", rows, {1: "ant", 2: "cat", 17: "dog"})
    data = run(own)
    assert counts(data) == {"first": 4}  # it was given the numbers
    assert (data["first"][0], data["objects.labels"][0].tolist()) == (2, [2])
    stored = torch.load(max(artifacts("load"), key=lambda p: p.stat().st_mtime), weights_only=True)
    assert bytes(stored["outputs"]["labels"]["utf8"]) == b"dog"
    gc()
    assert verify()["ok"] and found(tp.open("set")) == found(data)
    new = data.transform(
        [{"image": "set/0.png", "objects": {"boxes": [CORNERS], "labels": ["cat"]}}]
    )
    assert new.tolist() == [1]
    packed = pipeline("coco", path=shutil.make_archive("packed", "gztar", "set"))
    assert tp.plan(packed)["version"] == run(pipeline("coco")).version


def test_roboflows_coco(run):
    photos("train/1.jpg", "train/2.jpg", "valid/1.jpg", "test/1.JPG")
    write_coco("set/train/_annotations.coco.json", {"1.jpg": [(2, BOX)], "2.jpg": [(5, BOX)]})
    write_coco("set/valid/_annotations.coco.json", {"C:\\work\\1.jpg": [(17, BOX)]})
    write_coco("set/test/_annotations.coco.json", {"1.jpg": [("2", ["12", "10", "24", "20"])]})
    data = run(pipeline("coco"))
    assert found(data) == {
        "test/1.JPG": ("test", ("cat", CORNERS)),
        "train/1.jpg": ("train", ("cat", CORNERS)),
        "valid/1.jpg": ("val", ("dog", CORNERS)),
    }
    assert "the category_id 5 is none of the categories" in rejected(data)["train/2.jpg"]
    Path("set/test/_annotations.coco.json").write_text('{"images": [{"id": 1')
    with refused("test/_annotations.coco.json is not valid JSON"):
        tp.plan(pipeline("coco"))


YOLO_LAYOUTS = {
    "ultralytics": (
        "images/{}/1.jpg",
        "labels/{}/1.txt",
        {"data.yaml": ["names:", "  0: no", "  3: dog"]},
    ),
    "roboflow": ("{}/images/1.jpg", "{}/labels/1.txt", {"data.yaml": ["names: ['no', b, c, dog]"]}),
    "beside": ("{}/1.jpg", "{}/1.txt", {"train/_darknet.labels": ["no", "b", "c", "dog", ""]}),
}


@pytest.mark.parametrize("layout", YOLO_LAYOUTS)
def test_yolo(run, layout):
    image, label, files = YOLO_LAYOUTS[layout]
    photos(
        train := image.format("train"), val := image.format("valid"), bare := val.replace("1", "2")
    )
    write_lines(f"set/{label.format('train')}", [f"3 {LINE}", "", "0\t0,5\t0,5\t0,5\t0,5\t0,9"])
    write_lines(f"set/{label.format('valid')}", ["3 0.25 0.25 0.75 0.25 0.5 0.75"])
    for name, lines in files.items():
        write_lines(f"set/{name}", lines)
    assert found(run(pipeline("yolo"))) == {
        train: ("train", ("dog", CORNERS), ("no", CORNERS)),
        val: ("val", ("dog", CORNERS)),
        bare: ("val",),
    }
    assert "`type: yolo`" in said(planned("set"))
    masked = run(pipeline("yolo", objects={"masks": True}), foreseen=False)
    assert masked["objects.masks"][0].sum() == pytest.approx(24 * 20 / 2, abs=8)
    assert "has no outline" in rejected(masked)[train]


def test_darknet_with_lists_and_bad_lines(run):
    lines = {
        "a": f"1 {LINE}",
        "b": f"0 {LINE}",
        "c": "1 24 20 24 20",
        "d": f"2 {LINE}",
        "e": "cat 1",
    }
    photos(*(f"obj/{name}.jpg" for name in lines))
    for name, line in lines.items():
        write_lines(f"set/obj/{name}.txt", [line])
    write_lines("set/train.txt", [f"data/obj/{name}.jpg" for name in "acde"])
    write_lines("set/test.txt", ["/home/someone/darknet/data/obj/b.jpg"])
    assert run(pipeline("yolo")).classes == ["0", "1", "2"]
    write_lines("set/obj.names", ["cat", "dog"])
    data = run(pipeline("yolo"))
    assert found(data) == {
        "obj/a.jpg": ("train", ("dog", CORNERS)),
        "obj/b.jpg": ("test", ("cat", CORNERS)),
    }
    assert [*rejected(data).values()] == [
        "in obj/c.txt, line 1 does not give its places as shares from 0 to 1",
        "in obj/d.txt, line 1 has the class 2, which has no name",
        "in obj/e.txt, line 1 is not all numbers",
    ]
    write_lines("set/obj.names", ["dog", "cat"])
    assert found(run(pipeline("yolo")))["obj/a.jpg"][1][0] == "cat"


def test_voc(run):
    photos(*(f"JPEGImages/{name}.jpg" for name in "abcd"))
    write_voc("set/Annotations/a.xml", [("red cell", CORNERS), ("platelet", [5, 5, 5, 9])])
    write_voc("set/Annotations/b.xml", [("Z", CORNERS)], (0, 0))
    write_voc("set/Annotations/c.xml", [("Z", CORNERS)], (96, 80))
    write_lines("set/Annotations/d.xml", ["<annotation><size>"])
    for name, lines in {"trainval": "abcd", "train": "acd", "val": "b"}.items():
        write_lines(f"set/ImageSets/Main/{name}.txt", lines)
    write_lines("set/ImageSets/Layout/train.txt", "b")
    data = run(pipeline("voc"), foreseen=False)
    assert found(data) == {
        "JPEGImages/a.jpg": ("train", ("red cell", CORNERS)),
        "JPEGImages/b.jpg": ("val", ("Z", CORNERS)),
    }
    assert "for 96 x 80 pixels, but the image has 48 x 40" in rejected(data)["JPEGImages/c.jpg"]
    assert "in Annotations/d.xml, the file is no whole XML" in rejected(data)["JPEGImages/d.jpg"]
    assert "`type: voc`" in said(planned({"path": "set", "ignore": "Layout"}))
    assert run(pipeline("voc", classes=["x", "red cell", "Z"]))["objects.labels"][0].tolist() == [1]
    fields = {"image": "JPEGImages/*.jpg", "objects": "Annotations/*.xml"}
    paired = run(pipeline(None, fields=fields, ignore="ImageSets"))
    assert (counts(paired), paired.classes) == ({}, ["Z", "red cell"])


def test_an_image_in_two_splits_lists_is_rejected():
    photos("a.jpg", "b.jpg", "c.jpg")
    write_coco("set/result.json", {f"{name}.jpg": [(2, BOX)] for name in "abc"})
    write_lines("set/train.txt", "ab")
    write_lines("set/test.txt", "bc")
    plan = planned({"path": "set", "type": "coco"})
    assert (plan["splits"], plan["rejected"][0]["id"]) == ({"train": 1, "test": 1}, "b.jpg")


def test_without_a_type():
    photos("a.jpg")
    write_coco("set/result.json", {"a.jpg": [(2, BOX)]})
    assert "`type: coco`" in said(planned("set"))
    with refused("no images with Pascal VOC's"):
        tp.plan("set", type="voc")
    path = command("init", "set", "--type", "coco")["path"]
    data = tp.run("set", type="coco", quiet=True)
    assert command("run", path)["version"] == data.version
    (image,), (target,) = next(iter(data.loader()))
    assert (image.shape, target["labels"].tolist()) == ((3, 40, 48), [1])


def write_white_boxes(size=(48, 40)):
    """Each photo has its object in white, and another orientation."""
    pixels = np.zeros((40, 48, 3), np.uint8)
    pixels[4:20, 12:28] = 255
    for turn in range(1, 9):
        (exif := Image.Exif())[0x0112] = turn
        Image.fromarray(pixels).save(made(f"set/train/{turn}.png"), exif=exif)
    outline = {"segmentation": [[12, 4, 28, 4, 28, 20, 12, 20]]}
    corner = (2, [0, 0, 1, 1], {"segmentation": [[0, 0, 1, 0, 1, 1]]})
    rows = {f"{turn}.png": [corner, (17, [12, 4, 16, 16], outline)] for turn in range(1, 9)}
    write_coco("set/train/all.json", rows, size=size)


def assert_on_the_white(image, objects):
    white = image[0] > image.max() / 2
    shown = masks_to_boxes(white[None])[0] + torch.tensor([0, 0, 1, 1])
    torch.testing.assert_close(objects["boxes"][-1], shown, atol=1, rtol=0)
    assert (objects["masks"][-1] != white).sum() < 0.15 * white.sum()


@pytest.mark.parametrize(
    "image", [{}, {"size": 60, "crop": 0.7}, {"size": [32, 64], "squash": True}], ids=str
)
def test_objects_follow_their_images_turn_resize_and_crop(run, image):
    write_white_boxes()
    data = run(pipeline("coco", image, {"masks": True}))
    for row in range(8):
        assert_on_the_white(data["image"][row], data["objects"][row])
        assert data["objects.labels"][row].tolist() == ([1] if "crop" in image else [0, 1])
    assert ("were left out of 8 rows" in said(data.summary)) == ("crop" in image)


def test_a_stated_size_tells_annotations_of_the_upright_image(run):
    write_white_boxes(size=None)
    content = json.loads(Path("set/train/all.json").read_text())
    content["images"][5] |= {"width": 40, "height": 48}
    Path("set/train/all.json").write_text(json.dumps(content))
    assert run(pipeline("coco"))["objects.boxes"][5][1].tolist() == [12, 4, 28, 20]


@pytest.mark.slow
def test_augmented_batches_as_detection_models_take_them(run):
    @tp.step(expand=True)
    def crops(image, objects):
        for box, label in zip(objects["boxes"].int(), objects["labels"], strict=True):
            yield image[:, box[1] : box[3], box[0] : box[2]], label

    write_white_boxes()
    transforms = ["RandomHorizontalFlip", {"CenterCrop": 34}, {"RandomShortestSize": [30, 50]}]
    augment = {"input": ["image", "objects"], "transforms": transforms, "epochs": 2}
    steps = {"crops": {"use": crops, "input": ["image", "objects"]}, "augment": augment}
    data = run(pipeline("coco", None, {"masks": True}, steps))
    assert next(iter(data.loader(None, "crops")))[1].tolist() == [0, 1] * 8
    for options in ({}, {"num_workers": 1}, {"transform": torch.clone}, {"device": "cpu"}):
        loader = data.loader("train", "augment.image", target="augment.objects", **options)
        for images, targets in (*loader, *loader):
            assert (type(images), images[0].dtype, len(images)) == (list, torch.float32, 8)
            for image, target in zip(images, targets, strict=True):
                assert_on_the_white(image, target)
                assert (target["labels"].tolist(), len(target["iscrowd"])) == ([2], 1)
    assert data["augment.objects"][0]["labels"].tolist() == [1]


def test_boxes_that_would_not_fit_are_refused():
    write_white_boxes()
    steps = {"large": {"use": "load", "size": 96, "squash": True}}
    steps["augment"] = {"input": ["large", "objects"], "transforms": "RandomHorizontalFlip"}
    with refused("'objects' does not fit 'large'"):
        tp.plan(pipeline("coco", None, {"follows": "image"}, steps))

    np.save(made("set/1.npy"), np.zeros((40, 48, 3), np.uint8))
    write_lines("set/1.txt", [f"0 {LINE}"])
    with refused("Save them channels first"):
        tp.plan(
            pipeline(
                None, fields={"image": "*.npy", "objects": {"files": "*.txt", "as": "objects"}}
            )
        )


def test_annotations_stay_with_their_own_split():
    photos("images/train/0.png")
    write_lines("set/labels/val/0.txt", [f"0 {LINE}"])
    with refused("no images with YOLO's"):
        tp.plan(pipeline("yolo"))
    write_coco("set/instances_val.json", {"val/0.png": [(2, BOX)]})
    assert [row["id"] for row in tp.plan(pipeline("coco"))["rejected"]] == ["val/0.png"]


def test_an_image_whose_labels_went_astray_is_not_taken_for_empty():
    photos(*(f"images/{n}.png" for n in range(5)))
    for name in ("0.txt", "1.png.txt", "later/2.txt"):
        write_lines(f"set/labels/{name}", [f"0 {LINE}"])
    Path("set/labels/3.txt").symlink_to("gone")
    summary = tp.plan(pipeline("yolo"))
    doubted = [row["id"] for row in summary["rejected"] if "may have its objects" in row["reason"]]
    assert doubted == [f"images/{n}.png" for n in (1, 2, 3)]


def test_a_yaml_file_or_the_labels_alone_as_the_source(run):
    photos("images/a/1.jpg")
    write_lines("set/labels/a/1.txt", [f"0 {LINE}"])
    write_lines("set/data.yaml", ["val: ../images/a", "names: [cat]"])
    write_lines("set/other.yaml", ["names: [dog]"])
    with refused("name different classes"):
        tp.plan(pipeline("yolo"))
    by_file = run(pipeline("yolo", path="set/data.yaml"))
    assert found(by_file) == {"images/a/1.jpg": ("val", ("cat", CORNERS))}
    apart = run(pipeline("yolo", path="set/labels", root="set/images", classes=["cat"]))
    assert (apart.ids, counts(apart)) == (["a/1.jpg"], {})
    Path("empty").mkdir()
    with refused("holds no data"):
        tp.plan(pipeline("table", path="empty", root="set"))
