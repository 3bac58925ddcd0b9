import os
import re
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest
import torch
from prefect.server.api.server import SubprocessASGIServer
from prefect.task_runners import ProcessPoolTaskRunner

import tensorprep as tp
from tests import every_step
from tests.cluster.services import HOST, Proxy, dask_cluster
from tests.helpers import (
    artifacts,
    assert_same,
    cli_json,
    computed,
    eventually,
    gc,
    page_rows,
    refused,
    small,
    write_lines,
    write_photo,
    write_photos,
)

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("server")]


@pytest.fixture(scope="module")
def cluster(s3, tmp_path_factory):
    """Its second worker claims to have a GPU. Its `s3` notes the workers' requests alone."""
    with Proxy(s3.target) as proxy:
        own = {"AWS_ENDPOINT_URL": f"http://{HOST}:{proxy.server_port}"}
        envs = own, own | {"DASK_DISTRIBUTED__WORKER__RESOURCES__GPU": "1", "GAIN": "3"}
        with dask_cluster(tmp_path_factory.mktemp("dask"), envs) as running:
            running.s3 = proxy
            yield running
        proxy.shutdown()


@pytest.mark.parametrize(
    "steps",
    [
        {"load": {"size": 8}, "normalise": {}},
        {"load": {"size": 32, "keep": False}, "normalise": {}, "embed": {}},
    ],
)
def test_the_starting_process_reads_no_image(run, server, s3, bucket, cluster, tmp_path, steps):
    def on_cluster():
        s3.requests.clear()
        cluster.s3.requests.clear()
        with page_rows(64):
            options = {"store": f"{bucket}/store", "runner": cluster.address, "foreseen": False}
            data = run(tp.Pipeline(source=f"{bucket}/photos", steps=steps), **options)
        assert [
            r.path
            for r in s3.requests
            if re.search(r"(/|%2F)photos", r.path) and "store" not in r.path
        ] == []
        assert_same(data, run(tp.Pipeline(source=photos, steps=steps), foreseen=False))
        return data, Counter(r.path for r in cluster.s3.downloaded("/photos/"))

    photos = write_photos(tmp_path / "photos", 600, classes=["a", "b/1", "b/2"])
    (photos / "a/cut.png").write_bytes((photos / "a/0000.png").read_bytes()[:200])
    (photos / "notes.md").write_text("no image")
    s3.files.put(str(photos), f"{bucket}/photos", recursive=True, batch_size=8)
    data, downloads = on_cluster()
    assert (computed(data), len(downloads), set(downloads.values())) == (
        [600] * len(steps),
        602,
        {1},
    )
    names = Counter(name.split()[0] for name in server.tasks(data.summary["flow_run_id"]))
    assert (names["list"], names["read"], names["normalise:"]) == (5, 3, 3 * ("embed" not in steps))

    write_photo(photos / "a/new.png", 1000)
    (photos / "b/1/0001.png").rename(photos / "a/moved.png")
    s3.files.rm_file(f"{bucket}/photos/b/1/0001.png")
    for name in ("a/new.png", "a/moved.png"):
        s3.files.put_file(str(photos / name), f"{bucket}/photos/{name}")
    data, downloads = on_cluster()
    assert (computed(data)[0], computed(data)[-1] if "embed" in steps else 1) == (1, 1)
    assert sorted(downloads.values()) == [1, 1]


def test_flowers_from_s3_to_s3(run, server, s3, bucket, cluster, real_data):
    s3.files.put(str(real_data / "flowers"), f"{bucket}/flowers", recursive=True, batch_size=8)
    store = f"{bucket}/store"
    distant = run(f"{bucket}/flowers", store=store, runner=cluster.address, device="cpu")
    assert computed(distant) == [1000] * 3
    assert_same(distant, run(real_data / "flowers"))
    assert computed(run(real_data / "flowers", store=store, name="flowers")) == [0] * 3
    tasks = server.tasks(distant.summary["flow_run_id"])
    assert (len(tasks), tasks["embed 4/4: 250 rows"]) == (14 + 1 + 5, "Completed")  # 5 folders
    graph = server.get(f"/flow_runs/{distant.summary['flow_run_id']}/graph-v2")
    assert sum(not node["parents"] for _, node in graph["nodes"]) == 1


