"""After any history, a run equals one from scratch and computes only what the store lacks."""

import gc as python_gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import tensorprep as tp
from tensorprep.flows.cleanup import clean_up
from tests.helpers import artifacts, assert_same, computed, flip, write_photo

contents, picks = st.integers(0, 9), st.integers(0, 99)
STEPS = ("load", "mine")


def mine(batch, labels, gain):
    return batch.flatten(1).float() * gain + labels[:, None]


class History(RuleBasedStateMachine):
    """`held` models the store: what each step has computed, in the terms of the test."""

    def __init__(self):
        super().__init__()
        os.chdir(tempfile.mkdtemp(dir=self.folder))
        self.files, self.size, self.gain, self.names = {}, 4, 1, iter(range(1000))
        self.held, self.in_file, self.latest = set(), {}, set()
        for name, content in (("a/fixed.png", 100), ("b/fixed.png", 101)):
            write_photo(Path("photos", name), content)

    def pick(self, number):
        return sorted(self.files)[number % len(self.files)]

    @rule(content=contents, label=st.sampled_from("ab"))
    def add(self, content, label):
        self.files[write_photo(f"photos/{label}/{next(self.names)}.png", content)] = content

    @precondition(lambda self: self.files)
    @rule(number=picks, content=contents)
    def edit(self, number, content):
        self.files[write_photo(self.pick(number), content)] = content

    @precondition(lambda self: self.files)
    @rule(number=picks)
    def delete(self, number):
        self.pick(number).unlink()
        del self.files[self.pick(number)]

    @precondition(lambda self: self.files)
    @rule(number=picks, label=st.sampled_from("ab"))
    def rename_or_relabel(self, number, label):
        old = self.pick(number)
        self.files[old.rename(f"photos/{label}/{next(self.names)}.png")] = self.files.pop(old)

    @rule(size=st.integers(4, 5), gain=st.integers(1, 2))
    def change_a_step(self, size, gain):
        self.size, self.gain = size, gain

    @precondition(lambda self: self.in_file)
    @rule(number=picks, how=st.sampled_from([flip, Path.unlink]))
    def damage(self, number, how):
        path = sorted(self.in_file)[number % len(self.in_file)]
        self.held -= self.in_file.pop(path)
        how(path)

    @precondition(lambda self: self.latest)
    @rule()
    def lose_the_index(self):
        Path(".tensorprep/index.sqlite").unlink(missing_ok=True)

    @precondition(lambda self: self.latest)
    @rule()
    def gc(self):
        python_gc.collect()
        clean_up(None, 1, "0", False)
        self.held &= self.latest  # all that it promises to keep
        self.in_file = {path: self.held_in(path) for path in artifacts("*")}

    def held_in(self, path):
        step = "load" if path.parent.name == "load" else "mine"
        return {row for row in self.held if row[0] == step}

    @rule()
    def run(self):
        steps = {"load": {"size": self.size}, "mine": {"use": mine, "gain": self.gain}}
        pipeline = tp.Pipeline(source="photos", steps=steps)
        rows = {(c, path.parent.name) for path, c in self.files.items()} | {(100, "a"), (101, "b")}
        self.latest = {("load", self.size, content) for content, _ in rows}
        self.latest |= {("mine", self.size, self.gain, *row) for row in rows}
        lacking = [{row for row in self.latest - self.held if row[0] == step} for step in STEPS]
        before = {path: path.stat().st_ctime_ns for path in artifacts("*")}
        data = tp.run(pipeline, quiet=True)
        assert all(
            done <= len(needed) for done, needed in zip(computed(data), lacking, strict=True)
        )
        shutil.rmtree("scratch", ignore_errors=True)
        assert_same(data, tp.run(pipeline, store="scratch", quiet=True))
        assert torch.equal(data["mine"][:], mine(data["load"][:], data.labels, self.gain))
        self.held |= self.latest
        for path in artifacts("*"):
            if before.get(path) != path.stat().st_ctime_ns:
                self.in_file[path] = lacking[path.parent.name != "load"]
        # Rows that the model had given up may still lie in an older file.
        for path in self.in_file:
            if computed(data)[at := path.parent.name != "load"] < len(lacking[at]):
                self.in_file[path] = self.in_file[path] | lacking[at]

    def teardown(self):
        self.run()


@pytest.mark.slow
def test_any_history(server, tmp_path):
    History.folder = tmp_path
    quick = settings(
        max_examples=int(os.environ.get("TENSORPREP_TEST_HISTORIES", "10")),
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(History, settings=quick)
