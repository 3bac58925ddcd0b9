import os
import shutil
import time

import pytest
import torch

import tensorprep as tp
from tests.helpers import RESNET50, assert_same, computed, reasons, small, write_photo, write_photos


@pytest.fixture
def check(run, tmp_path):
    """Run, and compare with a run into an empty store."""

    def checked(pipeline, expected, **options):
        data = run(pipeline, **options)
        assert computed(data) == expected
        assert_same(data, run(pipeline, store=tmp_path / f"empty-{time.time_ns()}"))
        if data.classes:
            assert [data.classes[n] for n in data.labels] == [i.split("/")[0] for i in data.ids]
        return data

    return checked


def test_only_new_content_is_computed(run, check, photos):
    edited = write_photo(photos / "cat/edited.bmp", 100)
    time.sleep(2.1)  # the hashes of younger files are not remembered
    first = run(small(photos))
    assert computed(first) == [25] * 3
    assert computed(run(small(photos))) == [0] * 3

    write_photos(photos, 10, start=24)
    grown = check(small(photos), [10] * 3)
    assert reasons(grown) == ["10 new rows"] * 3
    assert [grown.row(name)["split"] for name in first.ids] == first.splits

    before = edited.stat()
    write_photo(edited, 101)
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert edited.stat().st_size == before.st_size
    assert reasons(check(small(photos), [1] * 3)) == ["1 edited row"] * 3
    write_photo(edited, 100)
    assert check(small(photos), [0] * 3).version == grown.version


def test_rearranging_computes_nothing(run, check, photos, tmp_path):
    run(small(photos))
    for path in photos.rglob("*"):
        path.touch()
    (photos / "cat").rename(photos / "zebra")
    (photos / "dog/0001.png").rename(photos / "zebra/moved.png")
    (photos / "dog/0003.png").unlink()
    shutil.copy(photos / "dog/0005.png", photos / "zebra/copy.png")
    data = check(small(photos), [0] * 3)
    assert data.summary["steps"]["embed"]["reused"] == 23
    assert data.row("zebra/copy.png")["split"] == data.row("dog/0005.png")["split"]

    moved = shutil.move(photos, (tmp_path / "new").mkdir() or tmp_path / "new")
    shutil.move(".tensorprep", "moved-store")
    again = run(small(moved, embed={"batch_size": 3}), store="moved-store", workers=1)
    assert (computed(again), again.version) == ([0] * 3, data.version)


def test_a_changed_step_recomputes_itself_and_those_below(run, check, photos):
    first = run(small(photos))
    other = check(small(photos, embed={"model": RESNET50}), [0, 0, 24])
    assert reasons(other)[2] == f"model: timm/resnet18.a1_in1k -> {RESNET50}"
    back = run(small(photos))
    assert (computed(back), back.version) == ([0] * 3, first.version)
    larger = run(small(photos, load={"size": 40}))
    assert reasons(larger) == ["size: 32 -> 40"] + ["load changed (size: 32 -> 40)"] * 2
    salted = run(small(photos, load={"size": 40}, normalise={"salt": 1}))
    assert (computed(salted), reasons(salted)[1]) == ([0, 24, 24], "salt: none -> 1")


def test_branches_share_what_is_above_them(run, photos):
    run(small(photos))
    data = run(small(photos, big={"use": "embed", "input": "normalise", "model": RESNET50}))
    assert (computed(data), reasons(data)[3]) == ([0, 0, 0, 24], "new step")
    assert next(iter(data.loader("train")))[0].shape[1] == 2048
    renamed = {"a": {"use": "load", "size": 32}, "b": {"use": "normalise"}, "c": {"use": "embed"}}
    assert computed(run(tp.Pipeline(source=photos, steps=renamed))) == [0] * 3


def test_normalise_gives_the_same_values_however_it_is_stored(run, photos):
    lazy, written = run(small(photos)), run(small(photos, normalise={"save_as": "float32"}))
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    torch.testing.assert_close(lazy["normalise"][:], (lazy["load"][:] / 255 - mean) / std)
    assert computed(written) == [0, 24, 0]
    assert torch.equal(written["normalise"][:], lazy["normalise"][:])
    half = run(small(photos, normalise={"save_as": "float16"}))
    assert (computed(half), half["normalise"].dtype) == ([0, 24, 24], torch.float16)
    without = run(tp.Pipeline(source=photos, steps={"load": {"size": 32}, "embed": {}}))
    torch.testing.assert_close(without["embed"][:], lazy["embed"][:])


def test_a_name_stays_with_its_source(run, photos, tmp_path):
    run(small(photos))
    namesake = write_photos(tmp_path / "other/photos", 4)
    with pytest.raises(tp.TensorprepError, match="--name"):
        run(small(namesake))
    assert len(run(small(namesake), name="few")) == 4
    assert len(tp.open("photos")) == 24
