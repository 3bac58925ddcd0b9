"""Rows with several fields: files that pair up, a table's columns, and dicts in memory."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import tensorprep as tp
from tests.helpers import command, counts, refused, said, write_lines, write_photo, write_tree

PAIRED = {"image": "**/*.png", "caption": "**/*.txt"}


def loading(source, fields, **settings):
    """A step for each field, named after it."""
    place = {"path": source} if isinstance(source, str) else {"data": source}
    steps = {name: {"use": "load"} for name in fields}
    return tp.Pipeline(source=place | {"fields": fields} | settings, steps=steps, max_rejected=0.9)


def captioned(*patterns):
    for photo in Path(write_tree(*patterns)).rglob("*.png"):
        photo.with_suffix(".txt").write_text(f"of {photo.parent.name} {photo.stem}")
    return "set"


def rejected(summary):
    return {row["id"]: row["reason"] for row in summary["rejected"]}


def test_files_pair_up_and_each_field_has_its_own_key(run):
    pipeline = loading(captioned("[train,test]/[cat,dog]/[1,2].png"), PAIRED)
    Path("set/train/dog/2.txt").unlink()
    Path("set/test/cat/1.txt").write_text(" ")
    write_lines("set/train/cat/lonely.txt", ["of nothing"])
    data = run(pipeline)
    assert rejected(data.summary) == {
        "test/cat/1.png": "its caption, test/cat/1.txt, is rejected: the text is empty",
        "train/dog/2.png": "it has no caption",
    }
    assert (data.summary["ignored"], "lonely.txt" in said(data.summary)) == (1, True)
    row = data.row("test/dog/2.png")
    assert (row["caption"], row["label"], row["split"]) == ("of dog 2", 1, "test")

    write_lines("set/test/dog/2.txt", ["a dog"])
    edited = run(pipeline)
    assert (counts(edited), edited.summary["steps"]["caption"]["reason"]) == (
        {"caption": 1},
        "1 edited row",
    )
    assert command("diff", "set")["fields"] == {"caption": ["test/dog/2.png"]}
    write_photo(Path("set/train/cat/1.png"), 5)
    assert counts(run(pipeline)) == {"image": 1}


def test_editing_another_field_moves_no_row_to_another_split(run):
    pipeline = loading(captioned("[a,b,c,d,e]/[1,2,3,4,5,6].png"), PAIRED)
    before = run(pipeline)
    for caption in Path("set").rglob("*.txt"):
        caption.write_text(f"{caption} anew")
    assert run(pipeline).splits == before.splits
    assert run(tp.Pipeline(source="set", steps={"load": {}}), name="alone").splits == before.splits


def test_the_same_captions_and_photos_in_other_pairs_are_another_version(run):
    pipeline = loading(captioned("a/[1,2].png"), PAIRED)
    before = run(pipeline)
    write_lines("set/a/1.txt", ["of a 2"])
    write_lines("set/a/2.txt", ["of a 1"])
    after = run(pipeline)
    assert (counts(after), after["caption"][:]) == ({}, ["of a 2", "of a 1"])
    assert after.version != before.version


@pytest.mark.parametrize(
    ("fields", "files"),
    [
        ({"image": "images/*.png", "caption": "texts/*.txt"}, ["images/1.png", "texts/1.txt"]),
        ({"image": "*_rgb.png", "caption": "about_*.txt"}, ["1_rgb.png", "about_1.txt"]),
        ({"image": "**/*.png", "caption": "texts/*.txt"}, ["cat/1.png", "texts/1.txt"]),
        ({"image": "*/photo.png", "caption": "*/note.txt"}, ["1/photo.png", "1/note.txt"]),
        (PAIRED, ["IMG_1.PNG", "img_1.txt"]),
    ],
)
def test_ways_to_pair(fields, files):
    write_photo(Path("set", files[0]), 0, format="PNG")
    write_lines(f"set/{files[1]}", ["words"])
    plan = tp.plan(loading("set", fields))
    assert (plan["rows"], plan["rejected"], plan["ignored"]) == (1, [], 0)


def test_any_format_as_bytes_and_arrays_of_any_length(run):
    for number in range(1, 4):
        Path("set").mkdir(exist_ok=True)
        Path(f"set/{number}.dcm").write_bytes(b"\0\xff" * number)
        np.save(f"set/{number}.npy", np.arange(2.0 * number).reshape(number, 2))
    pipeline = loading("set", {"scan": {"files": "*.dcm", "as": "bytes"}, "trace": "*.npy"})
    data = run(pipeline)
    assert data["scan"][:] == [b"\0\xff" * number for number in (1, 2, 3)]
    assert (data["trace"].shape, data["trace"][1].tolist()) == ((3, -1, 2), [[0, 1], [2, 3]])
    Path("set/2.dcm").write_bytes(b"")
    assert counts(run(pipeline)) == {"scan": 1}


def test_the_same_file_as_text_and_as_bytes(run):
    Path(write_lines("set/1.txt", [])).write_text("same")
    data = run(loading("set", {"text": "*.txt", "raw": {"files": "*.txt", "as": "bytes"}}))
    assert (data["text"][0], data["raw"][0]) == ("same", b"same")


def test_without_steps_each_field_gets_its_usual_ones():
    plan = tp.plan(tp.Pipeline(source={"path": captioned("a/1.png"), "fields": PAIRED}))
    assert [*plan["steps"]] == [
        "image",
        "image_normalise",
        "image_embed",
        "caption",
        "caption_embed",
    ]


def test_captions_that_are_not_read_are_mentioned():
    plan = tp.plan(tp.Pipeline(source=captioned("[a,b]/[1,2].png"), steps={"load": {}}))
    assert (plan["rows"], "fields:" in said(plan)) == (4, True)


def frame():
    write_tree("[1,2,3,4].png")
    return pd.DataFrame(
        {
            "file_name": [f"{number}.png" for number in (1, 2, 3, 4)],
            "comment": ["good", "so, so", "bad", None],
            "price": [1.5, 2.5, 3.5, 4.5],
            "colour": ["red", "blue", "red", "red"],
            "label": list("abab"),
        }
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_a_tables_columns(run, suffix):
    def saved():
        save = getattr(table, f"to_{suffix.replace('xlsx', 'excel')}")
        save(f"set/all.{suffix}", index=False)
        return loading(f"set/all.{suffix}", fields)

    table = frame()
    fields = {"photo": "file_name", "note": {"column": "comment"}, "numbers": {"as": "features"}}
    data = run(saved())
    assert (data.ids, data.labels.tolist()) == (["1.png", "2.png", "3.png"], [0, 1, 0])
    assert rejected(data.summary) == {"4.png": "it has no note"}
    assert (data["note"][:], data["numbers"][:, 0].tolist()) == (
        ["good", "so, so", "bad"],
        [1.5, 2.5, 3.5],
    )
    table.loc[1, "price"] = 9
    assert counts(run(saved())) == {"numbers": 1}


def test_dicts_in_memory(run):
    rows = [
        {
            "photo": Image.new("RGB", (8 + n, 8), (n, 0, 0)),
            "note": f"number {n}",
            "trace": torch.ones(n + 1),
            "blob": bytes([n]),
            "label": "xy"[n % 2],
        }
        for n in range(4)
    ]
    fields = ["photo", "note", "trace", "blob"]
    data = run(loading(rows, fields))
    assert (data.classes, data["photo"][:, 0, 0, 0].tolist()) == (["x", "y"], [0, 1, 2, 3])
    assert (data["note"][3], data["trace"][3].tolist(), data["blob"][3]) == (
        "number 3",
        [1] * 4,
        b"\3",
    )
    by_key = {key: [row[key] for row in rows] for key in rows[0]}
    assert tp.plan(loading(by_key, fields))["version"] == data.version
    rows[2]["trace"] = torch.zeros(7)
    assert counts(run(loading(rows, fields))) == {"trace": 1}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image": "**/*.png", "caption": "**/*.cap"}, "No file fits the field 'caption'"),
        ({"image": "*/1.png", "caption": "a/*.txt"}, "No file of the field 'caption'.* pairs"),
        ({"image": "**/*.png", "caption": "a/*.txt"}, "ambiguous: a/1.txt pairs with both a/1.png"),
        ({"image": "**/*.png", "other": "**/*.ply"}, "Say how to read the field 'other'"),
        ({"image": "**/*.png", "caption": "comment"}, "'caption' needs `files`"),
        ({"image": "file_name"}, "name columns, but it is not read as a table"),
        ({"im.age": "**/*.png"}, "im.age"),
    ],
)
def test_mistakes_in_a_folder(fields, message):
    captioned("[a,b]/[1,2].png")
    Path("set/a/1.ply").touch()
    with refused(message):
        tp.plan(tp.Pipeline(source={"path": "set", "fields": fields}))


@pytest.mark.parametrize(
    ("fields", "steps", "message"),
    [
        ({"note": "coment"}, None, "Did you mean 'comment'"),
        ({"note": {"column": ["comment", "colour"], "as": "text"}}, None, "several columns"),
        ({"note": {"column": "comment", "as": "array"}}, None, "a list of numbers"),
        (["comment", "price"], {"load": {"field": "prize"}}, "Did you mean 'price'"),
    ],
)
def test_mistakes_in_a_table(fields, steps, message):
    frame().to_csv("set/all.csv", index=False)
    with refused(message):
        tp.plan(tp.Pipeline(source={"path": "set/all.csv", "fields": fields}, steps=steps))


def test_fields_that_load_alike_keep_their_own_frozen_fits(run):
    def pipeline(rows):
        data = {
            "near": torch.arange(float(rows))[:, None],
            "far": torch.arange(rows)[:, None] + 99.0,
        }
        steps = {}
        for name in data:
            steps |= {name: {"use": "load"}, f"{name}_n": {"use": "normalise", "freeze": True}}
        source = {"data": data, "fields": list(data)}
        return tp.Pipeline(source=source, steps=steps, split={"train": 1})

    for rows in (3, 3, 5):
        data = run(pipeline(rows))
        assert [data.stats(name)["mean"].item() for name in ("near_n", "far_n")] == [1, 100]


def test_swapped_names_give_another_version(run):
    table = write_lines("t.csv", ["q,r", "who is it,it is me", "why not,just so"])
    steps = {"a": {"use": "load"}, "b": {"use": "load"}}
    one, other = (
        run(tp.Pipeline(source={"path": table, "fields": fields}, steps=steps))
        for fields in ({"a": "q", "b": "r"}, {"b": "q", "a": "r"})
    )
    assert one.version != other.version
    assert (one["a"][0], other["a"][0]) == ("who is it", "it is me")


@pytest.mark.parametrize("fields", [{"note": "comment"}, {"note": "comment", "price": "price"}])
def test_new_samples_have_a_field_under_its_name_or_its_columns(run, fields):
    frame = pd.DataFrame({"comment": ["too dear", "a steal"], "price": [9.5, 1.5]})
    data = run(loading(frame, fields))
    renamed = frame.rename(columns={"comment": "note"})
    for samples in (frame, renamed, frame.to_dict("records"), frame.to_dict("list")):
        assert data.transform(samples, "note") == ["too dear", "a steal"]
        if "price" in fields:
            assert data.transform(samples, "price").tolist() == [[9.5], [1.5]]
    for samples in (frame[["price"]], [{"note": "a"}, {"price": 1}], {"other": ["x"]}):
        with refused("lack the field 'note'"):
            data.transform(samples, "note")


@pytest.mark.parametrize(
    ("globs", "pairs"),
    [
        (("a/**", "b/**"), {"a/1.jpg": "b/1.txt", "a/deep/1.jpg": "b/deep/1.txt"}),
        (("a/*", "b/*.txt"), {"a/1.jpg": "b/1.jpg.txt", "a/2.jpg": "b/2.txt"}),
        (("a/*", "b/*.txt"), {"a/1.2.840.1": "b/1.2.840.1.txt", "a/1.2.840.2": "b/1.2.840.2.txt"}),
    ],
)
def test_a_last_wildcard_pairs_with_its_suffix_or_without(run, globs, pairs):
    for one, other in pairs.items():
        write_lines(f"set/{one}", [one])
        write_lines(f"set/{other}", [other])
    fields = {"one": {"files": globs[0], "as": "bytes"}, "other": globs[1]}
    steps = {"one": {"use": "load"}, "other": {"use": "load"}}
    data = run(tp.Pipeline(source={"path": "set", "fields": fields}, steps=steps))
    assert dict(zip(data.ids, data["other"], strict=True)) == pairs
