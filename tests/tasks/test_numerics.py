"""Neither the caller's torch settings nor a device's limits change what a key stands for."""

import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import tensorprep as tp
from tests.helpers import assert_same, write_lines
from tests.tasks.models.tiny_models import saved_timm, timm_network

backends = torch.backends
KERNELS = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
KERNELS += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
ROWS = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)


@contextmanager
def older_switch():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


@contextmanager
def newer_switch():
    backends.mkldnn.matmul.fp32_precision, backends.fp32_precision = "bf16", "tf32"
    try:
        yield
    finally:
        backends.mkldnn.matmul.fp32_precision = backends.fp32_precision = "none"
        backends.cudnn.allow_tf32 = True


def precisions():
    return [kernel.fp32_precision for kernel in KERNELS]


@tp.step(version="1")
def with_shortcuts(batch):
    """How many kernels may round, which shows on any processor."""
    return torch.full((len(batch), 1), sum(p in ("tf32", "bf16") for p in precisions()))


@pytest.mark.parametrize("setting", [older_switch, newer_switch])
def test_fp32_is_computed_in_full(run, setting):
    network = torch.nn.Linear(256, 256)
    steps = {"load": {}, "embed": {"model": network}, "rounding": {"use": with_shortcuts}}
    expected = network(torch.from_numpy(ROWS))
    with setting():
        chosen = precisions()
        data = run(tp.Pipeline(source=ROWS, steps=steps))
        served = data.transform(ROWS, column="embed")
        assert precisions() == chosen
    assert not data["rounding"][:].any()
    for found in (data["embed"][:], served):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_the_default_dtype_does_not_reach_a_transform(run, photos):
    augment = {
        "transforms": [{"ColorJitter": {"brightness": 0.5}}, {"RandomRotation": {"degrees": 40}}]
    }
    steps = {"load": {"size": 16}, "augment": augment}
    pipeline = tp.Pipeline(source=photos, steps=steps)
    torch.set_default_dtype(torch.float64)
    try:
        data = run(pipeline)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(data, run(pipeline, store="other"))


def test_a_network_that_sets_the_default_dtype_does_so_for_the_steps_above_it(run):
    lines = ["import torch", "torch.set_default_dtype(torch.float64)", "net = torch.nn.Tanh()"]
    write_lines("wide_net.py", lines)
    steps = {"load": {}, "ones": lambda x: torch.ones(x.shape), "embed": {"model": "wide_net:net"}}
    try:
        data = run(tp.Pipeline(source=ROWS, steps=steps), foreseen=False)
    finally:
        torch.set_default_dtype(torch.float32)
    assert data["ones"].dtype == torch.float64


@pytest.fixture
def mps(monkeypatch):
    """It keeps tensors on the CPU, refuses float64, and notes how many threads send at once."""
    move, sending, crowds = torch.Tensor.to, set(), []

    def to(tensor, *arguments, **options):
        if getattr(next(iter(arguments), None), "type", None) != "mps":
            return move(tensor, *arguments, **options)
        if tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        sending.add(threading.get_ident())
        time.sleep(0.005)
        crowds.append(len(sending))
        sending.discard(threading.get_ident())
        return tensor

    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.Tensor, "to", to)
    return crowds


def test_mps_is_used_by_one_thread_at_a_time(run, photos, mps):
    embed = {"model": saved_timm(timm_network(5)), "batch_size": 1}
    steps = {"load": {}, "normalise": {}, "embed": embed}
    run(tp.Pipeline(source=photos, steps=steps), device="mps", workers=4)
    assert set(mps) == {1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mps_is_sent_no_float64(run, mps, dtype):
    network, rows = torch.nn.Linear(256, 4, dtype=dtype), ROWS.astype(np.float64)
    data = run(
        tp.Pipeline(source=rows, steps={"load": {}, "embed": {"model": network}}), device="mps"
    )
    torch.testing.assert_close(data["embed"][:], network(torch.from_numpy(rows).to(dtype)).float())
    assert bool(mps) == (dtype == torch.float32)  # a float64 network stays on the CPU
