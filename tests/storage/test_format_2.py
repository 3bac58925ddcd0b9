"""A store of format 2, in pages of about 6 rows. Never change format-2/: migrate instead."""

import shutil
from pathlib import Path

import pytest
import torch

import tensorprep as tp
from tests.helpers import assert_same, command, computed, gc, page_rows, pages, verify
from tests.storage.released import resumable, snapshot
from tests.storage.test_format import assert_equal

STORED = Path(__file__).parent / "format-2"
NAMES = sorted(path.stem for path in STORED.glob("*.yaml"))


@pytest.fixture(autouse=True)
def pinned(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    return torch.load("pinned.pt", weights_only=True)


def test_it_opens_whole_before_and_after_gc(pinned):
    for _ in range(2):
        assert verify("--store", "store")["ok"]
        for name in NAMES:
            assert_equal(snapshot(data := tp.open(name, store="store")), pinned[name]["snapshot"])
            (loader := resumable(data)).load_state_dict(pinned[name]["state"])
            assert_equal([*loader, *loader], pinned[name]["rest"])
        gc("--store", "store")
    dropped = command("show", "pairs", "--store", "store")["dropped"]["filter"]["rows"]
    assert [row["id"] for row in dropped] == ["cat/0.png", "cat/4.png", "cat/8.png"]


@pytest.mark.parametrize("name", NAMES)
def test_its_rows_and_pages_are_reused_and_are_what_a_new_run_gives(run, pinned, name):
    before = pages("store")
    with page_rows(6):
        again = run(f"{name}.yaml", store="store", name=name)
    assert (set(computed(again)), again.summary["rejected"]) == ({0}, pinned[name]["rejected"])
    # The one new page lists the inputs of the rows that a step rejected, which are now kept.
    assert (before - pages("store"), len(pages("store") - before)) == (set(), int(name == "pairs"))
    assert_equal(snapshot(again), pinned[name]["snapshot"])
    fresh = run(f"{name}.yaml", store="new", foreseen=False)
    assert_same(again, fresh, tables=again.summary["tables"])


def test_a_state_of_a_job_that_has_changed_its_ranks():
    data = tp.open("counted", store="store")
    loader, first = resumable(data), data["first"][:].tolist()
    loader.load_state_dict(loader.state_dict() | {"batches": 1, "earlier": [[2, 3]]})
    rows = [[*map(first.index, inputs[:, 0].tolist())] for inputs, _ in loader]
    assert rows == [[2, 13, 0], [10, 9, 7], [6]]
