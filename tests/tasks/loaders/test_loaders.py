import datetime
import json
import pickle
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils import data as td

import tensorprep as tp

INPUTS = torch.arange(400.0).view(100, 4)
TARGETS = (torch.arange(100) >= 90).long()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    source = {"train": (INPUTS, TARGETS), "val": (-1 - INPUTS[:11], TARGETS[:11])}
    steps = {"load": {}, "normalise": {}}
    pipeline = tp.Pipeline(source=source, steps=steps, loaders={"column": "load"})
    return tp.run(pipeline, store=tmp_path_factory.mktemp("store"), quiet=True)


def numbers(batches):
    return [int(row[0]) // 4 for inputs, _ in batches for row in inputs]


def seeded():
    return torch.Generator().manual_seed(3)


def firsts_only(samples):
    return samples[0]


def note_worker(number):
    Path(f"worker-{number}").touch()


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 9},
        lambda: {"batch_size": 9, "drop_last": True},
        lambda: {"batch_size": None},
        lambda: {"batch_size": 9, "shuffle": True, "generator": seeded()},
        lambda: {"batch_size": 9, "sampler": td.SubsetRandomSampler(range(50), seeded())},
        lambda: {"batch_sampler": [[3, 1], [99], [5, 5, 5]]},
        lambda: {"batch_size": 9, "collate_fn": firsts_only},
        lambda: {"batch_size": 9, "pin_memory": True, "pin_memory_device": ""},
        lambda: {"batch_size": 9, "num_workers": 2, "prefetch_factor": 1, "timeout": 60},
        lambda: {"batch_size": 9, "num_workers": 1, "persistent_workers": True},
    ],
)
def test_batches_equal_those_of_a_stock_loader(data, options):
    ours = data.loader("train", **{"shuffle": False} | options())
    stock = td.DataLoader(td.TensorDataset(INPUTS, TARGETS), **options())
    assert isinstance(ours, td.DataLoader)
    assert len(ours) == len(stock)
    for _ in range(2):
        torch.testing.assert_close(list(ours), list(stock), rtol=0, atol=0)


def test_batch_counts_and_who_drops(data):
    assert [len(data.loader("train", batch_size=9, drop_last=d)) for d in (False, True)] == [12, 11]
    assert [len(list(x)) for x in data.loaders(batch_size=9, drop_last=True).values()] == [11, 2]
    with pytest.raises(tp.TensorprepError, match="one split"):
        data.loaders(sampler=[1])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_start_in_any_way_without_a_copy(data, method):
    options = {"multiprocessing_context": method, "worker_init_fn": note_worker}
    loader = data.loader("train", num_workers=1, **options)
    assert sorted(numbers(loader)) == list(range(100))
    assert Path("worker-0").exists()
    loader.dataset[0]
    assert INPUTS[50].numpy().tobytes() not in pickle.dumps(loader.dataset)


def test_the_dataset_works_in_torchs_own_wrappers(data):
    joined = td.ConcatDataset([td.Subset(data.dataset("train"), [7, 2]), data.dataset("train")])
    assert numbers(td.DataLoader(joined, 3))[:4] == [7, 2, 0, 1]
    assert numbers(td.DataLoader(td.Subset(data.dataset("train"), [7, 2]), 2)) == [7, 2]


def test_the_order_is_a_function_of_seed_and_epoch(data):
    loader = data.loader("train")
    first, second = numbers(loader), numbers(loader)
    assert first == numbers(data.loader("train", batch_size=7)) != second
    assert first != numbers(data.loader("train", seed=1))
    assert first[:6] == [82, 94, 68, 42, 90, 45]


def test_the_sampler_may_be_told_the_epoch(data):
    loader, told = data.loader("train"), data.loader("train")
    orders = [numbers(loader) for _ in range(3)]
    for epoch in (2, 2, 0):
        told.sampler.set_epoch(epoch)
        assert numbers(told) == orders[epoch]
    assert numbers(told) == orders[1]


def test_a_batch_size_in_place_of_the_column(data):
    with pytest.raises(tp.TensorprepError, match="batch_size=32"):
        data.loaders(32)


def test_columns_device_dtype_and_live_transforms(data):
    options = {"device": "meta", "dtype": torch.float16, "batch_size": 5}
    inputs, targets = next(iter(data.loader("val", ["load", "normalise"], **options)))
    assert {n: (t.device.type, t.dtype) for n, t in inputs.items()} == dict.fromkeys(
        ["load", "normalise"], ("meta", torch.float16)
    )
    assert targets.dtype == torch.int64
    loaders = data.loaders(transform=torch.zeros_like)
    assert [bool(next(iter(loader))[0].any()) for loader in loaders.values()] == [False, True]


def test_balanced_sampling(data):
    drawn = torch.cat([targets for _, targets in data.loader("train", balanced=True)])
    assert Counter(drawn.tolist()) == {0: 50, 1: 50}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_in_mid_epoch(data, workers):
    whole, first, second = (data.loader("train", batch_size=9, num_workers=workers) for _ in "abc")
    expected = [numbers(whole) for _ in range(3)]
    list(first)
    batches = iter(first)
    start = numbers(next(batches) for _ in range(4))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert [start + numbers(second), numbers(second)] == expected[1:]
    with pytest.raises(tp.TensorprepError, match="batch_size"):
        data.loader("train", batch_size=5).load_state_dict(first.state_dict())


@pytest.mark.parametrize("batch_size", [None, 1, 100])
def test_changing_a_batch_changes_no_later_one(data, batch_size):
    loader = data.loader("train", shuffle=False, batch_size=batch_size)
    for inputs, targets in loader:
        inputs.zero_()
        targets.fill_(7)
    assert torch.equal(torch.vstack([inputs for inputs, _ in loader]), INPUTS)
    assert torch.equal(torch.hstack([targets for _, targets in loader]), TARGETS)


def test_capture_and_replay(data):
    loader = data.loader("train", batch_size=9, num_workers=1)
    loader.set_epoch(4)
    for index, batch in enumerate(loader):
        if index == 2:
            loader.capture("batch.pt")
            kept = batch
    captured = tp.load("batch.pt")
    assert (captured["epoch"], captured["batch_index"]) == (4, 2)
    assert captured["ids"] == [f"train:{number}" for number in numbers([kept])]
    assert isinstance(captured["time"], datetime.datetime)
    torch.testing.assert_close(loader.replay("batch.pt"), kept)


RANK = """
import json, sys, torch.distributed as dist, tensorprep as tp
rank = int(sys.argv[2])
dist.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=2)
loaders = tp.open("data", store=sys.argv[1]).loaders(batch_size=7)
print(json.dumps({s: [x[:, 0].tolist() for x, _ in batches] for s, batches in loaders.items()}))
dist.barrier()
assert "prefect" not in sys.modules
"""


@pytest.mark.slow
def test_two_ranks_share_the_rows(run, tmp_path, monkeypatch):
    source = {"train": INPUTS[:15], "val": INPUTS[15:26]}
    store = run(tp.Pipeline(source=source, steps={"load": {}})).summary["store"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    commands = ([sys.executable, "-c", RANK, store, r, tmp_path / "meet"] for r in "01")
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    seen = [json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert [len(of_rank["train"]) for of_rank in seen] == [2, 2]
    rows = {s: [n for of_rank in seen for batch in of_rank[s] for n in batch] for s in source}
    assert set(rows["train"]) == set(INPUTS[:15, 0].tolist())
    assert sorted(rows["val"]) == INPUTS[15:26, 0].tolist()
