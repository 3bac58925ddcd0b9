"""Which kind of source reads a folder with files of several."""

import bz2
import gzip
import lzma
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import tensorprep as tp
from tests.helpers import loaded, planned, refused, said, warned, write_lines
from tests.sources import gif, npy, ppm, put, tar, wav

CONTENTS = {
    "ppm": ppm,
    "wav": wav,
    "mp4": gif,
    "txt": lambda n: f"Text {n}",
    "rst": lambda n: f"Page {n}",
    "log": lambda n: f"Line {n}",
    "npy": lambda n: npy(np.full(4, n, np.float32)),
    "csv": lambda n: "a,b\n" + "".join(f"{n}.5,{row}.5\n" for row in range(1000)),
}
COMPRESSIONS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def write(**counts):
    for suffix, count in counts.items():
        for n in range(count):
            put(f"set/{suffix}{n}.{suffix}", CONTENTS[suffix](n))
    return "set"


@pytest.mark.parametrize(
    ("counts", "kind", "rows"),
    [
        ({"wav": 40, "ppm": 1}, "audio", 40),
        ({"ppm": 40, "wav": 10}, "images", 40),
        ({"mp4": 8, "txt": 1, "ppm": 2}, "video", 8),
        ({"txt": 30, "wav": 2}, "texts", 30),
        ({"csv": 1, "ppm": 3}, "a table", 1000),
        ({"csv": 2, "txt": 1, "npy": 1}, "a table", 2000),
        ({"wav": 12, "csv": 1}, "audio", 12),
        ({"rst": 20, "txt": 5}, "texts", 5),
        ({"csv": 1, "rst": 9}, "a table", 1000),
        ({"txt": 8, "rst": 1, "log": 20}, "texts", 8),
    ],
)
def test_slight_claims_give_way(counts, kind, rows):
    plan = planned(write(**counts))
    assert (plan["reading"][0].startswith(f"Read as {kind}"), plan["rows"]) == (True, rows)


@pytest.mark.parametrize("counts", [{"ppm": 20, "wav": 12}, {"ppm": 8, "npy": 8}])
def test_rival_claims_stop_the_run_and_name_each_type(counts):
    with refused(r"(?s)The source has \d+ files of .*type: .*type: "):
        planned(write(**counts))
    assert planned({"path": "set", "type": "images"})["rows"] == counts["ppm"]


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"train.csv": "csv", "test.csv": "csv", "plots/{}.ppm": "ppm"}, "a table"),
        ({"a/{}.ppm": "ppm", "b/{}.ppm": "ppm", "stats.csv": "csv"}, "images"),
        ({"a/{}.txt": "txt", "b/{}.txt": "txt", "figure{}.ppm": "ppm"}, "texts"),
        ({"{}.ppm": "ppm", "{}.ppm.txt": "txt", "gt_{}.txt": "txt", "{}_b.txt": "txt"}, "images"),
        ({"iris.data": "csv", "description.txt": "txt"}, "a table"),
        ({"photo{}": "ppm", "notes.txt": "txt"}, "images"),
    ],
)
def test_files_that_are_laid_out_as_a_data_set_win(files, kind):
    for name, content in files.items():
        for n in range(8):
            put(f"set/{name.format(n)}", CONTENTS[content](n))
    assert planned("set")["reading"][0].startswith(f"Read as {kind}")


def test_a_pair_of_arrays_does_not_give_way_to_a_larger_log():
    write(csv=1)
    put("set/x.npy", npy(np.ones((40, 4))))
    put("set/y.npy", npy(np.arange(40) % 2))
    with refused("2 files of arrays"):
        planned("set")


def test_a_file_that_is_named_like_a_class_makes_no_group():
    for n in range(40):
        put(f"set/{'ab'[n % 2]}/{'ab'[n % 2]}.{n}.ppm", ppm(n))
        put(f"set/{'ab'[n % 2]}/{'ab'[n % 2]}.json", "{}")
    assert "drawn by each row's content" in said(planned("set"))


def test_texts_that_are_named_like_recordings_accompany_them():
    for n in range(8):
        put(f"set/{n}.wav", wav(n))
        put(f"set/{n}.txt", f"Words {n}")
    assert 'fields: {audio: "**/*.wav", caption: "**/*.txt"}' in said(planned("set"))


def test_type_text_reads_texts_of_any_suffix_but_not_those_about_others():
    write(txt=8, log=20, wav=9)
    for n in range(8):
        put(f"set/txt{n}.ann", "T1 Person")
    assert planned({"path": "set", "type": "text"})["rows"] == 28
    assert "`type: text` reads them" in warned(planned({"path": write(rst=6), "ignore": "*.wav"}))


