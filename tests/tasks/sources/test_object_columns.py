"""The Hub's layout for detection, whose boxes may be written in any order."""

import json

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import refused
from tests.sources import jsonl, loading, ppm, put

CORNERS = [[0, 0, 5, 4], [10, 7, 15, 11]]  # on photos of 16 x 12
WRITTEN = {
    "xyxy": CORNERS,
    "xywh": [[0, 0, 5, 4], [10, 7, 5, 4]],
    "cxcywh": [[2.5, 2, 5, 4], [12.5, 9, 5, 4]],
    "shares": [[2.5 / 16, 2 / 12, 5 / 16, 4 / 12], [12.5 / 16, 9 / 12, 5 / 16, 4 / 12]],
}
FIELDS = {"image": "file_name", "objects": {"as": "objects"}}


def folder(objects, **settings):
    for n in range(len(objects)):
        put(f"set/{n}.ppm", ppm(n))
    rows = ({"file_name": f"{n}.ppm", "objects": each} for n, each in enumerate(objects))
    put("set/metadata.jsonl", jsonl(rows))
    return loading({"path": "set", "fields": FIELDS} | settings)


@pytest.mark.parametrize("order", WRITTEN)
def test_the_photos_settle_the_order(run, order):
    data = run(folder([{"bbox": WRITTEN[order], "categories": [2, 0]}] * 4))
    assert data["objects.boxes"][0].round().tolist() == CORNERS
    assert (data["objects.labels"][0].tolist(), data.classes) == ([2, 0], ["0", "1", "2"])


def test_boxes_that_fit_in_several_orders_stop_the_run(run):
    objects = [[{"bbox": [4, 4, 6, 6], "category": "owl"}]] * 3
    with refused('(?s)bbox.*boxes: "xywh".*boxes: "xyxy".*boxes: "cxcywh"'):
        run(folder(objects))
    assert run(folder(objects, boxes="xywh"))["objects.boxes"][0].tolist() == [[4, 4, 10, 10]]
    with_areas = [[objects[0][0] | {"area": 4}]] * 3
    assert run(folder(with_areas))["objects.boxes"][0].tolist() == [[4, 4, 6, 6]]


def test_broken_objects_are_rejected_and_none_are_a_row(run):
    sound = {"bbox": CORNERS, "category": ["owl", "wren"]}
    broken = [None, sound | {"category": ["owl"]}, {"bbox": [[1, 2]], "category": [0]}, "owl"]
    data = run(folder([*[sound] * 40, {"bbox": [], "category": []}, [], *broken], boxes="xyxy"))
    assert [len(boxes) for boxes in data["objects.boxes"]] == [2] * 40 + [0, 0]
    assert len(data.summary["rejected"]) == len(broken)
    with refused("`boxes` has no meaning"):
        run(loading({"path": "set", "image": "file_name", "boxes": "xyxy"}))


def test_beside_embedded_images_with_the_hubs_class_names(run):
    names = {"_type": "ClassLabel", "names": ["wren", "owl", "tit"]}
    features = {"objects": {"category": {"_type": "List", "feature": names}}}
    objects = {"bbox": WRITTEN["xywh"], "category": [1, 0]}
    columns = {"objects": [objects] * 4, "file_name": [{"bytes": ppm(n)} for n in range(4)]}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=about), "t.parquet")
    data = run(loading({"path": "t.parquet", "fields": FIELDS}))
    assert data["objects.boxes"][3].tolist() == CORNERS
    assert (data["objects.labels"][3].tolist(), data.classes) == ([1, 0], names["names"])
    fsspec.filesystem("memory").put_file("t.parquet", url := "memory://detection/t.parquet")
    assert run(loading({"path": url, "fields": FIELDS}), store="far").version == data.version
