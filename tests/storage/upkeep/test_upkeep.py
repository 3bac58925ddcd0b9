"""History, tags and gc."""

import errno
import fcntl
import json
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch

import tensorprep as tp
from tests.helpers import (
    PIXELS_ONLY,
    artifacts,
    assert_same,
    cli,
    cli_json,
    command,
    computed,
    gc,
    small,
    verify,
    write_photo,
    write_photos,
)


def pixels(source, **steps):
    return tp.Pipeline(source=source, steps=PIXELS_ONLY | steps)


def snapshot():
    files = (path for path in Path(".tensorprep").rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if path.name != "index.sqlite"}


@pytest.mark.slow
def test_ls_show_and_diff(run, photos):
    first = run(pixels(photos, normalise={}))
    write_photo(photos / "cat/new.png", 50)
    write_photo(photos / "cat/0000.png", 51)
    (photos / "cat/0002.png").unlink()
    (photos / "cat/0004.png").rename(photos / "cat/renamed.png")
    (photos / "dog/0001.png").rename(photos / "cat/0001.png")
    (photos / "dog/empty.png").touch()
    second = run(pixels(photos, load={"size": 20}, normalise={}))
    shutil.rmtree(photos)

    changes = cli_json("diff", "photos")
    assert cli_json("diff", f"photos@{changes['old']}", f"photos@{changes['new']}") == changes
    assert changes | {"resplit": []} == {
        "name": "photos",
        "old": first.version,
        "new": second.version,
        "added": ["cat/new.png"],
        "removed": ["cat/0002.png"],
        "edited": ["cat/0000.png"],
        "renamed": [
            {"from": "dog/0001.png", "to": "cat/0001.png"},
            {"from": "cat/0004.png", "to": "cat/renamed.png"},
        ],
        "relabelled": [{"id": "cat/0001.png", "from": "dog", "to": "cat"}],
        "resplit": [],
        "fields": {},
        "tables": {},
        "metadata": {},
        "steps": {"load": "size: 16 -> 20", "normalise": "load changed (size: 16 -> 20)"},
    }
    assert "cat/0001.png: dog -> cat" in cli("diff", "photos").stdout
    (listed,) = cli_json("ls")["datasets"]
    assert (listed["version"], listed["rows"], listed["versions"]) == (second.version, 24, 2)
    shown = cli_json("show", "photos")
    assert shown["steps"]["normalise"]["fitted"]["mean"] == second.stats()["mean"].tolist()
    assert shown["steps"]["load"]["bytes"] > 24 * 3 * 20 * 20
    assert [v["version"] for v in shown["history"]] == [second.version, first.version]
    assert "dog/empty.png: the file is empty" in cli("show", "photos").stdout
    assert_same(tp.open("photos", version=first.version[:6]), first)


def test_inserting_a_line_renames_no_row(run):
    for lines in ("1,a\n2,b\n3,b\n", "0,a\n1,a\n2,a\n3,b\n"):
        Path("t.csv").write_text(f"x,label\n{lines}")
        run(tp.Pipeline(source="t.csv", steps={"load": {}}))
    found = command("diff", "t")
    assert (found["added"], found["renamed"], found["edited"]) == (["0"], [], [])
    assert found["relabelled"] == [{"id": "2", "from": "b", "to": "a"}]


@pytest.mark.slow
def test_gc_keeps_the_latest_the_tagged_and_the_last_few(run, photos):
    versions = [run(pixels(photos, load={"size": size})).version for size in (8, 9, 10, 11)]
    cli("tag", f"photos@{versions[0]}", "paper")
    before = snapshot()
    foreseen = gc("--dry-run", keep=2)
    assert snapshot() == before
    done = gc(keep=2)
    assert foreseen | {"dry_run": False} == done
    assert done["versions_removed"] == [f"photos@{versions[1]}"]
    assert done["bytes_freed"] == sum(len(before[path]) for path in before.keys() - snapshot())
    assert [tp.open("photos", version=v)["load"].shape[-1] for v in ("paper", versions[2])] == [
        8,
        10,
    ]
    with pytest.raises(tp.TensorprepError, match="no single version"):
        tp.open("photos", version=versions[1])
    cli("tag", "photos", "paper", "--delete")
    assert "Dropped 2 versions" in cli("gc", "--keep", "0", "--grace", "0").stdout
    assert (len(artifacts("load")), verify()["ok"]) == (1, True)