def test_every_kind_of_step_from_s3_to_s3(run, s3, bucket, cluster):
    for n in [*range(8), *range(100, 120)]:
        every_step.write_row(Path(f"set/{'ab'[n % 2]}/{n}.png"), n, n)
    s3.files.put("set", f"{bucket}/set", recursive=True, batch_size=8)
    pipeline, options = every_step.pipeline(f"{bucket}/set"), {"store": f"{bucket}/store"}
    distant = run(pipeline, runner=cluster.address, foreseen=False, **options)
    local = run(every_step.pipeline("set"), foreseen=False)
    assert_same(distant, local, tables=every_step.TABLES)
    torch.testing.assert_close(
        *(list(d.loader(column="tokenise", pack=16)) for d in (distant, local))
    )
    gc("--store", options["store"])
    assert set(computed(run(pipeline, **options))) == {0}


def test_parts_with_a_join_and_a_condition(run, s3, bucket, cluster):
    for part, start in {"old": 0, "new": 100}.items():
        write_photos(Path(part), 60, start=start)
        s3.files.put(part, f"{bucket}/{part}", recursive=True, batch_size=8)
    lines = (f"{n},{n % 3},Photo {n}" for n in range(160))
    write_lines("side.csv", ["file,quality,caption", *lines])

    def curated(root, **options):
        source = {"parts": {part: f"{root}/{part}" for part in ("old", "new")}}
        source |= {"join": {"path": "side.csv", "key": "file"}, "where": "quality > 0"}
        source |= {"fields": ["image", "caption"]}
        steps = {"image": {"use": "load", "size": 8}, "caption": {"use": "load"}}
        return run(tp.Pipeline(source=source, steps=steps), foreseen=False, **options)

    with page_rows(64):
        distant = curated(bucket, store=f"{bucket}/store", runner=cluster.address)
    assert_same(distant, local := curated("."))
    assert (len(distant), distant.meta) == (80, local.meta)


def test_workers_get_the_code_and_gpu_tasks_go_to_gpus(run, cluster, photos):
    Path("helpers.py").write_text("import functools\n@functools.cache\ndef gain():\n    return 2\n")
    Path("my_steps.py").write_text(
        "def double(batch):\n    from helpers import gain\n    return batch.float() * gain()\n"
        "def where(batch, device):\n    import distributed\n"
        "    return [str(distributed.get_worker().name)] * len(batch)\n"
    )
    write_photos(photos, 600, start=24)
    (photos / "cat/cut.png").write_bytes((photos / "cat/0000.png").read_bytes()[:200])
    steps = {"load": {"size": 8}, "double": {"use": "my_steps:double"}, "normalise": {}}
    steps["where"] = {"use": "my_steps:where"}
    data = run(tp.Pipeline(source=photos, steps=steps, runner=cluster.address), foreseen=False)
    assert torch.equal(data["double"][:], data["load"][:] * 2.0)
    assert set(data["where"][:]) == {"1"}
    assert [row["id"] for row in data.summary["rejected"]] == ["cat/cut.png"]
    assert computed(data) == [624] * 4


def test_arrays_a_network_and_failures_on_workers(run, cluster):
    def pipeline(**steps):
        return tp.Pipeline(source=torch.arange(40.0).view(20, 2), steps={"load": {}} | steps)

    network = pipeline(normalise={}, embed={"model": torch.nn.Linear(2, 3)})
    assert_same(run(network, runner=cluster.address), run(network, store="local"))
    for step, message in (
        (lambda batch: batch[:, 5], "'mine' failed on the row 0"),
        (lambda batch, device: batch * float(os.getenv("GAIN", "1")), "environment variables"),
    ):
        with pytest.raises(tp.TensorprepError, match=message):
            tp.run(pipeline(mine=step), runner=cluster.address, quiet=True)


