import itertools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import tensorprep as tp
from tensorprep.storage.format.names import new_run_id
from tensorprep.storage.store import Store
from tests import jobs
from tests.helpers import (
    assert_same,
    cli,
    cli_json,
    command,
    computed,
    gc,
    verify,
    write_photo,
    write_photos,
)

pytestmark = pytest.mark.cluster


def pixels(source, size=16):
    return tp.Pipeline(source=source, steps={"load": {"size": size}, "normalise": {}})


def test_a_large_bucket_lists_whole_and_a_rerun_downloads_nothing(run, s3, bucket, tmp_path):
    photos = write_photos(tmp_path / "photos", 1100)
    write_photo(photos / "cat/.hidden/a.png", 1)
    write_photo(photos / "cat/é #1?.png", 2000)
    s3.files.put(str(photos), f"{bucket}/photos", recursive=True, batch_size=8)
    options = {"store": f"{bucket}/store"}
    data = run(pixels(f"{bucket}/photos"), **options)
    assert (len(data), data.summary["ignored"]) == (1101, 1)
    assert_same(data, run(pixels(photos)))

    s3.requests.clear()
    assert computed(run(pixels(f"{bucket}/photos"), foreseen=False, **options)) == [0, 0]
    assert s3.downloaded("/photos/cat") + s3.downloaded("/photos/dog") == []
    assert sum("%2Fphotos%2F" in r.path and "store" not in r.path for r in s3.requests) == 2

    s3.files.put_file(str(write_photo("other.png", 2001)), f"{bucket}/photos/cat/0000.png")
    edited = run(pixels(f"{bucket}/photos"), **options)
    assert edited.summary["steps"]["load"]["reason"] == "1 edited row"
    stored = s3.files.cat(s3.files.find(f"{bucket}/store"))
    assert not any(b"test-secret" in content for content in stored.values())


def test_two_runs_into_one_bucket_pay_once(run, s3, bucket, service):
    pipeline, store = jobs.asking(service.url, 60), f"{bucket}/store"
    with ThreadPoolExecutor() as pool:
        one, other = pool.map(lambda n: tp.run(pipeline, store=store, name=n, quiet=True), "ab")
    assert one["ask"][:] == other["ask"][:]
    gc("--store", store)
    run(jobs.asking(service.url, 61), store=store, name="a")
    assert service.calls.total() == 61


def test_a_table_in_a_bucket(run, s3, bucket):
    for lines in (30, 31):
        Path("t.csv").write_text(
            "x,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(lines))
        )
        s3.files.put_file("t.csv", f"{bucket}/t.csv")
        assert_same(run(f"{bucket}/t.csv"), run("t.csv", store="local"))
    s3.requests.clear()
    run(f"{bucket}/t.csv")
    assert s3.downloaded("t.csv") == []


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_from_a_cache_of_a_quarter(run, s3, bucket, tmp_path, monkeypatch, workers):
    inputs = torch.arange(5120.0)[:, None].repeat(1, 1024)
    steps = {"load": {"keep": False}, "same": lambda batch: batch}
    run(tp.Pipeline(source=inputs, steps=steps, split={"train": 1}), store=bucket)
    shutil.rmtree(tmp_path / "cache")
    cap = inputs.nbytes // 4
    monkeypatch.setenv("TENSORPREP_CACHE_SIZE", str(cap))
    s3.requests.clear()
    loader = tp.open("data", store=bucket).loader("train", num_workers=workers)
    loader.state_dict()
    assert sum(r.bytes for r in s3.downloaded("/artifacts/")) < inputs.nbytes / 20  # the index

    s3.requests.clear()
    seen, peak = [], 0
    for batch, _ in loader:
        seen += batch[:, -1].long().tolist()
        with suppress(FileNotFoundError):
            peak = max(peak, sum(p.stat().st_size for p in tmp_path.glob("cache/artifacts/*")))
    assert seen != sorted(seen) == list(range(5120))
    assert 0 < peak <= cap
    assert sum(r.bytes for r in s3.downloaded("/artifacts/")) < 1.2 * inputs.nbytes
    assert torch.equal(tp.open("data", store=bucket)["same"][seen], inputs[seen])

    def share(rank):
        group = {"is_initialized": lambda: True, "get_rank": lambda: rank}
        with patch.multiple("torch.distributed", **group, get_world_size=lambda: 3):
            return list(tp.open("data", store=bucket).loader("train").sampler)

    shares = share(0) + share(1) + share(2)
    assert (len(shares), set(shares)) == (5121, set(range(5120)))


def test_throttling_and_dropped_connections_are_retried(run, s3, bucket, photos):
    s3.files.put(str(photos), f"{bucket}/photos", recursive=True)
    s3.faults += ["throttle", *[None] * 9, "drop", *[None] * 9] * 4
    data = run(pixels(f"{bucket}/photos"), store=f"{bucket}/store", foreseen=False)
    assert s3.faults == []
    assert_same(data, run(pixels(photos)))


