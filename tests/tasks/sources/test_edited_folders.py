"""Only the changed files of a large folder are examined, and it gives what a new scan does."""

import os
import random
from pathlib import Path

import numpy as np
import pytest

from tensorprep.storage.backend import files
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.tasks.core.files.walk import walk
from tensorprep.tasks.sources.registry import AnySourceSpec
from tensorprep.tasks.sources.scanning import scan_source
from tests.helpers import page_rows


def write(name, number=0, side=2):
    (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"P6 %d 1 255\n" % side + number.to_bytes(3) * side)
    os.utime(path, ns=(number, number))  # so that no tick of the clock hides an edit


def outcome(index="index.sqlite", **settings):
    spec = AnySourceSpec.model_validate({"path": Path("set").resolve(), **settings})
    with page_rows(16):
        found = scan_source(spec, Index(index and Path(index)), Path())
    facts = vars(found) | {"ids": [*found.ids], "read": [*found.samples()]}
    return {name: v.tobytes() if isinstance(v, np.ndarray) else v for name, v in facts.items()}


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(files, "COARSEST_CLOCK_NS", -(10**9))
    for number in range(40):
        write(f"{'ab'[number % 2]}/{number}.ppm", number, side=2 + number % 3)
    Path("set/a/notes.md").write_text("no image")
    Path("set/b/empty.ppm").touch()
    outcome()


EDITS = {
    "added": lambda: write("a/100.ppm", 100),
    "new class": lambda: write("0/100.ppm", 100),
    "same size": lambda: write("a/0.ppm", 100),
    "removed": lambda: os.remove("set/b/1.ppm"),
    "moved": lambda: os.rename("set/b/1.ppm", "set/a/1.ppm"),
    "replaced by another": lambda: os.replace("set/b/1.ppm", "set/b/7.ppm"),
    "damaged": lambda: Path("set/a/2.ppm").write_bytes(b"nothing"),
    "mended": lambda: write("b/empty.ppm", 100),
    "odd name": lambda: write("a/cafe\u0301.ppm", 100),
    "a split's name": lambda: write("a/Test_1.ppm", 100),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_gives_what_a_new_scan_gives(edit, folder, monkeypatch):
    EDITS[edit]()
    asked, known = set(), FileMemo.known
    monkeypatch.setattr(
        FileMemo, "known", lambda s, path, seen: asked.add(path) or known(s, path, seen)
    )
    found = outcome()
    assert len(asked) <= 1
    assert found == outcome(None)


def test_remembered_files_follow_new_settings(folder):
    found = outcome(max_pixels=3)
    assert len(found["rejected"]) == 14
    assert found == outcome(None, max_pixels=3)


def test_a_file_that_may_change_unseen_is_examined_again(folder, monkeypatch):
    monkeypatch.setattr(files, "COARSEST_CLOCK_NS", 10**12)
    monkeypatch.setattr(
        "tensorprep.tasks.core.files.walk.stamp",
        lambda s: (0, 0, s.st_ctime_ns // 10**11 * 10**11, 0),
    )
    outcome()
    write("a/0.ppm", 100)
    assert outcome() == outcome(None)


def test_files_are_listed_in_the_order_of_their_ids():
    draw, names = random.Random(0), ["a", "a b", "a.b", "a.b.c", "a0", "b", "é", "e\u0301x", "A"]
    for number in range(150):
        write("/".join([*draw.choices(names, k=number % 3), draw.choice(names) + ".ppm"]))
    listed = walk(Path("set")).files
    assert [*listed.ids] == sorted(listed.ids)
    assert {*listed.paths} == {str(path) for path in Path("set").rglob("*.ppm")}
