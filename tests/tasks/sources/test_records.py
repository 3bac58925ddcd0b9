"""Nested columns: whole as records, and in part by dotted names."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

import tensorprep as tp
from tensorprep.storage.index.database import Index
from tensorprep.tasks.sources.registry import AnySourceSpec
from tensorprep.tasks.sources.scanning import scan_source
from tests.helpers import artifacts, command, computed, loaded, page_rows, planned, refused
from tests.sources import jsonl, loading, ppm, put

UNEVEN = [
    {"n": 1, "tags": []},
    {"n": 1.0, "more": {"deep": [None, True, 2**70]}},
    [{"role": "user", "content": " café \ud83d"}, "word"],
    {"n": "1", "N": None},
    [[1], [2, 3]],
]
DOCS = [
    {"doc": {"Body": f" Page {n}", "a.b": n}, "meta": {"kind": "xy"[n % 2], "ids": [f"r{n}", "z"]}}
    for n in range(6)
]
WRITERS = {
    "t.jsonl": lambda rows: put("t.jsonl", jsonl(rows)),
    "t.json": lambda rows: put("t.json", json.dumps(rows, indent=2)),
    "t.parquet": lambda rows: pq.write_table(pa.Table.from_pylist(rows), "t.parquet"),
    "t.arrow": lambda rows: pyarrow.feather.write_feather(pa.Table.from_pylist(rows), "t.arrow"),
    "dicts": lambda rows: rows,
    "frame": pd.DataFrame,
    "arrow": pa.Table.from_pylist,
}


def saved(form, rows, **settings):
    data = WRITERS[form](rows)
    return ({"path": form} if data is None else {"data": data}) | settings


def same(one, other):
    """Python takes 1, 1.0 and True for equal."""
    return json.dumps(one) == json.dumps(other)


@pytest.mark.parametrize("form", ["t.jsonl", "t.json", "dicts", "frame"])
def test_each_record_stays_as_it_was_whatever_the_others_hold(run, form):
    def pipeline(records):
        return loading(saved(form, [{"x": record} for record in records], fields=["x"]))

    assert same(run(pipeline(UNEVEN[:1]))["x"][:], UNEVEN[:1])
    data = run(pipeline([*UNEVEN, None]))
    assert same(data["x"][:], UNEVEN)
    assert computed(data) == [len(UNEVEN) - 1]
    assert [each["reason"] for each in data.summary["rejected"]] == ["it has no x"]
    assert all(torch.load(path, weights_only=True) for path in artifacts("load"))


def test_a_record_does_not_depend_on_its_file():
    parts = [[1, 2.5], ["word", {"a": 1}], [{"b": [2]}]]
    for at, records in enumerate(parts):
        put(f"set/{at}.jsonl", jsonl({"x": record} for record in records))
    assert same(loaded({"path": "set", "fields": ["x"]})["load"][:], [r for p in parts for r in p])


def test_uneven_lists_after_an_array_ask_for_a_record():
    with refused("as: record"):
        planned({"data": [{"x": [1, 2]}, {"x": [[1], [2, 3]]}], "fields": ["x"]})


@pytest.mark.parametrize("form", WRITERS)
def test_all_formats_give_the_same_records(form):
    data = loaded(saved(form, DOCS, fields=["doc"]))
    assert same(data["load"][:], [row["doc"] for row in DOCS])
    assert data.version == loaded(saved("t.jsonl", DOCS, fields=["doc"])).version


@pytest.mark.parametrize("form", WRITERS)
def test_dotted_names_reach_into_records(run, form):
    roles = {"label": "meta.kind", "id": "meta.ids.0", "group": "meta.ids.-1"}
    data = loaded(saved(form, DOCS, text="doc.body", **roles))
    assert data["load"][:] == [f" Page {n}" for n in range(6)]
    assert (data.ids[1], data.classes, len({*data.splits})) == ("r1", ["x", "y"], 1)
    fields = {"ids": "meta.ids", "number": "doc.a.b", "text": "doc.Body"}
    data = run(loading(saved(form, DOCS, fields=fields)))
    assert (data["ids"][2], data["number"][2].tolist()) == (["r2", "z"], [2])
    assert data.transform(DOCS[:1], "text") == [" Page 0"]
    assert data.transform(DOCS[3:4], "number").tolist() == [[3]]


@pytest.mark.parametrize("form", WRITERS)
def test_a_title_with_a_dot_wins(form):
    rows = [{"a": {"b": "inner"}, "a.b": f"outer {n}"} for n in range(3)]
    assert loaded(saved(form, rows, text="a.b"))["load"][0] == "outer 0"


def test_a_record_that_gives_the_label_is_no_feature():
    rows = [{"x": n / 2, "about": {"y": n % 2}, "v": [n % 2, n]} for n in range(6)]
    source = saved("t.jsonl", rows, label="v.0", columns={"about.y": "category"})
    assert planned(source)["notes"][:2] == ["Numbers: x.", "Categories: about.y."]


def test_maps_and_cells_of_json():
    maps = pa.array([{"en": "one"}, {"en": "two", "de": "zwei"}], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"t": maps}), "t.parquet")
    assert loaded({"path": "t.parquet", "fields": ["t"]})["load"][0] == {"en": "one"}
    assert loaded({"path": "t.parquet", "text": "t.en"})["load"][:] == ["one", "two"]
    pd.DataFrame({"n": [1, 2], "t": ['{"a": [1]}', "[2]"]}).to_csv("t.csv", index=False)
    source = {"path": "t.csv", "fields": {"t": {"as": "record"}}}
    assert loaded(source)["load"][:] == [{"a": [1]}, [2]]


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"text": "doc"}, '(?s)\'doc\' holds .* text: "doc.Body".* fields: {"doc": null}'),
        ({"text": "doc.body", "id": "meta"}, 'id: "meta.kind"'),
        ({"text": "doc.body", "split": "meta.ids"}, 'split: "meta.ids.0"'),
        ({"text": "doc.body", "group": "meta"}, "'meta' holds lists or objects"),
        ({"text": "doc.body", "label": "meta"}, "label column 'meta' holds objects"),
        ({"text": "doc.none"}, "no column 'doc.none'"),
        ({"image": "doc"}, 'image: "doc.Body"'),
        ({"fields": {"doc": {"as": "text"}}}, 'fields: {"doc": "doc.Body"}'),
        ({"fields": {"doc": {"as": "array"}}}, "list of numbers|as: record"),
        ({"fields": {"doc": {"as": "bytes"}}}, "as: record"),
        ({"label": "none"}, r"fields: \[doc\]"),
    ],
)
def test_a_record_where_one_value_is_needed(form, settings, message):
    with refused(message):
        planned(saved(form, DOCS, **settings))


def turns(chats):
    counts = torch.tensor([len(chat) for chat in chats])
    chats[0].clear()  # which no other call may see
    return counts


@tp.step(per_row=True)
def answer(chat):
    return chat[-1]["content"]


def test_records_in_steps_loaders_and_exports(run):
    chats = [[{"content": f"Turn {at}", "n": at} for at in range(n + 1)] for n in range(4)]
    steps = {"chat": {"use": "load"}, "turns": {"use": turns, "input": "chat"}}
    steps["answer"] = {"use": answer, "input": "chat"}
    source = saved("t.jsonl", [{"chat": chat} for chat in chats], fields=["chat"])
    data = run(tp.Pipeline(source=source, steps=steps, split={"train": 1}))
    assert (data["turns"][:].tolist(), data["answer"][2]) == ([1, 2, 3, 4], "Turn 2")
    assert data.row(1)["chat"] == data["chat"].numpy()[1] == chats[1]
    assert data.transform([{"chat": chats[2]}], "chat") == chats[2:3]
    assert data.transform(chats[:2], "turns").tolist() == [1, 2]
    for options in ({}, {"transform": lambda row: row}, {"device": "cpu"}):
        inputs, targets = next(iter(data.loader("train", "chat", shuffle=False, **options)))
        assert inputs == chats
        loader = data.loader("train", ["chat", "turns"], target="chat", shuffle=False, **options)
        inputs, targets = next(iter(loader))
        assert inputs["chat"] == targets == chats
    assert "Turn 0" in json.dumps(command("show", "t", "--rows", 1))
    assert "Turn 0" in data._repr_html_()
    command("report", "t")
    for name in ("t.pt", "t.npz", "t.safetensors", "out.parquet"):
        command("export", "t", name, "--column", "chat")
    assert [*map(json.loads, tp.load("t.pt")["train"]["inputs"])] == chats


@pytest.mark.parametrize("step", ["embed", "normalise", "chunk", "tokenise", "dedupe", "augment"])
def test_steps_that_take_no_records(step):
    settings = {"augment": {"transforms": ["RandomHorizontalFlip"]}}.get(step, {})
    with refused(f"'{step}'"):
        tp.plan(
            tp.Pipeline(
                source=saved("t.jsonl", DOCS, fields=["doc"]), steps={"load": {}, step: settings}
            )
        )


def test_a_list_of_one_embedded_image():
    photos = [{"bytes": ppm(n), "path": f"{n}.ppm"} for n in range(4)]
    pq.write_table(pa.table({"images": photos}), "plain.parquet")
    lists = [[photo] for photo in photos] + [[], photos[::-1]]
    pq.write_table(pa.table({"images": lists}), "lists.parquet", row_group_size=4)
    data = loaded({"path": "lists.parquet", "image": "images"})
    assert data.version == loaded("plain.parquet").version
    assert "`images.0` means the first" in str(data.summary["rejected"])
    first = loaded({"path": "lists.parquet", "image": "images.0"})
    assert torch.equal(first["load"][4], data["load"][3])
    assert loaded({"path": "plain.parquet", "id": "images.path"}).ids[1] == "1.ppm"


def test_images_that_the_hub_has_not_embedded():
    for n in range(4):
        put(f"set/{n}.ppm", ppm(n))
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    photos = pa.array([{"path": f"{n}.ppm"} for n in range(4)], kind)
    pq.write_table(pa.table({"image": photos}), "set/t.parquet")
    put("set/t.jsonl", jsonl({"images": [f"{n}.ppm"]} for n in range(4)))
    data = loaded("set/t.parquet")
    assert data.ids == [f"{n}.ppm" for n in range(4)]
    assert data.version == loaded({"path": "set/t.jsonl", "image": "images"}).version


PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
}


@pytest.mark.parametrize(
    "suffixes", [[".csv"], [".tsv"], [".json"], [".jsonl", ".json", ".ndjson"]]
)
def test_any_compression_in_one_folder(suffixes):
    for at, (packed, pack) in enumerate(PACKERS.items()):
        suffix, texts = suffixes[at % len(suffixes)], [f"Page {at} {n}" for n in "abc"]
        content = (
            "\n".join(["text", *texts]) if "sv" in suffix else jsonl({"text": t} for t in texts)
        )
        put(f"set/{at}{suffix}{packed}", pack(content.encode()))
    if len(suffixes) > 1:
        put("set/dataset_info.json", '{"text": "About the pages", "rows": 15}\n')
        put("set/log.json", jsonl([{"seconds": 1}, {"seconds": 2}]))
    texts = loaded({"path": "set", "text": "text"})["load"][:]
    assert texts == [f"Page {at} {n}" for at in range(5) for n in "abc"]


@pytest.mark.parametrize("late", [1.5, 2**60 + 1, "2", True, None, [1], {"a": 1}])
@pytest.mark.parametrize("early", [1, 2**60 + 1, 0.5, None, [1], [0.5], {"a": 2}])
def test_json_lines_get_the_same_types_in_blocks_of_any_size(early, late):
    rows = [{"n": n % 7 / 2, "x": early if n < 50 else late} for n in range(70)]
    put("t.jsonl", "broken\n" * 60 + jsonl([*rows, {"n": 1, "new": "key"}]))

    def outcome(**settings):
        try:
            scan = scan_source(AnySourceSpec(path="t.jsonl", **settings), Index(None), Path())
        except tp.TensorprepError as error:
            return str(error)
        return scan.keys.tobytes(), scan.schema, scan.rejected, scan.notes

    for settings in ({}, {"fields": ["x"]}):
        whole = outcome(**settings)
        with page_rows(1):
            assert outcome(**settings) == whole


def test_lines_that_give_no_row_are_counted():
    lines = ["item,cost", "a,1", "b,2", "item,cost", "", "c,4", "d", "Total,7"]
    Path("t.csv").write_text("\n".join(lines))
    plan = planned("t.csv")
    assert (plan["rows"], len(plan["rejected"])) == (3, 1)
    assert "Skipped: repeated headers (1), lines of totals (1)." in plan["notes"]
