"""A run's work grows with what it has to do, and not with the paths or the runs that lead there."""

import os
import sqlite3
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import tensorprep as tp
from tensorprep.storage.store import Store
from tensorprep.tasks.core.node import Node
from tests.helpers import artifacts, assert_same, counts, flip, rot, verify


def plus_one(batch):
    return batch + 1


def average(first, second):
    return (first + second) / 2


def ladder(rungs, rows=6):
    """Each step reads the two before it, and only the last is kept."""
    steps = {"load": {}, "s0": {"use": plus_one}, "s1": {"use": plus_one}}
    for n in range(2, rungs):
        steps[f"s{n}"] = {"use": average, "input": [f"s{n - 1}", f"s{n - 2}"], "keep": False}
    steps[f"s{rungs - 1}"]["keep"] = True
    return tp.Pipeline(source=torch.arange(rows * 1.0)[:, None], steps=steps, name=f"of{rungs}")


@pytest.mark.parametrize("rows_before", [0, 4])
def test_the_ways_through_unkept_steps_are_not_each_followed(rows_before):
    def visits(rungs):
        if rows_before:
            tp.run(ladder(rungs, rows_before), store=f"store{rungs}", quiet=True)
        seen, stores_rows = [], Node.stores_rows.fget
        counting = property(lambda node: seen.append(node) or stores_rows(node))
        with patch.object(Node, "stores_rows", counting):
            data = tp.run(ladder(rungs), store=f"store{rungs}", quiet=True)
        assert len(repr(seen[-1])) < 2000
        last = data[f"s{rungs - 1}"][:]
        torch.testing.assert_close(last, data["load"][:] + 5 / 3, atol=0.01, rtol=0)
        torch.testing.assert_close(data.transform(data["load"][:]), last)
        return len(seen)

    assert visits(26) < 5 * visits(13)


@tp.step(expand=True)
def repeated(row):
    if row == 3:
        raise tp.Reject("it is three")
    return [row, row + 0.5]


def growing(rows):
    """It has each kind of artifact that a plan reads: verdicts, children and rejections."""
    steps = {
        "load": {},
        "number": {"use": torch.flatten},
        "filter": {"min": 1},
        "repeated": {"use": repeated, "input": "load"},
        "pool": {},
    }
    source = torch.arange(rows * 1.0)[:, None]
    return tp.Pipeline(source=source, steps=steps, split={"train": 1}, max_rejected=0.5)


def test_earlier_increments_cost_a_run_only_a_few_stats_each():
    def work(rows):
        with (
            patch("sqlite3.connect", wraps=sqlite3.connect) as asked,
            patch("os.stat", wraps=os.stat) as stats,
            patch("zipfile.ZipFile._RealGetContents", autospec=True, side_effect=parse) as parsed,
        ):
            data = tp.run(growing(rows), quiet=True)
        return data, asked.call_count, parsed.call_count, stats.call_count, len(artifacts("*"))

    parse = zipfile.ZipFile._RealGetContents
    early, *_, late = [work(rows) for rows in range(8, 30, 2)][2:]
    _, asked, parsed, stats, files = (late[0], *np.subtract(late[1:], early[1:]))
    assert (asked, parsed, files) == (0, 0, 8 * 6)
    assert stats <= 10 * files
    assert_same(late[0], tp.run(growing(28), store="fresh", quiet=True), tables=["repeated"])


@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_what_is_remembered_of_a_small_artifact_ends_with_it(harm):
    for rows in (8, 10, 10):
        whole = tp.run(growing(rows), quiet=True)
    for path in artifacts("filter"):
        harm(path)
    again = tp.run(growing(10), quiet=True)
    assert (counts(again), again.version, verify()["ok"]) == ({"filter": 10}, whole.version, True)


def test_damage_that_another_process_finds_shows_in_the_next_look():
    tp.run(growing(8), quiet=True)
    (path,) = artifacts("load")
    ours, theirs, address = Store().catalog, Store().catalog, ("load", path.parent.name)
    rot(path, lambda: ours.entries(*address))
    (entry,) = ours.sound(*address, "rows")
    assert not theirs.is_still_sound(entry)
    assert ours.sound(*address, "rows") == []
