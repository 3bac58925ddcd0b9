"""Devices and limits that this machine lacks, as fakes."""

import os
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import tensorprep as tp
from tensorprep.tasks.core.runtime import devices
from tests.helpers import refused

GIB = 2**30


@pytest.mark.parametrize("is_available", [False, True])
def test_a_cuda_device_that_is_counted_but_does_not_start(run, monkeypatch, is_available):
    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    pipeline = tp.Pipeline(
        source=torch.rand(20, 2),
        steps={"load": {}, "where": lambda b, device: [str(device)] * len(b)},
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    monkeypatch.setattr(torch.cuda, "init", start)
    assert set(run(pipeline)["where"][:]) == {"cpu"}
    with refused("'cuda' is not available"):
        run(pipeline, device="cuda")


def test_a_run_with_no_step_for_a_gpu_leaves_cuda_alone(run, monkeypatch):
    started = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("is_available", "init", "current_device"):  # each starts the driver
        monkeypatch.setattr(torch.cuda, name, lambda name=name: started.append(name))
    steps = {"load": {}, "twice": lambda batch: batch * 2, "normalise": {}}
    for device in ("auto", "cuda"):
        pipeline = tp.Pipeline(source=torch.rand(20, 2), steps=steps, name=device)
        assert run(pipeline, device=device).transform(torch.ones(1, 2)).shape == (1, 2)
    assert started == []


def test_cuda_is_the_callers_gpu_on_every_thread_and_has_one_stream(monkeypatch):
    caller, entered = threading.get_ident(), []
    fakes = {
        "is_available": lambda: True,
        "init": lambda: None,
        "device_count": lambda: 4,
        "current_device": lambda: 2 if threading.get_ident() == caller else 0,
        "default_stream": lambda device: f"the stream of {device}",
        "stream": lambda stream: nullcontext(entered.append(stream)),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    chosen = str(devices.choose_device("auto"))

    def task():
        with devices.own_stream(devices.choose_device(chosen)):
            pass

    for _ in range(3):
        (thread := threading.Thread(target=task)).start()
        thread.join()
    assert entered == ["the stream of cuda:2"] * 3


PINNED = """
import os
import torch

seen_on_import = os.environ.get("CUDA_VISIBLE_DEVICES")

if __name__ == "__main__":
    import distributed
    from tensorprep.flows.execute.dask import _cluster
    from tensorprep.flows.spec.runner import DaskSpec

    torch.cuda.device_count = lambda: 2
    with _cluster(DaskSpec()) as cluster, distributed.Client(cluster) as client:
        client.wait_for_workers(2)
        seen = client.run(lambda: __import__("sys").modules["__main__"].seen_on_import)
        try:
            distributed.Client(cluster.scheduler_address, timeout=2)
        except (OSError, TypeError):
            print("It takes a certificate.")
    print(sorted(seen.values()), os.environ["CUDA_VISIBLE_DEVICES"])
"""


@pytest.mark.cluster
def test_a_local_cluster_is_closed_and_pins_its_gpus_before_the_script_is_imported():
    Path("script.py").write_text(PINNED)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "5,7"}
    printed = subprocess.check_output([sys.executable, "script.py"], env=env, text=True)
    assert printed.splitlines() == ["It takes a certificate.", "['5', '7'] 5,7"]


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": GIB}, (3, GIB)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (64, 16 * GIB)),
        (
            "0::/job/step",
            {"job/cpu.max": "200000 100000", "job/step/memory.max": GIB, "job/memory.max": 2 * GIB},
            (2, GIB),
        ),
        (
            "4:cpu,cpuacct:/docker/1\n5:memory:/job",
            {
                "cpu/cpu.cfs_quota_us": 50000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/job/memory.limit_in_bytes": GIB,
            },
            (1, GIB),
        ),
        (
            "4:cpu,cpuacct:/",
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 9223372036854771712,
            },
            (64, 16 * GIB),
        ),
    ],
)
def test_limits_under_both_versions_of_cgroups(monkeypatch, groups, files, expected):
    from tensorprep.tasks.core.runtime import machine  # no public name shows these numbers

    texts = {f"/sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    texts["/proc/self/cgroup"] = groups

    def read_text(path):
        if str(path) not in texts:
            raise FileNotFoundError
        return texts[str(path)]

    with monkeypatch.context() as fake:
        fake.setattr(Path, "read_text", read_text)
        fake.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
        fake.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**22, "SC_PAGE_SIZE": 4096}.get)
        assert (machine.usable_cores(), machine.usable_memory()) == expected
