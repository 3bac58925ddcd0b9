"""Devices and limits that this machine lacks, as fakes."""

import os
from pathlib import Path

import pytest
import torch

import tensorprep as tp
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


@pytest.mark.parametrize(
    ("own", "files", "expected"),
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
def test_limits_under_both_versions_of_cgroups(monkeypatch, own, files, expected):
    from tensorprep.tasks import machine  # no public name shows these numbers

    texts = {f"/sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    texts["/proc/self/cgroup"] = own

    def read_text(path):
        if str(path) not in texts:
            raise FileNotFoundError
        return texts[str(path)]

    with monkeypatch.context() as fake:
        fake.setattr(Path, "read_text", read_text)
        fake.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
        fake.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**22, "SC_PAGE_SIZE": 4096}.get)
        assert (machine.usable_cores(), machine.usable_memory()) == expected
