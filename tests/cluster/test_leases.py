"""On object storage, gc spares what a run or a reader claims, for as long as that is renewed."""

import gc as python_gc
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import tensorprep as tp
from tensorprep.flows.cleanup import clean_up
from tensorprep.storage.backend import notices
from tensorprep.storage.upkeep.gc import _Collector
from tests.helpers import computed, eventually, gc, page_rows, verify

ROWS = np.random.default_rng(0).random((200, 4), np.float32)


pytestmark = pytest.mark.cluster
LAPSE = 6


@pytest.fixture
def store(bucket):
    with page_rows(16), patch.object(notices, "LAPSE_SECONDS", LAPSE):
        yield bucket


def rows(start, **steps):
    return tp.Pipeline(source=ROWS[start : start + 100], steps={"load": {}} | steps)


def cut_off():
    """From now on no notice is renewed."""
    return patch.object(notices.Notice, "_renew", lambda _: None)


def test_a_reader_keeps_its_version_while_it_lives(run, s3, store):
    run(rows(0), store=store)
    reader = tp.open("data", store=store)
    run(rows(100), store=store)
    time.sleep(LAPSE + 2)
    assert gc("--store", store)["versions_open"] == 1
    assert np.array_equal(reader["load"][:], ROWS[:100])
    del reader
    assert len(gc("--store", store)["versions_removed"]) == 1
    assert (s3.files.find(f"{store}/leases"), verify("--store", store)["ok"]) == ([], True)


def test_what_a_killed_process_leaves_lapses(run, s3, store):
    first = run(rows(0), store=store).version
    script = "import os, sys, tensorprep as tp; data = tp.open('data', store=sys.argv[1]); "
    for ending, left in (("pass", 0), ("os._exit(0)", 1)):
        subprocess.run([sys.executable, "-c", script + ending, store], check=True)
        gc("--store", store)
        assert len(s3.files.find(f"{store}/leases")) == left
    s3.files.pipe_file(f"{store}/leases/{'0' * 16}.sweep", b"")  # as gc would leave it
    run(rows(100), store=store)  # it waits until that has lapsed
    assert gc("--store", store)["versions_removed"] == [f"data@{first}"]
    assert s3.files.find(f"{store}/leases") == []


def test_a_run_that_starts_during_a_sweep_waits_for_it(run, store, caplog):
    for start in (0, 100):
        run(rows(start), store=store)
    python_gc.collect()  # nothing is to have them open
    has_decided, sweep_pages = threading.Event(), _Collector._sweep_pages

    def slowly(self, live):
        if not has_decided.is_set():
            has_decided.set()
            eventually(lambda: "Waiting for gc" in caplog.text)
        sweep_pages(self, live)

    with patch.object(_Collector, "_sweep_pages", slowly):
        collect = {"root": store, "keep": 1, "grace": "0", "dry_run": False}
        (cleaner := threading.Thread(target=clean_up, kwargs=collect)).start()
        assert has_decided.wait(60)
        assert np.array_equal(tp.open("data", store=store)["load"][:], ROWS[100:])
        assert "Waiting" not in caplog.text  # gc keeps the latest version anyway
        again = run(rows(0), store=store, foreseen=False)
        cleaner.join()
    assert computed(again) == [100]
    assert np.array_equal(again["load"][:], ROWS[:100])
    assert verify("--store", store)["ok"]


def test_a_sweep_during_a_run_spares_what_it_reuses(run, store):
    @tp.step(version=1)
    def meddle(batch):
        if not os.access("swept", os.F_OK):
            Path("swept").touch()
            time.sleep(LAPSE + 2)
            assert clean_up(store, 1, "0", False)["steps_in_use"] == 1
        return batch

    for start in (0, 100):
        run(rows(start), store=store)
    again = run(rows(0, meddle=meddle), store=store)
    assert (computed(again), Path("swept").exists()) == ([0, 100], True)
    assert torch.equal(again["meddle"][:], again["load"][:])


def test_a_sweep_that_has_lapsed_removes_no_more(run, s3, store):
    for start in (0, 100):
        run(rows(start), store=store)
    before = s3.files.find(f"{store}/artifacts")
    asleep = patch.object(_Collector, "_sweep_pages", lambda *_: time.sleep(LAPSE))
    with cut_off(), asleep, pytest.raises(tp.TensorprepError, match="lease of gc"):
        gc("--store", store)
    assert s3.files.find(f"{store}/artifacts") == before
