"""Under each framework an epoch has every row, in a new order and copy, and can be resumed."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import fsspec
import pytest
import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils import data as td

import tensorprep as tp
from tests import training
from tests.helpers import ROOT, as_rank, background, refused
from tests.training import BATCH, EPOCHS, FITS, FITS_ON_RANKS, RAGGED_FITS, ROWS

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")


@tp.step(per_row=True)
def tokens(image):
    """A few numbers that no other row has."""
    first = int.from_bytes(bytes(image.flatten()[:4]))
    return torch.arange(first, first + 1 + first % 5)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    noise = torch.Generator().manual_seed(0)
    source = {
        split: (
            torch.randint(256, (rows, 3, 8, 8), generator=noise, dtype=torch.uint8),
            (torch.arange(rows) % 5 == 0).long(),
        )
        for split, rows in ROWS.items()
    }
    noisy = {"transforms": lambda image: image ^ torch.randint_like(image, 256), "epochs": EPOCHS}
    steps = {"load": {}, "tokens": tokens, "augment": noisy | {"input": "load"}}
    pipeline = tp.Pipeline(source=source, steps=steps)
    return tp.run(pipeline, store=tmp_path_factory.mktemp("store"), quiet=True)


@pytest.fixture(scope="module")
def two_ranks(data, tmp_path_factory):
    """What each of two ranks saw in a job, from one launch with torchrun's environment."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.training", data.summary["store"]]
    env = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "OMP_NUM_THREADS": "1",
        "TORCHELASTIC_RUN_ID": "test",
        "GROUP_RANK": "0",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(background(command, env | {"RANK": r, "LOCAL_RANK": r}, cwd=folder))
            for r in "01"
        ]
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    results = [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in "01"]

    def seen_in(job):
        for result in results:
            assert not isinstance(result[job], str), result[job]
        return [result[job] for result in results]

    return seen_in


def rows_in(data, batches, copy=0):
    """The position of each row, or None if it is not of that augmented copy."""
    stored = data["augment"].at_epoch(copy)[:].double()
    positions = {row.numpy().tobytes(): position for position, row in enumerate(stored)}
    assert {batch.dtype for batch in batches} <= {torch.float64}
    return [positions.get(row.numpy().tobytes()) for batch in batches for row in batch]


def rows_of(data, split):
    return [position for position, name in enumerate(data.splits) if name == split]


def assert_whole_epochs(data, ranks, *, balanced=False):
    (steps,) = {len(seen["train"]) // EPOCHS for seen in ranks}
    orders = set()
    for epoch in range(EPOCHS):
        span = slice(epoch * steps, (epoch + 1) * steps)
        rows = rows_in(data, [batch for seen in ranks for batch in seen["train"][span]], copy=epoch)
        assert None not in rows
        assert 0 <= len(rows) - ROWS["train"] <= (len(ranks) - 1) * 2 * BATCH  # to even the steps
        if balanced:
            assert min(Counter(data.labels[rows].tolist())[label] for label in (0, 1)) >= 25
        else:
            assert set(rows) == set(rows_of(data, "train"))
        orders.add(tuple(rows))
    assert len(orders) == EPOCHS
    for stage, split in {"val": "val", "test": "test", "predict": "test"}.items():
        if stage != "predict" or stage in ranks[0]:
            rows = rows_in(data, [batch for seen in ranks for batch in seen[stage]])
            assert sorted(rows) == rows_of(data, split)


def assert_all_tokens(data, ranks):
    def found(batches):
        rows = (
            row
            for batch in batches
            for row in (batch.values if isinstance(batch, tuple) else batch)
        )
        return tuple(token for row in rows for token in row.tolist() if token > 0)

    (steps,) = {len(seen["train"]) // EPOCHS for seen in ranks}
    epochs = [
        found(batch for seen in ranks for batch in seen["train"][at * steps : (at + 1) * steps])
        for at in range(EPOCHS)
    ]
    held_out = found(batch for seen in ranks for batch in seen["val"])
    assert len(set(epochs)) == EPOCHS
    for split, seen in [*(("train", epoch) for epoch in epochs), ("val", held_out)]:
        expected = found([data["tokens"][rows_of(data, split)]])
        assert set(seen) == set(expected)
        assert len(seen) - len(expected) <= (len(ranks) - 1) * 2 * 5 * BATCH  # to even the steps


def assert_fit(data, name, ranks):
    if name in RAGGED_FITS:
        assert_all_tokens(data, [whole for whole, _ in ranks])
    else:
        assert_whole_epochs(data, [whole for whole, _ in ranks], balanced="balanced" in name)
    for whole, resumed in ranks:
        for checkpoint, (done, seen) in resumed.items():
            torch.testing.assert_close(
                seen["train"], whole["train"][done:], msg=f"Resumed wrongly from {checkpoint}"
            )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * ("workers" in name))
        for name in FITS | RAGGED_FITS
        if "before the group" not in name
    ],
)
def test_on_one_device(data, name):
    assert_fit(data, name, [(FITS | RAGGED_FITS)[name](data, folder="checkpoints")])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FITS_ON_RANKS, *RAGGED_FITS])