@pytest.mark.slow
def test_gc_merges_under_an_open_version(run, photos):
    steps = {
        "pair": lambda b, labels: (b[:, 0].bfloat16(), labels + 5),
        "text": lambda b: ["é"] * len(b),
    }
    for day in range(3):
        write_photos(photos, 2, start=100 + 2 * day)
        training = run(pixels(photos, **steps))
    for path in sorted(photos.glob("*/00*"))[:20]:
        path.unlink()
    expected = run(pixels(photos, **steps), store="fresh")
    latest = run(pixels(photos, **steps), max_removed=1)
    whole = run(pixels(photos, **steps), store="fresh")["load"][:]
    dataset = training.dataset(column="load")
    first_row = dataset[0][0]
    del training
    assert gc()["files_merged"] == 9
    assert (len(artifacts("load")), len(artifacts("custom"))) == (1, 2)
    assert torch.equal(dataset[0][0], first_row)
    assert len(list(torch.utils.data.DataLoader(dataset))) == 30
    del dataset
    assert len(gc()["versions_removed"]) == 1
    assert len(torch.load(artifacts("load")[0], weights_only=True)["keys"]) == 10
    assert_same(latest, expected)
    assert torch.equal(latest["load"][:], whole)
    assert torch.equal(next(iter(latest.loader(column="pair")))[1], latest.labels + 5)
    assert computed(run(pixels(photos, **steps))) == [0, 0, 0]
    assert gc()["files_merged"] == 0


def test_gc_spares_what_is_recent_in_use_or_not_its_own(run, photos):
    run(pixels(photos, load={"size": 8}))
    run(pixels(photos))
    folder = Path(".tensorprep/artifacts/load")
    abandoned, busy = folder / f".{'a' * 16}.tmp", folder / f".{'b' * 16}.tmp"
    foreign = [folder / "mine.pt", folder / "notes.tmp", Path(".tensorprep/versions/model.pt")]
    for path in (abandoned, busy, *foreign):
        path.write_text("x")
    assert (gc(grace="1h")["recent_files"], abandoned.exists()) == (1, True)
    with busy.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        gc()
    assert [path.exists() for path in (abandoned, busy, *foreign)] == [False] + [True] * 4


@pytest.mark.slow
def test_gc_in_the_middle_of_a_run_takes_nothing_from_it(run, photos):
    @tp.step(version=1)
    def interrupted(batch):
        gc(keep=0)
        return batch

    run(pixels(photos))
    run(pixels(photos, load={"size": 8}))
    assert computed(run(pixels(photos, mine=interrupted))) == [0, 24]
    assert verify()["ok"]


@pytest.mark.slow
def test_a_frozen_fit_lasts_as_long_as_its_dataset(run, photos):
    def frozen(size, **options):
        pipeline = pixels(photos, load={"size": size}, normalise={"freeze": True})
        return run(pipeline, **options).stats()["mean"].tolist()

    frozen(8)
    write_photos(photos, 8, start=24)
    fitted = {8: frozen(8, refit=True)}
    fitted[9] = frozen(9, refit=True)
    for turn, size in enumerate((8, 9, 8)):
        gc(keep=0)
        assert len(command("show", "photos")["history"]) == 1
        assert verify()["ok"]
        write_photos(photos, 8, start=100 + 8 * turn)
        assert frozen(size) == fitted[size]
    for part in ("refs", "runs"):
        shutil.rmtree(f".tensorprep/{part}/photos")
    gc()
    assert artifacts("*") == []


@pytest.fixture
def fragmented(run, photos):
    """An old version to drop, and small files to merge."""
    run(pixels(photos, load={"size": 64}))
    for day in range(3):
        latest = run(pixels(write_photos(photos, 2, start=100 + 2 * day), load={"size": 48}))
    return latest


