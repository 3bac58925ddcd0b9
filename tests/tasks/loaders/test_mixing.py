"""Parts are mixed by weight, under every other option of a loader."""

import json
import subprocess
import sys
from collections import Counter
from itertools import islice

import fsspec
import pytest
import torch

import tensorprep as tp
from tests import training
from tests.helpers import as_rank, refused

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
MIX, WEB, ROWS = {"web": 0.7, "books": 0.3}, 20, 120  # so 84 and 36 in an epoch
RAGGED = {"column": "repeated"}
OPTIONS = {
    "plain": {},
    "unshuffled": {"shuffle": False},
    "workers": {"num_workers": 1},
    "transform": {"transform": lambda row: row},
    "balanced": {"balanced": True},
    "padded": RAGGED | {"pad": 0},
    "one shape": RAGGED | {"bucket": True},
    "like sizes": RAGGED | {"bucket": True, "pad": 0},
    "budget": RAGGED | {"budget": 12, "pad": 0},
}


def pipeline(**loaders):
    numbers, labels = torch.arange(ROWS)[:, None], torch.arange(ROWS) % 5 // 4
    parts = {"web": (numbers[:WEB], labels[:WEB]), "books": (numbers[WEB:], labels[WEB:])}
    steps = {"load": {}, "repeated": lambda rows: [row.repeat(1 + int(row) % 4) for row in rows]}
    loaders = {"column": "load"} | loaders
    return tp.Pipeline(source={"parts": parts}, steps=steps, split={"train": 1}, loaders=loaders)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tp.run(pipeline(), store=tmp_path_factory.mktemp("store"), quiet=True)


def mixed(data, **options):
    return data.loader("train", **{"batch_size": 4, "mix": MIX} | options)


def rows_in(batches):
    plain = (inputs[0] if isinstance(inputs, tuple) else inputs for inputs, _ in batches)
    return [int(row[0]) for inputs in plain for row in inputs]


def job(data, ranks, state=None, steps=None, **options):
    """The rows that all ranks saw, and the state that the first one would save."""
    rows, states = [], []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            loader = mixed(data, **options)
            if state:
                loader.load_state_dict(state)
            rows += rows_in(islice(loader, steps))
            states.append(json.loads(json.dumps(loader.state_dict())))
    assert states == states[:1] * ranks
    return rows, states[0]


def from_a_url(data, monkeypatch, folder):
    monkeypatch.setenv("TENSORPREP_CACHE_SIZE", "1000")
    fsspec.filesystem("memory").put(data.summary["store"], folder.name, recursive=True)
    return tp.open("data", store=f"memory://{folder.name}")


@pytest.mark.parametrize("how", [*OPTIONS, "by artifact"])
def test_each_epoch_has_the_shares_and_all_rows_get_their_turn(data, how, monkeypatch, tmp_path):
    data = from_a_url(data, monkeypatch, tmp_path) if how == "by artifact" else data
    loader, seen = mixed(data, **OPTIONS.get(how, {})), Counter()
    length = len(loader)
    for _ in range(5):
        rows = rows_in(batches := list(loader))
        assert (len(rows), sum(row < WEB for row in rows), len(batches)) == (ROWS, 84, length)
        assert how != "budget" or max(inputs.values.numel() for inputs, _ in batches) <= 12
        seen.update(rows)
    assert len(seen) == ROWS
    if how != "balanced":
        assert max(seen[row] for row in range(WEB, ROWS)) <= 2 + (how == "one shape")
        assert {seen[row] for row in range(WEB)} <= {20, 21, 22}


def test_a_part_goes_on_in_the_next_epoch_and_starts_again_only_when_it_has_run_out(data):
    loader = mixed(data)
    rows = [row for _ in range(6) for row in rows_in(loader)]
    for part, size in (([r for r in rows if r < WEB], WEB), ([r for r in rows if r >= WEB], 100)):
        first, second = part[:size], part[size : 2 * size]
        assert (len({*first}), len({*second}), first != second) == (size, size, True)
    assert rows[:ROWS] == rows_in(mixed(data, mix={"books": 3, "web": 7}))
    assert rows[:ROWS] != rows_in(mixed(data, seed=1))


def test_any_start_of_an_epoch_has_the_shares_and_each_rank_all_parts(data):
    rows = rows_in(mixed(data, batch_size=50, drop_last=True))
    assert len(rows) == 100
    assert all(abs(sum(row < WEB for row in rows[:n]) - 0.7 * n) < 1 for n in range(101))
    with as_rank(0, 2):
        assert 20 < sum(row < WEB for row in rows_in(mixed(data, mix={"web": 1, "books": 1}))) < 40


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_rank_has_the_shares(data, shuffle):
    for rank in range(4):
        with as_rank(rank, 4):
            rows = rows_in(mixed(data, mix={"web": 1, "books": 1}, shuffle=shuffle))
        assert (len(rows), sum(row < WEB for row in rows)) == (30, 15)


def test_a_subset_mixes_the_parts_that_it_has(run):
    books = run(pipeline(mix=MIX)).where("part = 'books'")
    assert sorted(rows_in(books.loader("train"))) == [*range(WEB, ROWS)]


def test_so_does_a_subset_of_children_that_outnumber_the_rows(run):
    steps = {"load": {}, "thrice": tp.step(lambda row: [row] * 3, expand=True)}
    parts = pipeline().source
    data = run(tp.Pipeline(source=parts, steps=steps, split={"train": 1}, loaders={"mix": MIX}))
    books = data.table("thrice").where("part = 'books'")
    assert Counter(rows_in(books.loader("train"))) == dict.fromkeys(range(WEB, ROWS), 3)