def test_on_two_ranks(data, two_ranks, name):
    assert_fit(data, name, two_ranks(name))


def test_a_datamodule(data):
    assert_whole_epochs(data, [training.datamodule_fit(data)])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["module", "fabric"])
def test_a_datamodule_and_fabric_on_two_ranks(data, two_ranks, way):
    assert_whole_epochs(data, two_ranks(way))


@pytest.mark.slow
def test_a_trainer_of_one_device_gets_all_rows_while_a_group_is_up(data, two_ranks):
    assert rows_in(data, two_ranks("one")[0]["test"]) == rows_of(data, "test")


def test_a_datamodule_has_only_the_splits_that_have_rows(run):
    data = run(tp.Pipeline(source=torch.eye(6), steps={"load": {}}, split={"train": 1}))
    model, module = training.Model(), pickle.loads(pickle.dumps(data.datamodule(batch_size=4)))
    training.trainer(max_epochs=1).fit(model, module)
    assert [len(batch) for batch in model.seen["train"]] == [4, 2]
    assert not model.seen["val"]


OTHER_PACKAGE = """
import sys, tensorprep as tp
data = tp.open("data", store=sys.argv[1])
list(data.loader("train"))
assert not {"lightning", "pytorch_lightning", "accelerate"} & set(sys.modules)
import pytorch_lightning
assert isinstance(data.datamodule(), pytorch_lightning.LightningDataModule)
assert "lightning" not in sys.modules
"""


@pytest.mark.slow
def test_lightning_is_imported_by_the_user_under_either_name(data):
    subprocess.run([sys.executable, "-c", OTHER_PACKAGE, data.summary["store"]], check=True)


def test_a_datamodule_without_lightning(data):
    absent = dict.fromkeys(["lightning", "pytorch_lightning"])
    with patch.dict(sys.modules, absent), refused("pip install lightning"):
        data.datamodule()


def test_lightning_stops_persistent_workers_and_they_start_again(data):
    loader = data.loader("train", **training.persistent())
    others = set(multiprocessing.active_children())
    training.trainer(max_epochs=1, limit_val_batches=0).fit(training.Model(), loader)
    assert set(multiprocessing.active_children()) <= others
    assert sum(len(inputs) for inputs, _ in loader) == ROWS["train"]


def as_dict(samples):
    return {"pixels": torch.stack([inputs for inputs, _ in samples]) / 255}


def test_options_survive_prepare_which_leaves_the_loader_as_it_was(data):
    options = {"collate_fn": as_dict, "transform": torch.fliplr, "dtype": torch.bfloat16}
    loader, twin = (data.loader("train", batch_size=9, drop_last=True, **options) for _ in "ab")
    prepared = Accelerator(cpu=True).prepare(loader)
    assert len(prepared) == 5
    for _ in range(2):
        torch.testing.assert_close(list(prepared), list(twin), rtol=0, atol=0)
    assert (loader.collate_fn, type(loader.batch_sampler)) == (as_dict, td.BatchSampler)


def test_a_prepared_loader_may_be_told_the_epoch(data):
    loader, twin = (data.loader("train", dtype=torch.float64) for _ in "ab")
    prepared = Accelerator(cpu=True).prepare(loader)
    for epoch in (2, 2, 0):
        prepared.set_epoch(epoch)
        twin.set_epoch(epoch)
        torch.testing.assert_close(list(prepared), list(twin))


