"""Text files that list many rows, each on a line of its name and its words."""

import json

import pytest

import tensorprep as tp
from tests.helpers import counts, refused, said, write_lines, write_tree
from tests.sources import loading, put, wav, write_source
from tests.tasks.sources.test_objects import rejected


def speech(*sounds, text="**/*.txt", **settings):
    for seed, name in enumerate(sounds):
        put(f"set/{name}.wav", wav(seed))
    fields = {"audio": "**/*.wav", "text": {"files": text, "as": "text"}}
    return loading({"path": "set", "label": "none", "fields": fields} | settings, max_rejected=0.9)


def heard(data):
    return {
        name.removesuffix(".wav"): text
        for name, text in zip(data.ids, data["text"][:], strict=True)
    }


def test_each_recording_has_its_own_line_and_key(run, tmp_path):
    pipeline = loading(write_source("librispeech", "set"))
    assert heard(run(pipeline))["1/7/1-7-0003"] == "THE WREN SANG 3 TIMES"
    path = tmp_path / "set/1/7/1-7.trans.txt"
    write_lines(path, reversed(path.read_text().replace("SANG 3", "FLEW 3").splitlines()))
    write_lines("set/CHAPTERS.TXT", ["1    | 110  | 19.77", "2    | 14   | 0.5"])
    data = run(pipeline)
    assert (counts(data), heard(data)["1/7/1-7-0003"]) == ({"text": 1}, "THE WREN FLEW 3 TIMES")


@pytest.mark.parametrize(
    "line", ["{} {}", "{}\t{}", "{}|{}", "./wavs/{}.wav | {} ", " {}.wav  {}\r"]
)
def test_the_ways_to_write_a_line(run, line):
    write_lines(
        "set/metadata.csv", [line.format("b", "Two, or  three."), "", line.format("a", "É")]
    )
    data = run(speech("wavs/a", "wavs/b", text="*.csv"))
    assert heard(data) == {"wavs/a": "É", "wavs/b": "Two, or  three."}


def test_each_line_and_each_row_is_accounted_for(run):
    lines = ["a One", "a One", "b Two", "b Three", "c", "e Five", "f Six", "g Seven", "z Nine"]
    write_lines("set/all.txt", lines)
    write_lines("set/empty.txt", [])
    data = run(speech(*"abcdefg"))
    assert [*heard(data)] == [*"aefg"]
    assert rejected(data) == {
        "b.wav": "its text, all.txt, is rejected: it has lines that differ, in all.txt",
        "c.wav": "its text, all.txt, is rejected: the text is empty",
        "d.wav": "it has no text",
    }
    assert "repeat an earlier one (1), lines that name no row (1)" in said(data.summary)


def test_a_file_is_about_the_rows_around_it(run):
    write_lines("set/ann/all.txt", ["1 Ann's first", "2 Ann's second", "3 Ann's third"])
    write_lines("set/bob/all.txt", ["1 Bob's first"])
    data = run(speech("ann/wav/1", "ann/wav/2", "bob/wav/1", "bob/wav/3"))
    assert [*heard(data).values()] == ["Ann's first", "Ann's second", "Bob's first"]
    write_lines("set/more.txt", ["1 Whose?"])
    with refused("'1' in more.txt may mean any of ann/wav/1.wav, bob/wav/1.wav"):
        tp.plan(speech())


def test_kaldis_folders_give_the_splits(run):
    write_lines("set/data/train/text", ["a One", "b Two"])
    write_lines("set/data/test/text", ["c Three"])
    assert run(speech("wav/a", "wav/b", "wav/c", text="**/text")).splits == [
        "train",
        "train",
        "test",
    ]
    write_lines("set/data/more/text", ["d Four"])
    with refused("(?s)some in data/more/text have none.*resplit: true"):
        tp.plan(speech("wav/d", text="**/text"))
    assert len(run(speech(text="**/text", resplit=True))) == 4


def test_files_that_are_no_such_lists():
    write_lines("set/metadata.csv", ["a|Dr. No|Doctor No", "b|2|two"])
    with refused("several columns after a name"):
        tp.plan(speech(*"abcd", text="*.csv"))
    for name, text in {"x": "a dog barks", "y": "two cats", "z": "rain"}.items():
        put(f"set/{name}.txt", text)
    with refused("No file of the field 'text'"):
        tp.plan(speech())


def test_cocos_captions_become_the_lines_of_one_text(run):
    write_tree("[train,val]/[1,2].png")
    for split in ("train", "val"):
        images = [{"id": n, "file_name": f"{n}.png"} for n in (1, 2)]
        captions = [{"image_id": 1 + n % 2, "caption": f"A {split}\n {n}. "} for n in range(3)]
        put(f"set/captions_{split}.json", json.dumps({"images": images, "annotations": captions}))
    fields = {"image": "**/*.png", "caption": {"files": "captions_*.json", "as": "text"}}
    steps = {"caption": {"use": "load"}}
    data = run(tp.Pipeline(source={"path": "set", "fields": fields}, steps=steps))
    assert data["caption"][:] == [
        "A train 0.\nA train 2.",
        "A train 1.",
        "A val 0.\nA val 2.",
        "A val 1.",
    ]