def test_a_killed_worker_costs_only_its_partitions(run, s3, tmp_path):
    photos = write_photos(tmp_path / "photos", 2000)
    log = str(tmp_path / "log")

    def logged(batch):
        with open(log, "a") as file:
            file.write(f"{len(batch)}\n" if len(batch) > 1 else "")
        time.sleep(0.1)
        return batch

    step = {"use": logged, "version": 1, "batch_size": 50}
    pipeline = tp.Pipeline(source=photos, steps={"load": {"size": 8}, "logged": step})
    with dask_cluster(tmp_path) as own:

        def kill():
            eventually(lambda: len(artifacts("custom")) >= 3)
            own.workers[0].kill()

        (killer := threading.Thread(target=kill)).start()
        data = run(pipeline, runner=own.address, foreseen=False)
        killer.join()
        assert len(own.client.nthreads()) == 1
    assert torch.equal(data["logged"][:], data["load"][:])
    assert 2000 <= sum(map(int, Path(log).read_text().split())) <= 2000 + 250


def test_a_lost_worker_pays_for_no_answer_again(run, s3, service, tmp_path):
    client, flag = httpx.Client(base_url=service.url), str(tmp_path / "died")

    @tp.step(external=True, rate="200/s")
    def ask(text):
        return client.post("/", content=text).text

    @tp.step(version=1)
    def fatal_once(answers):
        if not os.path.exists(flag):
            Path(flag).touch()
            os._exit(1)
        return [len(answer) for answer in answers]

    steps = {"load": {}, "ask": ask, "length": fatal_once}
    pipeline = tp.Pipeline(source=[f"text {n}" for n in range(600)], steps=steps)
    with dask_cluster(tmp_path) as own:
        data = run(pipeline, runner=own.address, foreseen=False)
        assert len(own.client.nthreads()) == 1
    assert data["length"][:].tolist() == [len(service.answers[text][0]) for text in data["load"]]
    assert (service.calls.total(), service.times[-1] - service.times[0] > 2.9) == (600, True)


def test_a_run_gives_up_when_no_worker_is_left(server, s3, photos, tmp_path, capsys):
    def fatal(batch):
        os._exit(1)

    steps = {"load": {"size": 8}, "fatal": fatal}
    with dask_cluster(tmp_path, [{}]) as own, pytest.raises(tp.TensorprepError, match="within 3 s"):
        tp.run(tp.Pipeline(source=photos, steps=steps, runner={"address": own.address, "wait": 3}))
    assert "No Dask worker is left. The run waits 3 s" in capsys.readouterr().err
    assert len(artifacts("load")) == 1


def test_what_workers_cannot_reach_stops_the_run_before_any_work(run, cluster, photos):
    def cut_off(is_cut):
        def refuse(*_, **__):
            raise httpx.ConnectError("refused")

        httpx.Client.send = refuse if is_cut else httpx.sending

    with refused("cannot see the store"):
        tp.run(small(photos), runner=cluster.address, store="memory://own", quiet=True)
    cluster.client.run(lambda: setattr(httpx, "sending", httpx.Client.send))
    cluster.client.run(cut_off, True)
    try:
        with refused("cannot reach the Prefect server"):
            tp.run(small(photos), runner=cluster.address, quiet=True)
    finally:
        cluster.client.run(cut_off, False)
    assert artifacts("*") == []


@pytest.mark.parametrize(
    "runner",
    [
        "dask",
        "{cluster: distributed.LocalCluster, options: "
        f"{{n_workers: 1, silence_logs: 50, host: {HOST}, dashboard_address: '{HOST}:0'}}}}",
    ],
)
def test_clusters_that_a_run_starts(server, photos, runner):
    Path("p.yaml").write_text(f"source: photos\nrunner: {runner}\nsteps: {{load: {{size: 8}}}}")
    assert cli_json("run", "p.yaml")["steps"]["load"]["computed"] == 24


def test_any_prefect_task_runner(run, server, photos):
    pipeline = tp.Pipeline(source=photos, steps={"load": {"size": 8}, "negated": lambda x: 255 - x})
    data = run(pipeline, runner=ProcessPoolTaskRunner(max_workers=1))
    assert torch.equal(data["negated"][:], 255 - data["load"][:])
    assert server.tasks(data.summary["flow_run_id"])["negated 1/1: 24 rows"] == "Completed"
    assert not SubprocessASGIServer._instances  # Prefect has started no server of its own
    assert not {"PREFECT_API_URL", "PREFECT_API_AUTH_STRING"} & {*os.environ}