def test_accelerate_loads_a_checkpoint_that_has_no_epochs(data):
    Accelerator(cpu=True).save_state("old")
    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(data.loader("train", dtype=torch.float64))
    accelerator.load_state("old")
    assert sorted(rows_in(data, [inputs for inputs, _ in prepared])) == rows_of(data, "train")


def test_prepare_refuses_to_drop_the_order_of_single_rows(data):
    with refused("batch_size=1"):
        Accelerator(cpu=True).prepare(data.loader("train", batch_size=None))


def test_prepared_ranks_each_read_a_stretch_of_data_that_outgrows_the_cache(
    data, monkeypatch, tmp_path
):
    monkeypatch.setenv("TENSORPREP_CACHE_SIZE", "1000")
    fsspec.filesystem("memory").put(data.summary["store"], tmp_path.name, recursive=True)
    remote = tp.open("data", store=f"memory://{tmp_path.name}")
    shares = []
    for rank in range(3):
        loader = remote.loader("train", batch_size=BATCH, dtype=torch.float64)
        prepared = prepare_data_loader(
            loader, num_processes=3, process_index=rank, even_batches=False
        )
        with as_rank(rank, 3):
            shares.append(set(rows_in(data, [inputs for inputs, _ in prepared])))
    assert sorted(row for share in shares for row in share) == rows_of(data, "train")
    for share in shares:
        assert sum((row + 1) % ROWS["train"] not in share for row in share) == 1


def test_a_loader_made_before_the_group_stays_whole_in_a_plain_loop(data):
    loader = data.loader("val")
    with as_rank(0, 2):
        assert sum(len(inputs) for inputs, _ in loader) == ROWS["val"]


def test_the_sampler_tells_its_share_as_a_distributed_one_does(data):
    with as_rank(1, 4):
        loader = data.loader("train", batch_size=BATCH)
        stock = td.DistributedSampler(loader.dataset, num_replicas=4, rank=1)
        for name in ("rank", "num_replicas", "num_samples", "total_size", "drop_last"):
            assert getattr(loader.sampler, name) == getattr(stock, name)
        assert [len(batch) for batch in loader.batch_sampler] == [5, 5, 3]


def test_the_copy_follows_the_epoch_of_a_users_sampler(data):
    loader = data.loader("train", sampler=training.Reversed(), dtype=torch.float64)
    for epoch in (2, 0, 3):
        loader.sampler.set_epoch(epoch)
        assert None not in rows_in(data, [inputs for inputs, _ in loader], copy=epoch)


@pytest.mark.parametrize(
    "sampler",
    [
        td.RandomSampler(range(51)),
        td.SubsetRandomSampler(range(40)),
        td.WeightedRandomSampler([1] * 51, 51),
    ],
)
def test_an_unseeded_sampler_resumes_with_the_rows_that_were_left(data, sampler):
    first, second, third = (data.loader("train", batch_size=BATCH, sampler=sampler) for _ in "abc")
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    rest = [inputs for inputs, _ in batches]
    assert torch.equal(next(iter(second))[0], rest[0])
    third.load_state_dict(second.state_dict())
    torch.testing.assert_close([inputs for inputs, _ in third], rest[1:])


def test_an_order_that_cannot_be_had_again_resumes_with_a_warning(data):
    first, second = (data.loader("train", batch_size=BATCH, in_order=False) for _ in "ab")
    next(iter(first))
    with pytest.warns(UserWarning, match="cannot be had again"):
        second.load_state_dict(first.state_dict())
    assert len(list(second)) == len(first) - 1


def test_a_state_of_the_loaders_order_does_not_fit_a_users(data):
    pair = data.loader("train"), data.loader("train", sampler=training.Reversed())
    for saver, loader in (pair, pair[::-1]):
        with refused("seed"):
            loader.load_state_dict(saver.state_dict())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ranks_that_one_process_started_do_not_share_an_epoch(data):
    loader = data.loader("train", batch_size=BATCH, dtype=torch.float64)
    next(batches := iter(loader))
    other = multiprocessing.get_context("fork").Process(target=loader.set_epoch, args=[1])
    other.start()
    other.join()
    assert other.exitcode == 0
    assert None not in rows_in(data, [inputs for inputs, _ in batches], copy=0)