def test_balanced_classes_within_each_part(data):
    drawn = Counter((row < WEB, row % 5 // 4) for row in rows_in(mixed(data, balanced=True)))
    assert drawn == {(True, 0): 42, (True, 1): 42, (False, 0): 18, (False, 1): 18}


@pytest.mark.parametrize("length", [7, 50])
def test_packed_tokens_have_the_shares_and_none_is_lost(data, length):
    loader, tokens = mixed(data, column="repeated", pack=length, mix={"web": 2, "books": 1}), []
    for _ in range(5):  # books has 250 of the 300 tokens
        batches = [packed for packed, _ in loader]
        own = torch.cat([packed[0][packed[1] > 0] for packed in batches]).tolist()
        assert (len(own), sum(token < WEB for token in own), len(batches)) == (
            300,
            200,
            len(loader),
        )
        tokens += own
    assert Counter(tokens) == {row: (1 + row % 4) * (20 if row < WEB else 2) for row in range(ROWS)}


@pytest.mark.parametrize("how", ["plain", "unshuffled", "balanced", "by artifact"])
def test_a_mix_saved_on_three_ranks_resumes_on_two(data, how, monkeypatch, tmp_path):
    data = from_a_url(data, monkeypatch, tmp_path) if how == "by artifact" else data
    options = OPTIONS.get(how, {})
    first, start = job(data, 3, **options)
    whole, end = job(data, 3, start, **options)
    seen, state = job(data, 3, start, steps=3, **options)
    rest, state = job(data, 2, state, **options)
    assert (len(seen), Counter(seen + rest)) == (36, Counter(whole))
    assert Counter(first) != Counter(whole)
    assert Counter(job(data, 2, state, **options)[0]) == Counter(job(data, 3, end, **options)[0])


RANK = f"""
import itertools, json, pathlib, sys, torch.distributed as dist, tensorprep as tp
store, name, folder, ranks, rank = *sys.argv[1:4], *map(int, sys.argv[4:])
dist.init_process_group("gloo", f"file://{{folder}}/{{ranks}}", rank=rank, world_size=ranks)
loader = tp.open(name, store=store).loader("train", batch_size=4, mix={MIX})
if ranks == 2:
    loader.load_state_dict(json.loads(pathlib.Path(folder, "0.json").read_text()))
batches = itertools.islice(loader, 4 if ranks == 3 else None)
print(json.dumps([row for inputs, _ in batches for row in inputs[:, 0].tolist()]))
dist.barrier()
pathlib.Path(folder, f"{{rank}}.json").write_text(json.dumps(loader.state_dict()))
"""


@pytest.mark.slow
def test_the_same_in_real_processes(data, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    start, seen = [sys.executable, "-c", RANK, data.summary["store"], data.name, tmp_path], []
    for count in (3, 2):
        commands = ([*start, str(count), str(rank)] for rank in range(count))
        ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        for rank in ranks:
            seen += json.loads(rank.communicate(timeout=120)[0].splitlines()[-1])
    assert Counter(seen) == Counter(rows_in(mixed(data)))


@pytest.mark.parametrize("options", [OPTIONS["budget"], RAGGED | {"pack": 5, "batch_size": 1}])
def test_batches_and_sequences_resume_on_other_ranks_too(data, options):
    whole = job(data, 1, **options)[0]
    seen, state = job(data, 3, steps=2, **options)
    assert Counter(seen + job(data, 1, state, **options)[0]) == Counter(whole)


def test_a_state_belongs_to_its_weights(data):
    state = job(data, 1, steps=2)[1]
    for mix in ({"web": 1, "books": 1}, None):
        with refused("saved with mix"):
            job(data, 1, state, mix=mix)


def test_lightning_and_accelerate_see_the_same_epochs(data):
    from accelerate import Accelerator

    loader = mixed(data)
    expected = [row for _ in range(2) for row in rows_in(loader)]
    training.trainer(max_epochs=2).fit(model := training.Model(), mixed(data))
    assert torch.cat(model.seen["train"]).flatten().tolist() == expected
    prepared = Accelerator(cpu=True).prepare(mixed(data))
    assert [row for _ in range(2) for row in rows_in(prepared)] == expected


def test_a_pipelines_mix_is_for_training_and_a_part_may_have_no_weight(run):
    data = run(pipeline(mix=MIX))
    assert sum(row < WEB for row in rows_in(data.loaders()["train"])) == 84
    assert sorted(rows_in(data.loader("train", mix={}))) == rows_in(data.loader()) == [*range(ROWS)]
    assert sorted(rows_in(mixed(data, mix={"web": 1, "books": 0}))) == [*range(WEB)]
    inputs, _ = next(iter(mixed(data, column=["load", "part"], batch_size=10)))
    assert Counter(inputs["part"]) == {"web": 7, "books": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mix": {"web": 1, "boks": 1}}, "Did you mean 'books'"),
        ({"mix": {"web": 1}}, "lacks a weight for books"),
        ({"mix": {"web": -1, "books": 1}}, "must be 0 or more"),
        ({"mix": [0.7, 0.3]}, "a weight for each part"),
        ({"sampler": range(3)}, "`mix` chooses the rows itself"),
        ({"generator": torch.Generator()}, "need `seed=`"),
        (
            RAGGED | {"bucket": True, "mix": {"web": 99, "books": 1}},
            "Raise its weight, or add `pad`",
        ),
    ],
)
def test_mistakes(data, options, message):
    with refused(message):
        mixed(data, **options)