@pytest.mark.slow
def test_gc_frees_space_where_nothing_can_be_written(fragmented):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    done = cli_json("gc", "--keep", 1, "--grace", 0, preexec_fn=limit)
    assert (done["files_unmerged"], len(artifacts("load"))) == (3, 3)
    assert done["bytes_freed"] > 24 * 3 * 64 * 64
    assert verify()["ok"]


def test_gc_merges_only_what_it_has_room_for(fragmented, monkeypatch):
    usage = shutil.disk_usage(".")
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
        done = gc()
    assert (done["files_merged"], done["files_unmerged"], len(artifacts("load"))) == (2, 1, 2)
    assert (gc()["files_merged"], len(artifacts("load")), verify()["ok"]) == (2, 1, True)


def test_locks_by_the_rules_of_nfs(run, photos, monkeypatch):
    def flock(file, operation, real=fcntl.flock):
        mode = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
        refused = {fcntl.LOCK_SH: os.O_WRONLY, fcntl.LOCK_EX: os.O_RDONLY}
        if mode == refused.get(operation & ~fcntl.LOCK_NB):
            raise OSError(errno.EBADF, "Bad file descriptor")
        return real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    is_open = run(pixels(photos, load={"size": 8}))
    run(pixels(photos, load={"size": 9}))
    run(pixels(photos))
    done = gc()
    assert (len(done["versions_removed"]), done["versions_open"]) == (1, 1)
    monkeypatch.setattr(os, "access", lambda *_: False)  # the manifest is another user's
    assert gc()["versions_open"] == 1
    assert len(is_open["load"][:]) == 24


@pytest.mark.slow
def test_unkept_pixels_never_reach_the_disk(run, photos):
    kept = run(small(photos), store="kept")
    lean = run(small(photos, load={"size": 32, "keep": False}))
    assert (artifacts("load"), lean.columns) == ([], ["embed"])
    torch.testing.assert_close(lean["embed"][:], kept["embed"][:])
    write_photos(photos, 2, start=24)
    gc()
    assert computed(run(small(photos, load={"size": 32, "keep": False}))) == [2, 2, 2]
    assert command("show", "photos")["steps"]["load"]["bytes"] == 0


@pytest.mark.slow
def test_plan_estimates_the_disk_and_a_run_that_cannot_fit_does_not_start(run, photos):
    needed = tp.plan(photos)["disk"]["needed"]
    run(photos)
    assert needed == pytest.approx(sum(path.stat().st_size for path in artifacts("*")), rel=0.02)
    Path("vast.yaml").write_text(
        "source: photos\nsteps: {load: {size: 8192}, augment: {transforms: RandomInvert, "
        "epochs: 1000}, normalise: {save_as: float32}}"
    )
    write_photos(photos, 200, start=24)
    assert "keep: false" in cli("run", "vast.yaml", code=1).stderr
    assert len(artifacts("load")) == 1


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/b", "..", ".", "a\\b", "a\0", "x" * 500])
def test_names_cannot_leave_the_store(run, photos, name, tmp_path):
    run(pixels(photos))
    before = sorted(tmp_path.parent.rglob("out*"))
    for attempt in (
        lambda: tp.run(photos, name=name),
        lambda: tp.Pipeline(source=photos, steps={name: {"use": "load"}}),
        lambda: tp.open(name),
        lambda: tp.open("photos", version=name),
        lambda: command("tag", "photos", name),
        lambda: command("tag", "photos", name, "--delete"),
    ):
        with pytest.raises(tp.TensorprepError, match="cannot name"):
            attempt()
    assert sorted(tmp_path.parent.rglob("out*")) == before


@pytest.mark.slow
def test_a_newer_format_is_refused_untouched(run, photos):
    run(pixels(photos))
    Path(".tensorprep/tensorprep-store.json").write_text(json.dumps({"format": 4}))
    before = snapshot()
    for line in (["run", photos], ["gc"], ["ls"], ["verify"]):
        assert "Upgrade tensorprep" in cli(*line, code=1).stderr
    assert snapshot() == before


def test_gc_and_verify_make_no_store():
    for name in ("gc", "verify"):
        assert "no store" in cli(name, code=2).stderr
    assert os.listdir() == []
