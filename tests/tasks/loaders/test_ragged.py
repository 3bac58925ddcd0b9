"""Batches of ragged rows: lists, `pad`, `bucket`, `budget` and `pack`."""

from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel

import tensorprep as tp
from tests.helpers import GPT2, as_rank, command, refused

END = 50256
WAYS = {
    "lists": {"batch_size": 7},
    "pad": {"batch_size": 7, "pad": -1},
    "bucket": {"batch_size": 4, "bucket": True},
    "pad and bucket": {"batch_size": 7, "pad": -1, "bucket": True},
    "budget": {"pad": -1, "bucket": True, "budget": 60},
    "pack": {"batch_size": 3, "pack": 16},
}
each_way = pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)


@tp.step(per_row=True)
def picture(tokens):
    return tokens[-1].float().expand(2, 1 + len(tokens) % 2, 1 + len(tokens) % 3)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    texts = [f"{number}{f' {number}' * (number % 21)}" for number in range(100)]
    steps = {"load": {}, "tokens": {"use": "tokenise", "model": GPT2}, "picture": picture}
    pipeline = tp.Pipeline(source=texts, steps=steps, loaders={"column": "tokens"})
    return tp.run(pipeline, store=tmp_path_factory.mktemp("store"), quiet=True)


def tokens_in(batches):
    """How often each occurs, less padding and ends."""
    found = Counter()
    for inputs, _ in batches:
        values = inputs.values if isinstance(inputs, tuple) else torch.cat([*inputs])
        found.update(values.flatten().tolist())
    del found[-1], found[END]
    return found


def tokens_of(data, split):
    return Counter(token for row, _ in data.dataset(split) for token in row.tolist())


@each_way
def test_each_epoch_has_every_token_once_in_a_seeded_order(data, options):
    loader, twin = (data.loader("train", **options) for _ in "ab")
    first, second = list(loader), list(loader)
    assert tokens_in(first) == tokens_in(second) == tokens_of(data, "train")
    assert len(first) == len(second) == len(loader)
    torch.testing.assert_close(list(twin), first)
    other_seed = data.loader("train", seed=1, **options)
    starts = [[*tokens_in(batches)] for batches in (first, second, other_seed)]
    assert starts[0] != starts[1] != starts[2] != starts[0]
    held_out = data.loader("val", **options)
    torch.testing.assert_close(list(held_out), list(held_out))
    assert tokens_in(held_out) == tokens_of(data, "val")


@each_way
def test_resuming_in_mid_epoch(data, options):
    loader, resumed = (data.loader("train", **options) for _ in "ab")
    list(loader)
    next(batches := iter(loader))
    tp.save(loader.state_dict(), "state.pt")
    resumed.load_state_dict(tp.load("state.pt"))
    torch.testing.assert_close([*resumed, *resumed], [*batches, *loader])


@each_way
def test_ranks_take_equally_many_steps_and_share_all_rows(data, options):
    def shares(split):
        for rank in range(3):
            with as_rank(rank, 3):
                yield list(data.loader(split, **options))

    training = list(shares("train"))
    assert len({len(of_rank) for of_rank in training}) == 1
    assert sum(map(tokens_in, training), Counter()) >= tokens_of(data, "train")
    assert sum(map(tokens_in, shares("val")), Counter()) == tokens_of(data, "val")


@each_way
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_and_samples_give_the_same_batches(data, options):
    loader = data.loader("train", **options)
    expected = list(loader)
    torch.testing.assert_close(list(data.loader("train", num_workers=1, **options)), expected)
    collate = loader.collate_fn
    loader.set_epoch(0)
    by_samples = torch.utils.data.DataLoader(
        loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=collate
    )
    torch.testing.assert_close(list(by_samples), expected)


@each_way
def test_a_captured_batch_is_replayed(data, options):
    batch = next(iter(loader := data.loader("train", device="cpu", **options)))
    loader.capture("batch.pt")
    torch.testing.assert_close(replayed := loader.replay("batch.pt"), batch)
    assert type(replayed[0]) is type(batch[0])


def test_padding(data):
    padded, targets = next(iter(data.loader(pad=0, batch_size=3)))
    assert isinstance(padded, tp.Padded)
    assert (padded.lengths.tolist(), len(targets)) == ([1, 2, 3], 3)
    assert torch.equal(padded.values, torch.nn.utils.rnn.pad_sequence(data["tokens"][:3], True))
    pictures = next(
        iter(data.loader(column="picture", pad=0.5, batch_size=2, dtype=torch.float16))
    )[0]
    assert (pictures.lengths.tolist(), pictures.values.dtype) == ([[2, 2], [1, 3]], torch.float16)
    assert (pictures.values == 0.5).sum((1, 2, 3)).tolist() == [4, 6]


