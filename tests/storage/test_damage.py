"""Never wrong data: a reader gets a clear error, and a run heals the store."""

import ctypes
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import tensorprep as tp
from tests.helpers import (
    PIXELS_ONLY,
    Trap,
    artifacts,
    assert_same,
    cli,
    cli_json,
    command,
    computed,
    flip,
    reasons,
    rot,
    verify,
    write_photo,
    write_photos,
)

INDEX = Path(".tensorprep/index.sqlite")
DAMAGE = {
    "flipped": flip,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-200]),
    "deleted": Path.unlink,
    "trapped": lambda path: torch.save({"data": Trap()}, path),
}


@pytest.fixture
def pipeline(photos):
    return tp.Pipeline(source=photos, steps=PIXELS_ONLY | {"normalise": {}})


@pytest.fixture
def expected(run, pipeline, photos):
    """Leaves a store of two versions, whose second added 3 rows."""
    run(pipeline)
    write_photos(photos, 3, start=24)
    run(pipeline)
    return run(pipeline, store="sound")


def read_all():
    data = tp.open("photos")
    return [data[column][:] for column in data.columns]


def smallest(kind):
    return min(artifacts(kind), key=lambda path: path.stat().st_size).resolve()


@pytest.mark.parametrize("index_is_lost", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_artifact(run, pipeline, expected, damage, index_is_lost):
    DAMAGE[damage](path := smallest("load"))
    if index_is_lost:
        INDEX.unlink()
    named = path.parent if index_is_lost and damage == "deleted" else path
    with pytest.raises(tp.TensorprepError, match=r"3 rows .* Run the dataset's pipeline"):
        read_all()
    (problem,) = verify()["problems"]
    assert (problem["path"], problem["versions"]) == (str(named), [f"photos@{expected.version}"])
    healed = run(pipeline)
    assert (computed(healed)[0], reasons(healed)[0]) == (3, "3 rows lost or damaged in the store")
    assert_same(healed, expected)
    assert verify()["ok"]
    assert not Path("sprung").exists()


@pytest.mark.parametrize("damage", ["flipped", "deleted"])
@pytest.mark.parametrize("part", ["manifest", "statistics", "ref", "record"])
def test_other_damaged_files(run, pipeline, expected, damage, part):
    store, shown = Path(".tensorprep").resolve(), command("show", "photos")
    path = {
        "manifest": store / f"versions/{shown['version']}.pt",
        "statistics": next(store.glob(f"artifacts/*/{shown['steps']['normalise']['key']}/*")),
        "ref": store / "refs/photos/latest.json",
        "record": max(store.glob("runs/photos/*Z-*")),
    }[part]
    DAMAGE[damage](path)
    with pytest.raises(tp.TensorprepError, match=path.name):
        read_all()
    assert [problem["path"] for problem in verify()["problems"]] == [str(path)]
    healed = run(pipeline)
    assert computed(healed)[0] == 0
    assert_same(healed, expected)
    assert verify()["ok"]


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(os.urandom(9000)), flip]
)
def test_a_lost_index_costs_no_rows(run, pipeline, expected, damage):
    damage(INDEX)
    assert_same(tp.open("photos"), expected)
    assert computed(run(pipeline)) == [0, 0]


@pytest.mark.slow
def test_verify_finds_rot_that_leaves_no_trace(run, pipeline, expected):
    rot(path := smallest("load"), lambda: tp.plan(pipeline))
    assert str(path) in cli("verify", code=1).stdout
    assert computed(run(pipeline))[0] == 3
    assert cli_json("verify")["ok"]


@pytest.mark.slow
def test_an_open_reader_notices_a_write_in_place(expected):
    column = tp.open("photos")["load"]
    assert len(column[:]) == 27
    time.sleep(1.05)  # it looks once a second
    flip(smallest("load"))
    with pytest.raises(tp.TensorprepError, match="checksum"):
        column[:]


def as_ordinary_user():
    """Root may read and write anything, unless it gives up those two powers."""
    if os.geteuid() == 0:
        drop_from_bounding_set, dac_override, dac_read_search = 24, 1, 2
        for power in (dac_override, dac_read_search):
            assert ctypes.CDLL(None).prctl(drop_from_bounding_set, power, 0, 0, 0) == 0


@pytest.fixture
def file(expected):
    Path("p.yaml").write_text(
        "name: photos\nsource: photos\nsteps: {load: {size: 16}, normalise: {}}"
    )
    return "p.yaml"


@pytest.mark.slow
def test_a_full_disk_loses_nothing(file, expected, photos):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    write_photos(photos, 200, start=100)
    assert "Free some space" in cli("run", file, code=1, preexec_fn=limit).stderr
    assert_same(tp.open("photos"), expected)
    assert not list(Path(".tensorprep").rglob("*.tmp"))
    assert cli_json("run", file)["steps"]["load"]["computed"] == 200


@pytest.mark.slow
def test_a_read_only_store_can_be_read(file, expected):
    subprocess.run(["chmod", "-R", "a-w", ".tensorprep"], check=True)
    user = {"preexec_fn": as_ordinary_user}
    assert "permissions" in cli("run", file, code=1, **user).stderr
    assert "permissions" in cli("gc", code=1, **user).stderr
    assert cli_json("verify", **user)["ok"]
    reading = "import tensorprep as tp; tp.save(tp.open('photos')['normalise'][:], 'read.pt')"
    subprocess.run([sys.executable, "-c", reading], check=True, **user)
    assert torch.equal(tp.load("read.pt"), expected["normalise"][:])


@pytest.mark.slow
def test_an_unreadable_file_fails_the_run_and_is_not_rejected(file, expected, photos):
    (locked := write_photo(photos / "cat/locked.png", 99)).chmod(0)
    assert "locked.png" in cli("run", file, code=1, preexec_fn=as_ordinary_user).stderr
    assert tp.open("photos").version == expected.version
    locked.chmod(0o644)
    assert cli_json("run", file)["rows"] == 28


@pytest.mark.parametrize("change", ["edited", "removed"])
def test_a_file_that_changes_in_mid_run(run, tmp_path, change):
    photos = write_photos(tmp_path / "photos", 300)

    def meddle(batch):
        if not Path("done").exists():
            Path("done").touch()
            late = Path("photos/dog/0299.png")
            late.unlink() if change == "removed" else late.write_bytes(
                Path("other.png").read_bytes()
            )
        return batch

    write_photo("other.png", 1000)
    pipeline = tp.Pipeline(source=photos, steps=PIXELS_ONLY | {"meddle": meddle})
    data = run(pipeline, foreseen=False)
    assert "0299.png" in data.summary["warnings"][0]
    assert_same(data, run(pipeline, store="afresh"))
