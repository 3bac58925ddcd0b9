"""A run's work grows with what it has to do, and not with the paths or the runs that lead there."""

from unittest.mock import patch

import pytest
import torch

import tensorprep as tp
from tensorprep.tasks.core.node import Node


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
