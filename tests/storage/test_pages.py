"""A version is the same in pages of any size, and a change costs only the pages that it is in."""

import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import tensorprep as tp
from tensorprep.flows.execute import orchestration
from tensorprep.storage.index import database
from tensorprep.tasks.sources.base import row_keys
from tests import every_step
from tests.helpers import (
    PIXELS_ONLY,
    assert_same,
    command,
    computed,
    files_read,
    flip,
    gc,
    page_rows,
    pages,
    reasons,
    settle,
    verify,
    write_lines,
    write_photo,
    write_photos,
)

ROWS = np.random.default_rng(0).random((3000, 4), np.float32)


@pytest.fixture(autouse=True)
def _small_pages():
    with page_rows(64):
        yield


def array(rows, name="rows", **labels):
    np.savez(f"{name}.npz", x=rows, **labels)
    return tp.Pipeline(source=f"{name}.npz", steps={"load": {}})


def tagged_table():
    lines = (f"r{n}é,{n % 97},{'abc'[n % 3]}|{'xyz'[n // 200]}" for n in range(500))
    source = {"path": write_lines("t.csv", ["id,size,label", *lines]), "label_separator": "|"}
    return tp.Pipeline(source=source)


def parts_with_gaps():
    labels = np.arange(1500) // 100
    data = {"train": (ROWS[:1500] // 0.2, labels), "test": {"x": ROWS[1500:]}}
    steps = {"load": {}, "first": lambda rows: rows[:, 0], "filter": {"min": 0.3}}
    return tp.Pipeline(source=data, steps=steps, exclude=["train:7", "test:99"])


def all_steps():
    for n in [*range(8), *range(100, 120)]:
        every_step.write_row(Path(f"set/{'ab'[n % 2]}/{n}.png"), n, n)
    return every_step.pipeline("set")


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [tagged_table, parts_with_gaps, all_steps, lambda: array(ROWS, y=ROWS[:, :2])]
)
def test_the_size_of_pages_changes_nothing(run, make):
    with page_rows(16):
        paged = run(pipeline := make(), foreseen=False)
    with page_rows(10**6):
        whole = run(pipeline, store="whole", foreseen=False)
    assert (len(pages()) > 2, pages("whole")) == (True, set())
    assert_same(paged, whole, tables=paged.summary["tables"])
    for part in paged.summary.keys() - {"store", "steps", "flow_run_id"}:
        assert paged.summary[part] == whole.summary[part]
    shown = [command("show", paged.name, "--store", store) for store in (".tensorprep", "whole")]
    assert shown[0]["dropped"] == shown[1]["dropped"]
    assert paged.row(paged.ids[-2])["id"] == paged.ids[-2]
    for path in pages():
        assert torch.load(path, weights_only=True)["metadata"]["key"] == path.stem
    gc()
    assert verify()["ok"]
    assert set(computed(run(pipeline, foreseen=False))) == {0}


@pytest.mark.parametrize("at", [0, 1234, 3000])
def test_one_more_row_keys_one_block_and_writes_one_page(run, at):
    run(array(ROWS))
    before, grown = pages(), np.insert(ROWS, at, 2, axis=0)
    with patch.object(row_keys, "sample_keys", wraps=row_keys.sample_keys) as keying:
        data = run(array(grown), foreseen=False)
    assert sum(len(call.args[0]) for call in keying.call_args_list) < 64
    assert (reasons(data), len(before) > 20, len(pages() - before)) == (["1 new row"], True, 1)
    assert np.array_equal(data["load"][:], grown)
    with files_read() as read:
        changes = command("diff", "rows")
    assert (changes["added"], changes["removed"], changes["edited"]) == ([str(at)], [], [])
    assert sum("/pages/" in path for path in read) == 2
    del data
    gc()
    assert (len(pages()), verify()["ok"]) == (len(before), True)


def test_a_new_class_changes_no_other_page(run):
    names = np.array(["b", "c", "d"])[np.arange(3000) % 3]
    run(array(ROWS, y=names))
    before, names[1500] = pages(), "a"
    data = run(array(ROWS, y=names))
    assert (len(pages() - before), computed(data)) == (1, [0])
    assert [data.classes[label] for label in data.labels] == names.tolist()
    assert command("diff", "rows")["relabelled"] == [{"id": "1500", "from": "b", "to": "a"}]


def test_changes_are_told_as_without_pages(run, tmp_path):
    def both():
        summaries = [run(pipeline).summary]
        with page_rows(10**6):
            summaries.append(run(pipeline, store="whole").summary)
        return [(summary["warnings"], summary["steps"]["load"]["reason"]) for summary in summaries]

    photos = write_photos(tmp_path / "photos", 400)
    pipeline = tp.Pipeline(source=photos, steps=PIXELS_ONLY)
    both()
    for number in range(0, 100, 2):
        (photos / f"cat/{number:04}.png").unlink()
    (photos / "cat/0200.png").rename(photos / "dog/moved.png")
    shutil.copy(photos / "cat/0300.png", photos / "dog/copy.png")
    for seed, name in enumerate(["dog/0301", "dog/0399", "ant/new"], 1000):
        write_photo(photos / f"{name}.png", seed)
    paged, whole = both()
    assert (paged, paged[1]) == (whole, "1 new row, 2 edited rows")
    assert command("diff", "photos") == command("diff", "photos", "--store", "whole")


@pytest.mark.slow
def test_without_a_change_no_row_and_no_neighbour_is_read(run):
    large, tiny = array(ROWS), array(ROWS[:5, :2], "tiny")
    settle()
    run(large)
    run(tiny)
    with files_read() as read:
        assert tp.plan(large)["steps"]["load"]["computed"] == 0
        assert [dataset["rows"] for dataset in command("ls")["datasets"]] == [3000, 5]
    assert [path for path in read if any(p in path for p in ("pages", "artifacts", ".npz"))] == []
    Path(".tensorprep/index.sqlite").unlink()
    with files_read() as read:
        key = run(tiny)._run.steps["load"].key
    assert [path for path in read if "/artifacts/" in path and key not in path] == []


@pytest.mark.parametrize("damage", [flip, Path.unlink])
def test_a_damaged_page(run, damage):
    expected = run(array(ROWS), store="sound")
    run(array(ROWS))
    damage(path := min(pages()).resolve())
    with pytest.raises(tp.TensorprepError, match=f"{path.name}.*pipeline again"):
        tp.open("rows")
    (problem,) = verify()["problems"]
    assert (problem["path"], problem["versions"]) == (str(path), [f"rows@{expected.version}"])
    assert gc()["files_removed"] == 0
    healed = run(array(ROWS))
    assert (computed(healed), verify()["ok"]) == ([0], True)
    assert_same(healed, expected)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip, Path.unlink])