@pytest.mark.parametrize("lines", [False, True])
def test_texts_in_any_compression_even_under_a_wrong_name(lines):
    for n, (suffix, compress) in enumerate(COMPRESSIONS.items()):
        put(f"set/{n}.txt.{suffix}", compress(f"Text {n}\n".encode()))
    put("set/4.txt.gz", "Text 4\n")
    put("set/5.txt", gzip.compress(b"Text 5\n"))
    data = loaded({"path": "set", "whole_files": not lines})
    assert data["load"][:] == [f"Text {n}" for n in range(6)]


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_a_compressed_file_that_is_cut_short(suffix):
    words = "".join(f"Word {n}\n" for n in range(9999))
    put(f"words.txt.{suffix}", COMPRESSIONS[suffix](words.encode())[:-20])
    with refused(rf"Cannot read .*words\.txt\.{suffix}"):
        planned(f"words.txt.{suffix}")


def test_a_list_of_paths_is_no_list_of_texts():
    write_lines("web/1.txt", ["a"])
    write_lines("books/1.txt", ["b"])
    with refused("paths"):
        planned(["web", "books"])
    assert planned(["web", "books", "and other words"])["rows"] == 3


def test_dots_in_the_names_of_a_shards_samples():
    pairs = (((f"22.{n}.ppm", ppm(n)), (f"22.{n}.cls", b"%d" % (n % 2))) for n in range(6))
    put("set/0000.tar", tar(member for pair in pairs for member in pair))
    assert loaded("set").labels.tolist() == [0, 1] * 3


def test_a_shard_keeps_samples_of_one_name_and_another_archive_the_last():
    pairs = (((f"{n % 2}.ppm", ppm(n)), (f"{n % 2}.cls", b"%d" % n)) for n in range(4))
    put("0000.tar", content := tar(member for pair in pairs for member in pair))
    data = loaded("0000.tar")
    labels = {"0.ppm": 0, "1.ppm": 1, "0 (2).ppm": 2, "1 (2).ppm": 3}
    assert dict(zip(data.ids, data.labels.tolist(), strict=True)) == labels
    put("updated.tar", content)
    assert (plan := planned("updated.tar"))["classes"] == {"2": 1, "3": 1}
    assert "replaced by a later member" in said(plan)


@pytest.mark.parametrize("about", ["cls", "json"])
def test_the_views_of_a_sample_share_its_split(about):
    members = [(f"s{n}.{about}", b"1") for n in range(30)]
    members += [(f"s{n // 2}.{('left', 'right')[n % 2]}.ppm", ppm(n)) for n in range(60)]
    put("set/0000.tar", tar(sorted(members)))
    data = loaded("set")
    pairs = {(name.split(".")[1], split) for name, split in zip(data.ids, data.splits, strict=True)}
    assert (len(data), len(pairs), len({*data.splits}) > 1) == (60, 30, True)


def test_numbered_lists_give_the_splits_unless_they_divide_the_files_in_several_ways():
    write(wav=8)
    for number in (1, 2):
        names = np.roll([f"wav{n}.wav" for n in range(8)], number)
        write_lines(f"set/lists/trainlist0{number}.txt", (f"{name} 1" for name in names[2:]))
        write_lines(f"set/lists/testlist0{number}.txt", names[:2])
        if number == 1:
            assert planned("set")["splits"] == {"train": 6, "test": 2}
    with refused(r'(?s)in several ways.*ignore: \["/lists/testlist02.txt", "/lists/trainlist02'):
        planned("set")
    plan = planned({"path": "set", "ignore": ["*02.txt"]})
    assert (plan["splits"], warned(plan)) == ({"train": 6, "test": 2}, "")


def test_lists_give_documents_their_splits():
    for n in range(12):
        put(f"set/docs/{n}.txt", f"Text {n}")
    write_lines("set/train.txt", (f"docs/{n}.txt" for n in range(8)))
    write_lines("set/test.txt", (f"docs/{n}.txt" for n in range(8, 12)))
    assert planned("set")["splits"] == {"train": 8, "test": 4}


def test_a_reader_of_your_own_takes_its_suffix_from_a_built_in_kind(monkeypatch):
    from tensorprep.tasks.sources import custom

    monkeypatch.setattr(custom, "registered", {})
    tp.source("mine", ".csv")(lambda path: np.eye(len([*Path(path).iterdir()])))
    assert planned(write(csv=3))["rows"] == 3
