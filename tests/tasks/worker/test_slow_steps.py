"""A slow step of the user's loses little to a stop, a failure or a kill."""

import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tensorprep as tp
from tensorprep.tasks.worker import pacing
from tests.helpers import COMMAND, artifacts, background, eventually, write_lines

SLOW = """
import time
import tensorprep as tp

@tp.step(per_row=True)
def ask(text):
    time.sleep(0.2 * (int(text[5:]) >= 100))
    with open("done.log", "a") as log:
        print(text, file=log)
    return len(text)
"""


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_is_heard_within_a_row_and_keeps_every_finished_one(server, stop):
    write_lines("texts.txt", [f"text {n}" for n in range(2000)])
    Path("mine.py").write_text(SLOW)
    Path("p.yaml").write_text("source: texts.txt\nsteps: {load: {}, ask: {use: 'mine:ask'}}")
    (log := Path("done.log")).touch()
    with background([*COMMAND, "run", "p.yaml"], stdout=subprocess.DEVNULL) as process:
        eventually(lambda: "text 105\n" in log.read_text())
        process.send_signal(stop)
        process.wait(60)
    done = len({*log.read_text().splitlines()})
    assert 105 < done < 130
    assert tp.plan("p.yaml")["steps"]["ask"]["reused"] == done


def test_the_rows_before_a_failure_are_kept(run):
    @tp.step(per_row=True)
    def picky(row):
        return row / (int(row) - 30) * (1 // (int(row) != 30))

    pipeline = tp.Pipeline(source=torch.arange(40.0)[:, None], steps={"load": {}, "picky": picky})
    with pytest.raises(tp.TensorprepError, match="failed on the row 30"):
        run(pipeline)
    assert tp.plan(pipeline)["steps"]["picky"]["reused"] == 30


@pytest.mark.parametrize("per_row", [True, False])
def test_finished_rows_reach_the_disk_while_the_task_goes_on(run, monkeypatch, per_row):
    for name in ("compute.FLUSH_SECONDS", "producer.BATCH_SECONDS", "pacing.BATCH_SECONDS"):
        monkeypatch.setattr(f"tensorprep.tasks.worker.{name}", 0)
    pipeline = tp.Pipeline(
        source=torch.arange(40.0)[:, None],
        steps={"load": {}, "mine": tp.step(per_row=per_row)(lambda values: values * 2)},
    )
    assert run(pipeline)["mine"][:].flatten().tolist() == [*range(0, 80, 2)]
    assert len(artifacts("custom")) >= (40 if per_row else 3)


@pytest.mark.parametrize(
    ("each_call", "each_row", "longest", "most_calls"), [(0, 0.3, 10, 400), (2.1, 0, 2.1, 10)]
)
def test_batches_are_short_unless_each_call_is_slow(
    monkeypatch, each_call, each_row, longest, most_calls
):
    seconds = []
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: sum(seconds)))
    for rows in pacing.Pace(2000, 2000, first=32):
        seconds.append(each_call + each_row * len(rows))
    assert max(seconds) <= longest
    assert len(seconds) <= most_calls
