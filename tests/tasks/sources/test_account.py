"""For every kind of source: inputs in = used + rejected + ignored."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorprep as tp
from tensorprep.storage.index.database import Index
from tensorprep.tasks.sources.registry import SOURCES as KINDS
from tensorprep.tasks.sources.registry import AnySourceSpec
from tensorprep.tasks.sources.scanning import scan_source
from tests.sources import SOURCES, jsonl, ppm, put, tar, write_source

quickly = settings(max_examples=5, derandomize=True, deadline=None, database=None)
STRAYS = {
    ".DS_Store": b"\0",
    "README.md": b"About the data",
    "owl/Thumbs.db": b"\xd0\xcf",
    "tools/fetch.sh": b"curl",
    "drafts/0.ppm": ppm(99),
    "drafts/notes.csv": b"a,b\n1,2\n",
}


def scanned(source):
    return scan_source(AnySourceSpec(**source), Index(None), Path())


def rows_of(source):
    """All that a source's files decide, or None if it cannot be read."""
    try:
        scan = scanned(source)
    except tp.TensorprepError:
        return None
    arrays = scan.labels, scan.splits, *(field.keys for field in scan.by_basis.values())
    return [*scan.ids], scan.classes, [None if a is None else a.tolist() for a in arrays]


def ignored_by(scan):
    return [name for names in scan.passed_over.values() for name in names]


@pytest.mark.parametrize("name", SOURCES)
@quickly
@given(strays=st.sets(st.sampled_from([*STRAYS])), data=st.data())
def test_ignored_files_change_nothing_and_all_others_count(name, strays, data):
    with tempfile.TemporaryDirectory() as folder:
        source = write_source(name, folder)
        if source["path"] == folder:
            source["ignore"] = ["drafts"]
        else:  # nothing lies beside a source that is one file
            strays = set()
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        clean, before = rows_of(source), ignored_by(scanned(source))
        for stray in strays:
            put(Path(folder, stray), STRAYS[stray])
        scan = scanned(source)
        assert sorted(ignored_by(scan)) == sorted([*strays, *before])
        assert (rows_of(source), scan.rejected) == (clean, [])

        file = data.draw(st.sampled_from(files))
        file.unlink()
        assert (rows_of(source) == clean) == (str(file.relative_to(folder)) in before)


@pytest.mark.parametrize("name", SOURCES)
@quickly
@given(data=st.data())
def test_a_spoilt_file_is_never_left_out_in_silence(name, data):
    with tempfile.TemporaryDirectory() as folder:
        source = write_source(name, folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        count = len(scanned(source).ids)
        (file := data.draw(st.sampled_from(files))).write_bytes(b"\0\0\0\xff spoilt")
        try:
            scan = scanned(source)
        except tp.TensorprepError as error:
            assert file.name in str(error) or folder in str(error)
            return
        is_told = scan.rejected or str(file.relative_to(folder)) in ignored_by(scan)
        assert len(scan.ids) == count or is_told


@quickly
@given(st.lists(st.sampled_from(["photo", "empty", "unlabelled", "stray", "hidden"]), max_size=9))
def test_members(kinds):
    members = []
    for n, kind in enumerate(["photo", *kinds]):
        content = {"empty": b"", "stray": b"words"}.get(kind, ppm(n))
        name = {"stray": f"{n}.log", "hidden": f".{n}.ppm"}.get(kind, f"{n}.ppm")
        members += [(name, content), *[(f"{n}.cls", b"1")] * (kind == "photo")]
    with tempfile.TemporaryDirectory() as folder:
        put(Path(folder, "0000.tar"), tar(members))
        scan = scanned({"path": folder})
    assert len(scan.ids) == 1 + kinds.count("photo")
    assert len(members) == 2 * len(scan.ids) + len(scan.rejected) + len(ignored_by(scan))


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@quickly
@given(st.lists(st.sampled_from(["row", "broken", "no text", "no label"]), max_size=9))
def test_lines(suffix, kinds):
    cells = {"no text": ("", "a"), "no label": ("Some words", "")}
    lines = []
    for n, kind in enumerate(["row"] * 12 + kinds):
        text, label = cells.get(kind, (f"Text {n}", "ab"[n % 2]))
        line = f"{text},{label}\n" if suffix == "csv" else jsonl([{"text": text, "label": label}])
        lines.append("{,,,x\n" if kind == "broken" else line)
    with tempfile.TemporaryDirectory() as folder:
        put(
            path := Path(folder, f"a.{suffix}"), "text,label\n" * (suffix == "csv") + "".join(lines)
        )
        scan = scanned({"path": path, "text": "text"})
    assert len(scan.ids) == 12 + kinds.count("row")
    assert len(lines) == len(scan.ids) + len(scan.rejected) + sum(scan.skipped.values())


@quickly
@given(st.lists(st.sampled_from(["box", "flat", "no image"]), max_size=9))
def test_annotations(kinds):
    with tempfile.TemporaryDirectory() as folder:
        source = write_source("coco", folder)
        content = json.loads((path := Path(folder, "instances.json")).read_text())
        for n, kind in enumerate(kinds):
            image, width = 99 if kind == "no image" else n, 0 if kind == "flat" else 3
            content["annotations"] += [
                {"image_id": image, "category_id": 1, "bbox": [1, 1, width, 3]}
            ]
        path.write_text(json.dumps(content))
        scan = scanned(source)
        used = sum(len(json.loads(row)["objects"]) for row in scan.fields["objects"].samples())
    assert used == 12 + kinds.count("box")
    assert len(content["annotations"]) == used + sum(scan.skipped.values())


def test_each_kind_is_among_those_tested(tmp_path, monkeypatch):
    from tensorprep.tasks.sources import scanning

    chosen, choose = set(), scanning.choose
    monkeypatch.setattr(scanning, "choose", lambda k: chosen.add(type((c := choose(k))[0])) or c)
    for name in SOURCES:
        scanned(write_source(name, tmp_path / "set"))
        shutil.rmtree(tmp_path / "set")
    assert chosen == {*KINDS}