def test_buckets_have_one_shape_or_like_lengths(data):
    batches = [inputs for inputs, _ in data.loader(column=["picture", "load"], bucket=True)]
    assert sorted(batch["picture"].shape[2:] for batch in batches) == [
        (height, width) for height in (1, 2) for width in (1, 2, 3)
    ]
    for batch in batches:
        assert batch["picture"][0].equal(data.row(batch["load"][0])["picture"])
    for padded, _ in data.loader("train", pad=0, bucket=True, batch_size=4):
        assert padded.lengths.max() - padded.lengths.min() <= 2


def test_a_budget_bounds_the_padded_values(data):
    batches = [padded.values for padded, _ in data.loader("train", pad=0, bucket=True, budget=18)]
    assert all(batch.numel() <= 18 or len(batch) == 1 for batch in batches)
    assert max(map(len, batches)) > 4


def test_packing(data):
    packed, targets = next(iter(data.loader(pack=4, batch_size=2)))
    tokens = [token for row in data["tokens"][:3] for token in [*row.tolist(), END]]
    assert packed.values.flatten().tolist() == tokens[:8]
    assert packed.segments.tolist() == [[1, 1, 2, 2], [1, 2, 2, 2]]
    assert packed.positions.tolist() == [[0, 1, 0, 1], [0, 0, 1, 2]]
    assert torch.equal(targets, packed.values.where(packed.positions > 0, -100))
    *_, (last, targets) = data.loader(pack=1000, batch_size=1)
    total = sum(len(row) + 1 for row in data["tokens"])
    assert (last.segments > 0).sum() == total % 1000
    assert (targets[last.segments == 0] == -100).all()


@pytest.mark.slow
def test_a_row_that_has_its_end_token_gets_no_other(run):
    steps = {"load": {}, "tokenise": {"model": GPT2}}
    data = run(tp.Pipeline(source=["a<|endoftext|>", "b"], steps=steps, loaders={"pack": 4}))
    assert next(iter(data.loader()))[0].values.tolist() == [[64, END, 65, END]]
    assert isinstance(next(iter(data.loader(pad=0)))[0], tp.Padded)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack": 8, "pad": 0}, "fills every batch itself"),
        ({"pack": 8, "column": "picture"}, "one column of tokens"),
        ({"pack": True}, "whole number"),
        ({"pad": 0.5}, "cannot be padded with 0.5"),
        ({"pad": True}, "the value to pad with"),
        ({"budget": 9, "column": "load"}, "rows that differ in size"),
        ({"bucket": True, "sampler": range(3)}, "choose each batch's rows"),
        ({"pad": 0, "collate_fn": list}, "Drop one"),
    ],
)
def test_mistakes(data, options, message):
    with refused(message):
        data.loader("train", **options)


def test_exports_hold_ragged_rows_without_padding(data):
    rows = [row for row, _ in data.dataset("val")]
    for suffix in ("pt", "npz", "safetensors", "parquet"):
        command("export", "data", f"out.{suffix}", "--store", data.summary["store"])
    torch.testing.assert_close(tp.load("out.pt")["val"]["inputs"], rows)
    assert np.load("out.npz")["val_inputs_values"].tolist() == torch.cat(rows).tolist()
    assert load_file("out.safetensors")["val.inputs.offsets"].diff().tolist() == [*map(len, rows)]
    table = pq.read_table("out.parquet", filters=[("split", "=", "val")])
    assert table["inputs"].to_pylist() == [row.tolist() for row in rows]


def test_rows_that_happen_to_be_alike_are_padded_all_the_same(run):
    steps = {"load": {}, "listed": lambda rows: list(rows)}
    data = run(tp.Pipeline(source=torch.eye(4), steps=steps, split={"train": 1}))
    assert [b.lengths.tolist() for b, _ in data.loader("train", pad=0, budget=8)] == [[4, 4]] * 2


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_packed_texts_do_not_attend_to_each_other(data, family, attention):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(family, vocab_size=END + 1, initializer_range=0.5, **sizes)
    model = AutoModel.from_config(config, attn_implementation=attention).eval()
    packed, _ = next(iter(data.loader("train", pack=48, batch_size=2)))
    assert packed.segments.amax(1).min() > 1
    states = model(**packed.kwargs).last_hidden_state
    for found, tokens, segments in zip(states, packed.values, packed.segments, strict=True):
        for is_text in (segments == number for number in segments.unique()):
            alone = model(tokens[is_text][None]).last_hidden_state[0]
            torch.testing.assert_close(found[is_text], alone, atol=1e-3, rtol=1e-3)


def test_whole_alone_keeps_the_pipelines_packing(run):
    steps = {"load": {}, "tokenise": {"model": GPT2}}
    data = run(tp.Pipeline(source=["a b", "c d e"], steps=steps, loaders={"pack": 8}))
    for whole in (False, True):
        assert next(iter(data.loader(whole=whole)))[0].values.shape == (1, 8)