def test_remembered_arrays_are_checked(run, damage):
    pipeline = array(ROWS)
    settle()
    expected = run(pipeline)
    for path in (remembered := [*Path(".tensorprep/index").iterdir()]):
        damage(path)
    assert remembered
    assert_same(run(pipeline), expected)


@pytest.mark.slow
def test_hashes_are_remembered_beyond_the_largest_value_of_the_index(run, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "MAX_ENTRY_BYTES", 2000)
    pipeline = tp.Pipeline(source=write_photos(tmp_path / "photos", 300), steps=PIXELS_ONLY)
    settle()
    run(pipeline)
    (tmp_path / "photos/cat/0000.png").unlink()
    write_photo(tmp_path / "photos/dog/0001.png", 999)
    with files_read() as read:
        assert tp.plan(pipeline)["steps"]["load"]["reason"] == "1 edited row"
    assert {Path(path).name for path in read if path.endswith(".png")} == {"0001.png"}


@pytest.mark.slow
def test_a_remembered_listing_misses_no_change(run, photos):
    pipeline = tp.Pipeline(source=photos, steps=PIXELS_ONLY)
    write_photo(photos / "cat/cafe\u0301.png", 99)
    settle()
    run(tp.Pipeline(source=photos, steps={"load": {"size": 4}}))
    assert_same(run(pipeline), run(pipeline, store="afresh"))  # it knows the files' paths too
    for change in (
        lambda: write_photo(photos / "cat/0000.png", 100),
        lambda: (photos / "dog").rename(photos / "wolf"),
        lambda: (photos / "cat/.hidden").touch(),
    ):
        change()
        settle()
        for _ in range(2):
            found, fresh = tp.plan(pipeline), tp.plan(pipeline, store="none")
            assert [found[part] for part in ("classes", "splits", "reading")] == [
                fresh[part] for part in ("classes", "splits", "reading")
            ]
        assert run(pipeline).version == run(pipeline, store="afresh").version


@pytest.mark.slow
def test_a_large_fit_is_made_in_parts(run, server, tmp_path):
    photos = write_photos(tmp_path / "photos", 400)
    pipeline = tp.Pipeline(source=photos, steps=PIXELS_ONLY | {"normalise": {}})
    data = run(pipeline)
    names = server.tasks(data.summary["flow_run_id"])
    assert sum(name.startswith("normalise: fit") for name in names) == 3
    training = data["load"][np.equal(data.splits, "train")].double() / 255
    torch.testing.assert_close(data.stats()["std"], training.std((0, 2, 3), correction=0))
    torch.testing.assert_close(data.stats()["mean"], training.mean((0, 2, 3)))


@pytest.mark.parametrize("columns", [4, 400])
def test_an_array_that_is_edited_between_scan_and_load(run, columns):
    rows = np.random.default_rng(0).random((300, columns), np.float32)

    def edit(plan, real=orchestration.require_room):
        rows[150, 1] = 7
        real(plan)

    with patch.object(orchestration, "require_room", edit):
        data = run(tp.Pipeline(source=rows, steps={"load": {}}), foreseen=False)
    assert "was changed during the run" in data.summary["warnings"][0]
    assert_same(data, run(tp.Pipeline(source=rows, steps={"load": {}}), store="afresh"))


@pytest.mark.slow
def test_gc_keeps_unlabelled_rows_under_labels_of_each_shape(run):
    for width in (2, 3):
        data = {"train": (ROWS[:300], ROWS[:300, :width]), "test": {"x": ROWS[300:600]}}
        steps = {"load": {}, "own": lambda rows, labels: rows + labels[:, :1]}
        assert len(run(tp.Pipeline(source=data, steps=steps))) == 600
    assert (gc(keep=2)["versions_kept"], verify()["ok"]) == (2, True)


def test_a_child_that_another_page_has_too_is_not_new(run):
    steps = {"load": {}, "signs": tp.step(expand=True)(lambda row: [row[:1] > 0.5])}
    rows = ROWS[:400] / 4
    for large in (0, 399):
        rows[large] = 1 + large
        run(tp.Pipeline(source=rows, steps=steps), foreseen=False)
    assert command("diff", "data")["tables"] == {}
