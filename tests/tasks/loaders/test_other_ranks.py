"""A job that resumes on another number of ranks goes on with the rows not yet had."""

import json
from collections import Counter
from itertools import islice

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import tensorprep as tp
from tests import training
from tests.helpers import as_rank, refused

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
ROWS = 103


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    source = torch.arange(ROWS)[:, None], torch.arange(ROWS) % 5 // 4
    steps = {"load": {}, "repeated": lambda rows: [row.repeat(1 + int(row) % 3) for row in rows]}
    pipeline = tp.Pipeline(
        source=source, steps=steps, split={"train": 1}, loaders={"column": "load"}
    )
    return tp.run(pipeline, store=tmp_path_factory.mktemp("store"), quiet=True)


def job(data, ranks, state=None, steps=None, **options):
    """The rows that all ranks saw, and the state that the first one would save."""
    rows, states, counts = [], [], set()
    for rank in range(ranks):
        with as_rank(rank, ranks):
            loader = data.loader("train", **{"batch_size": 4} | options)
            if state:
                loader.load_state_dict(state)
            batches = [inputs for inputs, _ in islice(loader, steps)]
            rows += [int(row[0]) for batch in batches for row in batch]
            states.append(json.loads(json.dumps(loader.state_dict())))
            counts.add(len(batches))
    assert len(counts) == 1, "the ranks took different numbers of steps"
    return rows, states[0]


@pytest.mark.parametrize("ranks", [(1, 2), (2, 1), (4, 3), (2, 5, 2), (3, 2, 2, 1)])
@pytest.mark.parametrize("how", ["plain", "unshuffled", "bucketed", "by artifact"])
def test_each_row_comes_once(data, ranks, how, monkeypatch, tmp_path):
    options = {"unshuffled": {"shuffle": False}, "bucketed": {"column": "repeated", "bucket": True}}
    options, seen, state = options.get(how, {}), [], None
    if how == "by artifact":
        monkeypatch.setenv("TENSORPREP_CACHE_SIZE", "1000")
        fsspec.filesystem("memory").put(data.summary["store"], tmp_path.name, recursive=True)
        data = tp.open("data", store=f"memory://{tmp_path.name}")
    for count in ranks[:-1]:
        rows, state = job(data, count, state, 2, **options)
        seen += rows
    rest, state = job(data, ranks[-1], state, **options)
    assert len(set(seen)) == len(seen)
    assert sorted([*seen, *set(rest)]) == list(range(ROWS))
    assert len(rest) - len(set(rest)) < ranks[-1] * (4 if how == "bucketed" else 1)
    assert (state["epoch"], state["batches"], "earlier" in state) == (1, 0, False)
    assert set(job(data, 3, state, **options)[0]) == set(range(ROWS))


def test_the_batch_size_may_change_with_the_ranks(data):
    seen, state = job(data, 2, steps=3)
    assert sorted(seen + job(data, 1, state, batch_size=8, num_workers=1)[0]) == list(range(ROWS))


def test_balanced_draws_go_on(data):
    whole, (seen, state) = job(data, 2, balanced=True)[0], job(data, 2, steps=3, balanced=True)
    assert Counter(seen + job(data, 4, state, balanced=True)[0]) == Counter(whole)


def test_a_second_pass_starts_over(data):
    (loader := data.loader("train", batch_size=4)).load_state_dict(job(data, 2, steps=3)[1])
    next(iter(loader))
    assert sum(len(inputs) for inputs, _ in loader) == ROWS


def test_your_own_sampler_cannot_be_shared_out_anew(data):
    state = job(data, 2, steps=3, sampler=range(ROWS))[1]
    with refused("ranks 2"):
        job(data, 3, state, sampler=range(ROWS))


@pytest.mark.parametrize("by_steps", [False, True])
@pytest.mark.parametrize("done", [4, 9])
def test_lightning_goes_on_from_a_checkpoint_of_three_ranks(data, done, by_steps):
    """Each of those had 9 batches in an epoch, and one rank has 26."""
    seen, state = job(data, 3, steps=done)
    saver = ModelCheckpoint(".", "saved", every_n_train_steps=done, save_top_k=-1)
    first = training.trainer(max_epochs=1, limit_train_batches=9, callbacks=[saver], max_steps=done)
    first.fit(training.Model(), data.loader("train", batch_size=4))
    checkpoint = torch.load("saved.ckpt")
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [state]
    torch.save(checkpoint, "saved.ckpt")

    left, model = max(ROWS - len(seen), 0), training.Model()
    length = (
        {"max_epochs": -1, "max_steps": done - (-left // 4) + 26} if by_steps else {"max_epochs": 2}
    )
    loader = data.loader("train", batch_size=4)
    training.trainer(**length).fit(model, loader, ckpt_path="saved.ckpt")
    rows = torch.cat(model.seen["train"]).flatten().tolist()
    assert sorted([*set(seen), *rows[:left]]) == list(range(ROWS))
    loader.set_epoch(1)
    assert rows[left:] == [int(row) for inputs, _ in loader for row in inputs]
