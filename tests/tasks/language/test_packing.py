"""Whole rows in packed sequences."""

from collections import Counter
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from trl import pack_dataset

import tensorprep as tp
from tensorprep.tasks.loaders.ragged.bins import Bins
from tests.chats import chatting, conversation, pair
from tests.helpers import GPT2, as_rank, refused


@pytest.fixture
def data(run):
    return run(chatting([*map(conversation, range(60))]))


def rows_in(batches):
    """For each sequence, the tokens and the targets of each of its rows."""
    return [
        [
            (tuple(values[segments == n].tolist()), tuple(labels[segments == n].tolist()))
            for n in range(1, segments.max() + 1)
        ]
        for packed, targets in batches
        for values, segments, labels in zip(packed.values, packed.segments, targets, strict=True)
    ]


def test_each_epoch_has_every_conversation_whole_in_another_arrangement(data):
    loader = data.loader("train", pack=256, batch_size=4)
    stored = Counter(
        (tuple(row["input_ids"].tolist()), tuple(row["labels"].tolist()))
        for row, _ in data.dataset()
    )
    first, second = rows_in(loader), rows_in(loader)
    for epoch in (first, second):
        assert Counter(row for sequence in epoch for row in sequence) == stored
    assert len(first) == len(second)
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < len(first) / 4
    packed, targets = next(iter(loader))
    assert (targets[packed.segments == 0] == -100).all()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=80), st.integers(0, 9))
def test_bins_hold_each_token_once_and_are_no_more_than_trls(lengths, seed):
    draw, bins = np.random.default_rng(seed), Bins(np.array(lengths), None, 32)
    units = [*map(bins.of_epoch(lambda count, _: draw.permutation(count), 0), range(len(bins)))]
    assert all(0 < np.diff(unit.spans).sum() <= 32 for unit in units)
    held = sorted(
        (row, at) for unit in units for row, span in zip(*unit, strict=True) for at in range(*span)
    )
    assert held == [(row, at) for row, length in enumerate(lengths) for at in range(length)]
    assert all(
        start == 0
        for unit in units
        for row, (start, _) in zip(*unit, strict=True)
        if lengths[row] <= 32
    )
    rows = datasets.Dataset.from_dict({"input_ids": [[0] * length for length in lengths]})
    assert len(bins) <= len(pack_dataset(rows, 32, "bfd_split"))


def test_a_sequence_holds_only_rows_of_one_turn():
    draw = np.random.default_rng(0)
    bins = Bins(draw.integers(1, 20, 200), turns := draw.integers(0, 3, 200), 64)
    sequence = bins.of_epoch(lambda count, _: draw.permutation(count), 0)
    assert [{*turns[sequence(n).rows]} for n in range(len(bins))] == [{turn} for turn in bins.turns]


def test_it_shards_and_resumes_on_another_number_of_ranks(data):
    whole, seen = rows_in(data.loader("train", pack=256, batch_size=1)), []
    for rank in range(2):
        with as_rank(rank, 2):
            loader = data.loader("train", pack=256, batch_size=1)
            seen += rows_in(islice(loader, 3))
            state = loader.state_dict()
    resumed = data.loader("train", pack=256, batch_size=1)
    resumed.load_state_dict(state)
    assert sorted(seen + rows_in(resumed)) == sorted(whole)


def test_what_cannot_be_packed(data, run):
    with refused(r"keeps conversations whole, but \d+ rows.*max_tokens: 50"):
        data.loader(pack=50)
    with refused("Add `pack`"):
        data.loader(whole=True)
    with refused("single conversations"):
        run(chatting([pair(1), pair(2)])).loader(pack=256)


def texts(run, **parts):
    steps = {"load": {}, "tokenise": {"model": GPT2}}
    source = {"parts": {name: {"data": rows} for name, rows in parts.items()}}
    return run(tp.Pipeline(source=source, steps=steps, split={"train": 1}))


def test_whole_texts_end_with_their_end_token_and_only_long_ones_are_cut(run):
    data = texts(run, all=["a" + " a" * count for count in (3, 5, 9, 11, 39)])
    rows = [
        tokens for sequence in rows_in(data.loader(pack=16, whole=True)) for tokens, _ in sequence
    ]
    assert sorted(map(len, rows)) == [5, 7, 9, 11, 13, 16, 16]
    assert [tokens[-1] == 50256 for tokens in rows] == [len(tokens) < 16 for tokens in rows]


def test_a_mix_of_whole_texts_has_its_shares_and_comes_to_every_row(run):
    data = texts(
        run,
        a=[f"a {n}" + " a" * (n % 9) for n in range(300)],
        b=[f"b {n}" + " b" * 15 for n in range(10)],
    )
    loader = data.loader("train", pack=32, whole=True, mix={"a": 0.4, "b": 0.6})
    epochs = [[tokens for sequence in rows_in(loader) for tokens, _ in sequence] for _ in range(4)]
    for rows in epochs:
        of_a = sum(len(tokens) for tokens in rows if tokens[0] == 64)
        assert of_a / sum(map(len, rows)) == pytest.approx(0.4, abs=0.02)
    assert len({tokens for rows in epochs for tokens in rows}) == 310
    loader.set_epoch(1)
    state, again = (
        loader.state_dict(),
        data.loader("train", pack=32, whole=True, mix={"a": 2, "b": 3}),
    )
    again.load_state_dict(state)
    assert torch.equal(next(iter(again))[1], next(iter(loader))[1])
