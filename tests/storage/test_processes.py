"""Runs and clean-ups as real processes: killed, and side by side."""

import os
import random
import shutil
import time
from contextlib import contextmanager

import pytest
import torch

import tensorprep as tp
from tests import every_step, jobs
from tests.helpers import (
    artifacts,
    assert_same,
    computed,
    counts,
    gc,
    page_rows,
    pages,
    verify,
    write_photos,
)
from tests.jobs import processes

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("TENSORPREP_TEST_KILLS", "8"))


@pytest.fixture(autouse=True)
def _small_pages():
    with page_rows(24):
        yield


@contextmanager
def started(job, *arguments):
    ready = processes.Event()
    page_size = os.environ.get("TENSORPREP_PAGE_ROWS", "")
    process = processes.Process(target=jobs.perform, args=(ready, page_size, job, *arguments))
    process.start()
    try:
        assert ready.wait(120)
        yield process
    finally:
        process.kill()
        process.join()


def seconds_for(job, *arguments):
    with started(job, *arguments) as process:
        start = time.monotonic()
        process.join(300)
        assert process.exitcode == 0
        return time.monotonic() - start


def stored_rows(kind):
    return sum(len(torch.load(path, weights_only=True)["keys"]) for path in artifacts(kind))


def test_a_killed_run_keeps_the_last_version_and_its_finished_partitions(run, tmp_path):
    photos, draws, left = write_photos(tmp_path / "photos", 30), random.Random(0), []
    before = run(jobs.pipeline(photos), store="start")
    write_photos(photos, 900, start=30)
    duration = seconds_for(jobs.run, photos, "whole")
    after = tp.open("photos", store="whole")
    assert len(pages("whole")) > 20
    for _ in range(KILLS // 2):
        shutil.rmtree(".tensorprep", ignore_errors=True)
        shutil.copytree("start", ".tensorprep")
        with started(jobs.run, photos, None):
            time.sleep(draws.uniform(0.2, 1) * duration)
        found = tp.open("photos")
        assert_same(found, before if len(found) == 30 else after)
        left.append([930 - stored_rows(kind) for kind in ("load", "embed")])
        resumed = run(jobs.pipeline(photos))
        assert computed(resumed) == left[-1]
        assert_same(resumed, after)
        assert verify()["ok"]
    print("rows left after each kill:", left)


def test_a_killed_run_of_every_kind_of_step_resumes_to_the_same_version(run, tmp_path):
    def write(numbers):
        for n in numbers:
            every_step.write_row(tmp_path / f"set/{'ab'[n % 2]}/{n}.png", n, n)

    draws, left = random.Random(0), []
    write(range(100, 110))
    before = run(every_step.pipeline("set"), store="start", foreseen=False)
    write([*range(10), *range(110, 400)])
    duration = seconds_for(jobs.run_every_step, "whole")
    after = tp.open("set", store="whole")
    for _ in range(KILLS // 2):
        shutil.rmtree(".tensorprep", ignore_errors=True)
        shutil.copytree("start", ".tensorprep")
        with started(jobs.run_every_step, None):
            time.sleep(draws.uniform(0.2, 1) * duration)
        found = tp.open("set")
        assert_same(found, before if len(found) == len(before) else after, tables=every_step.TABLES)
        resumed = run(every_step.pipeline("set"), foreseen=False)
        left.append(len(counts(resumed)))
        assert_same(resumed, after, tables=every_step.TABLES)
        assert verify()["ok"]
    print("steps left after each kill:", left)


def test_a_killed_gc_leaves_every_listed_version_whole(run, tmp_path):
    photos, draws, left = tmp_path / "photos", random.Random(0), []
    for day in range(8):
        write_photos(photos, 40, start=40 * day)
        (photos / f"cat/{2 * day:04}.png").unlink()
        run(jobs.pipeline(photos), store="start")
    shutil.copytree("start", "whole")
    expected, duration = tp.open("photos", store="start"), seconds_for(jobs.gc, "whole")
    for _ in range(KILLS // 2):
        shutil.rmtree(".tensorprep", ignore_errors=True)
        shutil.copytree("start", ".tensorprep")
        with started(jobs.gc, None):
            time.sleep(draws.uniform(0, 0.6) * duration)
        left.append(len(artifacts("*")))
        assert verify()["ok"]
        assert_same(tp.open("photos"), expected)
        assert computed(run(jobs.pipeline(photos))) == [0, 0]
        gc()
        assert len(artifacts("*")) == 2
    print("artifacts left after each kill:", left)


def test_four_runs_beside_gc_and_a_reader(run, tmp_path):
    photos = write_photos(tmp_path / "photos", 30)
    run(jobs.pipeline(photos))
    write_photos(photos, 600, start=30)
    stop = processes.Event()
    with (
        started(jobs.gc_until, stop) as cleaner,
        started(jobs.read_until, stop) as reader,
        started(jobs.run, photos, None) as one,
        started(jobs.run, photos, None) as same,
        started(jobs.run, photos, None, "twin") as twin,
        started(jobs.run, photos, None, "larger", 40) as other,
    ):
        for process in (one, same, twin, other):
            process.join(300)
        stop.set()
        for process in (cleaner, reader):
            process.join(60)
        assert [p.exitcode for p in (one, same, twin, other, cleaner, reader)] == [0] * 6
    assert verify()["ok"]
    for name, size in (("photos", 32), ("twin", 32), ("larger", 40)):
        assert_same(tp.open(name), run(jobs.pipeline(photos, size), store="afresh"))