@pytest.mark.parametrize("fault", ["expired", "short"])
def test_a_fault_at_each_request_costs_no_file(run, s3, bucket, photos, tmp_path, fault):
    expected = run(pixels(photos, 8), store=bucket)
    command("tag", "photos", "paper", "--store", bucket)
    run(pixels(photos), store=bucket)

    def stored():  # a reader's claim goes whenever Python collects that reader
        return [path for path in s3.files.find(bucket) if not path.endswith(".claim")]

    before = stored()
    for sound in itertools.count():
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # as on a second machine
        s3.faults += [fault] * 999 + [None] * sound
        with suppress(tp.TensorprepError):
            tp.plan(pixels(photos, 8), store=bucket)
        has_struck, s3.faults[:] = len(s3.faults) < 999, []
        command("gc", "--keep", 1, "--grace", 0, "--store", bucket)
        assert stored() == before
        if not has_struck:
            break
    assert sound > 15
    assert_same(tp.open("photos@paper", store=bucket), expected)


def test_a_frozen_fit_outlives_gc_in_a_bucket(run, bucket, photos):
    def frozen(size, **options):
        steps = {"load": {"size": size}, "normalise": {"freeze": True}}
        return run(tp.Pipeline(source=photos, steps=steps), store=bucket, **options).stats()["mean"]

    first = frozen(8)
    frozen(9, refit=True)
    assert len(gc("--store", bucket)["versions_removed"]) == 1
    write_photos(photos, 8, start=24)
    assert torch.equal(frozen(8), first)


def test_two_writers_lose_no_version(run, s3, bucket, photos):
    record = Store(run(pixels(photos), store=bucket).summary["store"]).find_run("photos")
    for _ in range(5):
        runs = [replace(record, id=new_run_id(), version=f"{n:012}") for n in range(4)]
        writers = [
            threading.Thread(target=Store(bucket).commit, args=("photos", r, {})) for r in runs
        ]
        for action in (threading.Thread.start, threading.Thread.join):
            for writer in reversed(writers):
                action(writer)
        assert Store(bucket).run_ids("photos")[:4] == [r.id for r in reversed(runs)]
        assert Store(bucket).ref("photos").run == runs[-1].id


def test_damage_verify_and_gc_in_a_bucket(run, s3, bucket, photos, tmp_path):
    run(pixels(photos, 8), store=bucket)
    expected = run(pixels(photos))
    run(pixels(photos), store=bucket)
    assert len(gc("--store", bucket)["versions_removed"]) == 1
    (name,) = s3.files.find(f"{bucket}/artifacts/load")
    content = bytearray(s3.files.cat_file(name))
    content[len(content) // 2] ^= 1
    s3.files.pipe_file(name, bytes(content))
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(tp.TensorprepError, match="checksum"):
        tp.open("photos", store=bucket)["load"][:]
    assert [p["path"] for p in verify("--store", bucket)["problems"]] == [f"s3://{name}"]
    assert_same(run(pixels(photos), store=bucket), expected)
    assert cli_json("verify", "--store", bucket)["ok"]
    assert cli_json("ls", "--store", bucket)["datasets"][0]["version"] == expected.version


def test_mistakes_in_urls(s3, bucket):
    for arguments in (["s3://key:hunter2@data/x"], [".", "--store", "s3://key:hunter2@data/x"]):
        shown = cli("run", *arguments, "--json", code=2)
        assert "hunter2" not in shown.stdout + shown.stderr
        assert "plain URL" in json.loads(shown.stdout)["error"]
    assert "nothing at" in cli("plan", f"{bucket}/absent", code=2).stderr


def test_a_new_image_is_downloaded_once(run, s3, bucket, photos):
    s3.files.put(str(photos), f"{bucket}/photos", recursive=True)
    s3.requests.clear()
    data = run(pixels(f"{bucket}/photos"), foreseen=False)
    assert (len(s3.downloaded("/photos/")), computed(data)) == (24, [24, 24])
    assert_same(data, run(pixels(photos), store="local"))


def test_other_artifacts_cost_a_small_run_no_request(run, s3, bucket, photos, tmp_path):
    def requests(store):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # as on a second machine
        s3.requests.clear()
        run(pixels(photos), store=store, foreseen=False)
        return len(s3.requests)

    for store in ("alone", "beside"):
        run(pixels(photos, 8), store=f"{bucket}/{store}", name="other")
    (name,) = s3.files.find(f"{bucket}/beside/artifacts/load")
    content, folder = s3.files.cat_file(name), name.rpartition("/")[0]
    s3.files.pipe({f"{folder}/{number:032x}.pt": content for number in range(2000)}, batch_size=8)
    assert requests(f"{bucket}/beside") == requests(f"{bucket}/alone")


def test_a_version_is_copied_there_and_back_and_removed(run, bucket, photos):
    data = run(pixels(photos))
    command("copy", "photos", there := f"{bucket}/store")
    assert_same(tp.open("photos", store=there), data)
    assert computed(run(pixels(photos), store=there)) == [0, 0]
    write_photos(photos, 2, start=24)
    run(pixels(photos), store=there)
    command("tag", f"photos@{data.version}", "latest", "--store", there)
    gc("--store", there)
    command("copy", "photos", "back", "--store", there)
    assert_same(tp.open("photos", store="back"), data)
    assert command("show", "photos", "--store", "back")["settings"]["source"]["path"] == str(photos)
    command("rm", "photos", "--yes", "--store", there)
    assert command("ls", "--store", there)["datasets"] == []
