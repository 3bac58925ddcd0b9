"""A box means what its outline, its area, its photo and the rest of its set say."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tensorprep as tp
from tests.helpers import counts, refused, said, write_lines, write_photo
from tests.media import made, write_coco, write_voc
from tests.tasks.sources.test_objects import pipeline, rejected

SIZE = 48, 40
BOXES = [[20 + n, 22 - n, 36 + n, 38 - n] for n in range(10)]  # their corners
FORMS = {
    "xywh": lambda a, b, c, d: [a, b, c - a, d - b],
    "xyxy": lambda a, b, c, d: [a, b, c, d],
    "cxcywh": lambda a, b, c, d: [(a + c) / 2, (b + d) / 2, c - a, d - b],
    "shares": lambda a, b, c, d: [a / 48, b / 40, (c - a) / 48, (d - b) / 40],
    "corner shares": lambda a, b, c, d: [a / 48, b / 40, c / 48, d / 40],
    "flipped": lambda a, b, c, d: [a, 40 - d, c - a, d - b],
    "backwards": lambda a, b, c, d: [c, b, a - c, d - b],
}
WITNESSES = {
    "outline": lambda a, b, c, d: {"segmentation": [[a, b, c, b, c, d, a, d]]},
    "area": lambda a, b, c, d: {"area": (c - a) * (d - b)},
    "photo": lambda *_: {},
}


def photos(count):
    for n in range(count):
        write_photo(f"set/{n}.png", n)


def coco(objects, size=SIZE, **options):
    photos(len(objects))
    rows = {f"{n}.png": [(2, *each)] for n, each in enumerate(objects)}
    write_coco("set/all.json", rows, size=size, **options)


def yolo(lines, **source):
    photos(len(lines))
    for n, numbers in enumerate(lines):
        write_lines(f"set/{n}.txt", [" ".join(map(str, [0, *numbers]))])
    return pipeline("yolo", **source)


def assert_boxes(data, expected):
    np.testing.assert_allclose(np.concatenate(data["objects.boxes"][:]), expected, atol=0.01)


@pytest.mark.parametrize(
    ("form", "witness", "size", "note"),
    [
        ("xyxy", "outline", None, "as two corners"),
        ("xyxy", "area", None, "as two corners"),
        ("cxcywh", "outline", SIZE, "as a centre and a size"),
        ("flipped", "outline", SIZE, "y from the bottom"),
        ("shares", "photo", SIZE, "in shares"),
        ("shares", "photo", None, "in shares"),
        ("corner shares", "area", SIZE, "as two corners, and in shares"),
        ("backwards", "outline", SIZE, "10 objects"),
    ],
)
def test_cocos_numbers_are_what_the_rest_of_the_file_says(run, form, witness, size, note):
    coco([(FORMS[form](*box), WITNESSES[witness](*box)) for box in BOXES], size)
    data = run(pipeline("coco"))
    assert_boxes(data, BOXES)
    assert note in said(data.summary)


@pytest.mark.parametrize(("size", "evidence"), [(SIZE, "run backwards, or"), (None, "run beyond")])
def test_boxes_that_only_overshoot_stop_the_run(run, size, evidence):
    coco([(box,) for box in BOXES[:4]], size)
    with refused(f'(?s){evidence}.*boxes: "xyxy"'):
        tp.plan(pipeline("coco"))
    assert_boxes(run(pipeline("coco", boxes="xyxy")), BOXES[:4])
    assert_boxes(run(pipeline("coco", boxes="xywh")), [[*box[:2], *SIZE] for box in BOXES[:4]])


def test_a_few_boxes_may_overshoot(run):
    boxes = [[0, 0, 10, 10], [-8, 5, 10, 20], [30, 30, 60, 50], [40, 2, 55, 9], [1, 1, 47, 39]]
    coco([(FORMS["xywh"](*box),) for box in boxes])
    assert_boxes(run(pipeline("coco")), np.clip(boxes, 0, SIZE * 2))


def test_sizes_in_voc_and_corners_in_yolo(run):
    photos(10)
    boxes = [[20 + n, 22 - n, 26 + n, 30 - n] for n in range(10)]
    for n, box in enumerate(boxes):
        write_voc(f"set/{n}.xml", [("cell", FORMS["xywh"](*box))])
    with refused('boxes: "xywh"'):
        tp.plan(pipeline("voc"))
    assert_boxes(run(pipeline("voc", boxes="xywh")), boxes)
    boxes = [[34 + n / 2, 30, 46, 38] for n in range(10)]
    assert_boxes(run(yolo([FORMS["corner shares"](*box) for box in boxes])), boxes)


def test_a_row_that_contradicts_itself_is_rejected_and_no_other_is_computed(run):
    objects = [(FORMS["xywh"](*box), WITNESSES["outline"](*box)) for box in BOXES]
    coco(objects)
    run(pipeline("coco"))
    objects[0] = [1, 1, 4, 4], objects[0][1]
    objects[1:4] = ([5, 5, 0, 9],), ([60, 5, 9, 9],), ([36, 38, -16, -16],)
    coco(objects)
    data = run(pipeline("coco"))
    assert rejected(data) == {
        "0.png": "in all.json, the box of a cat misses its own outline",
        "1.png": "in all.json, no box has an area, though the image is said to show something",
        "2.png": "its boxes all lie outside it",
    }
    assert (data["objects.boxes"][0].tolist(), counts(data)) == ([BOXES[0]], {"objects": 1})


@pytest.mark.parametrize("witness", ["outline", "area"])
def test_one_box_in_another_order_is_rejected(run, witness):
    coco(
        [
            (FORMS["xywh" if n else "xyxy"](*box), WITNESSES[witness](*box))
            for n, box in enumerate(BOXES)
        ]
    )
    assert [*rejected(run(pipeline("coco")))] == ["0.png"]


@pytest.mark.parametrize("outline", [[[20, 22, 16, 16]], [[1, 1, 3, 1, 3, 3]], [[0] * 8]])
def test_a_stand_in_for_an_outline_is_no_evidence(run, outline):
    coco([(FORMS["xywh"](*box), {"segmentation": outline}) for box in BOXES])
    assert_boxes(run(pipeline("coco")), BOXES)


def test_vocs_boxes_that_were_drawn_backwards(run):
    photos(10)
    for n, (left, top, right, bottom) in enumerate(BOXES):
        write_voc(f"set/{n}.xml", [("a", [right, bottom, left, top] if n < 2 else BOXES[n])])
    assert_boxes(run(pipeline("voc")), BOXES)


@pytest.mark.parametrize("corners", [5, 6, 32])
def test_yolos_polygons_of_one_length(run, corners):
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=corners == 5)
    points = 0.5 + 0.125 * np.stack([np.cos(angles), np.sin(angles)], 1)
    box = np.r_[points.min(0), points.max(0)] * (SIZE * 2)
    assert_boxes(run(yolo([points.ravel().tolist()] * 4)), [box] * 4)


def test_a_turned_box_gives_its_hull(run):
    side = 20 * math.sqrt(2) / 2
    hull = [24 - side, 20 - side, 24 + side, 20 + side]
    coco([([14, 10, 20, 20], {"attributes": {"rotation": angle}}) for angle in (45, 315, 180)])
    assert_boxes(run(pipeline("coco")), [hull, hull, [14, 10, 34, 30]])
    corners = "<bndbox><xmin>14</xmin><ymin>10</ymin><xmax>34</xmax><ymax>30</ymax></bndbox>"
    angle = "<attributes><attribute><name>rotation</name><value>45</value></attribute></attributes>"
    turned = (
        f"<robndbox><cx>24</cx><cy>20</cy><w>20</w><h>20</h><angle>{math.pi / 4}</angle></robndbox>"
    )
    for n, box in enumerate([corners + angle, turned, corners]):
        write_lines(
            f"set/{n}.xml", [f"<annotation><object><name>a</name>{box}</object></annotation>"]
        )
    assert_boxes(run(pipeline("voc")), [hull, hull, [14, 10, 34, 30]])


def turned_photos(turns):
    """Upright, each is 48 x 40 with the top left quarter in white."""
    upright = Image.new("RGB", SIZE)
    upright.paste((255, 255, 255), (0, 0, 24, 20))
    undo = {1: 0, 3: 180, 6: 90, 8: 270}
    for n, turn in enumerate(turns):
        (exif := Image.Exif())[0x0112] = turn
        upright.rotate(undo[turn], expand=True).save(made(f"set/{n}.png"), exif=exif)


def test_photos_that_are_upside_down_go_with_those_on_their_side(run):
    turned_photos([3, 1, 8])
    for n in range(3):
        write_voc(f"set/{n}.xml", [("white", [0, 0, 24, 20])])
    assert_boxes(run(pipeline("voc")), [[0, 0, 24, 20]] * 3)

    Path("set/2.png").unlink()
    with refused("(?s)EXIF orientation turns 1 photo, such as 0.png.*upright: true"):
        tp.plan(pipeline("voc"))
    stored = run(pipeline("voc", upright=False))
    assert_boxes(stored, [[24, 20, 48, 40], [0, 0, 24, 20]])
    assert counts(stored) == {"objects": 1}


@pytest.mark.parametrize("size", [(40, 48), None])
def test_boxes_that_fit_only_the_upright_photos(run, size):
    turned_photos([6, 8, 6])
    boxes = [[30, 2, 47, 9], [0, 0, 24, 20], [0, 0, 24, 20]]
    rows = {f"{n}.png": [(2, FORMS["xywh"](*box))] for n, box in enumerate(boxes)}
    write_coco("set/all.json", rows, size=size)
    assert_boxes(run(pipeline("coco")), boxes)


def test_a_mask_of_a_photo_that_is_upside_down(run):
    turned_photos([3, 6])
    (mask := Image.new("L", SIZE)).paste(1, (0, 0, 24, 20))
    for n in range(2):
        mask.save(f"set/{n}_mask.png")
    source = {"path": "set", "fields": {"image": "*.png", "mask": "*_mask.png"}}
    data = run(
        tp.Pipeline(source=source, steps={"image": {"use": "load"}, "mask": {"use": "load"}})
    )
    assert [
        (image[0] // 255).equal(mask)
        for image, mask in zip(data["image"], data["mask"], strict=True)
    ] == [True] * 2


@pytest.mark.parametrize(
    "rest",
    [
        [0.7, 0.7, 2, 0.8, 0.7, 1, 0, 0, 0, 0.75, 0.8, 2],
        [0.7, 0.7, 0.9, 0.8, 0.8, 0.4],
        [0.7, 0.7, 0.8, 0.7, -1, -1, 0.75, 0.8, 0.93],
        [0.93, 17],
    ],
    ids=["visibility", "confidences", "landmarks", "track"],
)
def test_yolos_boxes_with_more_numbers(run, rest):
    data = run(yolo([[0.75, 0.75, 0.25, 0.25 + n / 20, *rest] for n in range(3)]))
    assert_boxes(data, [[30, 25 - n, 42, 35 + n] for n in range(3)])


def test_yolos_polygons_with_a_confidence(run):
    triangle, kite = (
        [0.25, 0.25, 0.75, 0.25, 0.5, 0.75],
        [0.5, 0.25, 0.75, 0.5, 0.5, 0.75, 0.25, 0.5],
    )
    assert_boxes(run(yolo([[*triangle, 0.9], [*kite, 0.5], kite])), [[12, 10, 36, 30]] * 3)
    broken = run(yolo([kite] * 11 + [kite[1:]]))
    assert "line 1 has a number more or less" in rejected(broken)["11.png"]


def test_yolos_lines_that_fit_two_forms(run):
    lines = [[0.5, 0.5, 0.5, 0.5, 0.625, 0.375, 0.375, 0.375, 0.625, 0.625, 0.375, 0.625]] * 3
    with refused("(?s)12 numbers after the class.*keypoints: true"):
        tp.plan(yolo(lines))
    assert_boxes(run(yolo(lines, keypoints=True)), [[12, 10, 36, 30]] * 3)
    assert_boxes(run(yolo(lines, keypoints=False)), [[18, 15, 30, 25]] * 3)


def test_classes_that_repeat_stay_apart(run):
    coco([([1, 1, 9, 9],)], categories={1: "crane", 2: "crane", 3: "truck"})
    data = run(pipeline("coco"))
    assert (data.classes, data["objects.labels"][0].tolist()) == (
        ["crane", "crane (2)", "truck"],
        [1],
    )

    content = json.loads(Path("set/all.json").read_text())
    group = {"id": 0, "name": "crane", "supercategory": "none"}
    content["categories"] = [group, *[{"id": 2, "name": "crane", "supercategory": "crane"}] * 2]
    Path("set/all.json").write_text(json.dumps(content))
    assert run(pipeline("coco")).classes == ["crane"]
    content["categories"].append({"id": "2", "name": "heron"})
    Path("set/all.json").write_text(json.dumps(content))
    with refused("'crane' and 'heron' in .* both have the id 2"):
        tp.plan(pipeline("coco"))

    write_lines("set/classes.txt", ["a", "b", "a", "c"])
    assert run(yolo([[0.5] * 4])).classes == ["a", "b", "a (2)", "c"]
    write_lines("set/data.yaml", ["names: {0: a, 1: b, 1: c}"])
    with refused("two classes have one number"):
        tp.plan(pipeline("yolo"))


def test_loaders_leave_crowds_out(run):
    photos(1)
    crowd = {"iscrowd": 1, "segmentation": {"size": [40, 48], "counts": [40, 80, 1800]}}
    objects = [(2, [1, 0, 2, 40], crowd), (17, [20, 22, 16, 16], WITNESSES["outline"](*BOXES[0]))]
    write_coco("set/train.json", {"0.png": objects})
    data = run(pipeline("coco", objects={"masks": True}))
    _, (target,) = next(iter(data.loader(column="image", target="objects")))
    assert (target["boxes"].tolist(), target["labels"].tolist()) == ([BOXES[0]], [2])
    assert (len(target["masks"]), data["objects.iscrowd"][0].tolist()) == (1, [1, 0])


def test_vocs_difficult_objects(run):
    photos(1)
    write_voc("set/0.xml", [("a", [1, 1, 1, 9]), ("b", BOXES[0]), ("c", BOXES[1])])
    text = Path("set/0.xml").read_text()
    Path("set/0.xml").write_text(text.replace("<name>c", "<difficult>1</difficult><name>c"))
    assert "objects.difficult" not in run(pipeline("voc")).columns
    assert run(pipeline("voc", difficult=True))["objects.difficult"][0].tolist() == [0, 1]
