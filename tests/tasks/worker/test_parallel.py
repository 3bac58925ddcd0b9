"""Steps of the user's on several cores, and beside each other."""

import logging
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbclient
import nbformat
import psutil
import pytest
import torch

import tensorprep as tp
from tests.helpers import assert_same, background, counts, eventually, write_lines

SCRIPT = """
import os, time
import tensorprep as tp

@tp.step(per_row=True, parallel=True)
def where(text, seconds=0.05):
    with open("calls.log", "a") as log:
        print(os.getpid(), file=log)
    time.sleep(seconds)
    return len(text)

pipeline = tp.Pipeline(source=[f"t{n}" for n in range(ROWS)], steps={"load": {}, "where": where})
data = tp.run(pipeline, workers=2, quiet=True)
assert data["where"][:].tolist() == [len(text) for text in data["load"]]
"""


def texts(count, **steps):
    rows = [f"text {n}" for n in range(count)]
    return tp.Pipeline(source=rows, steps={"load": {}} | steps, max_rejected=1)


def processes():
    return set(Path("calls.log").read_text().split()) if Path("calls.log").exists() else set()


@pytest.mark.slow
def test_it_gives_what_one_process_gives(run):
    class Letters:
        def __init__(self):
            self.start = Path("start.txt").read_text()

        def __call__(self, text):
            if text == "TEXT 5":
                raise tp.Reject("it is five")
            return [self.start + text, Path(f"gains/{len(text)}").read_text()]

    def pipeline(parallel):
        shout = {"use": lambda batch: [text.upper() for text in batch], "keep": False}
        letters = {"use": tp.step(expand=True)(Letters), "parallel": parallel}
        return texts(600, shout=shout, letters=letters)

    Path("start.txt").write_text(">")
    for length in (6, 7, 8):
        write_lines(f"gains/{length}", [length])
    data, alone = (run(pipeline(p), foreseen=False, store=str(p)) for p in (True, False))
    assert_same(data, alone, ["letters"])
    assert data.summary["rejected"] == alone.summary["rejected"] != []
    assert counts(run(pipeline(False), store="True")) == {}
    write_lines("gains/6", ["other"])
    assert counts(run(pipeline(False), foreseen=False, store="True"))["letters"] == 9
    assert not [p for p in psutil.Process().children() if "LokyProcess" in str(p.cmdline())]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["script", "notebook"])
def test_nothing_is_to_be_set_up(where):
    code = SCRIPT.replace("ROWS", "100")
    if where == "script":
        subprocess.run([sys.executable, write_lines("mine.py", [code])], check=True)
    else:
        cells = [nbformat.v4.new_code_cell(code)]
        nbclient.NotebookClient(nbformat.v4.new_notebook(cells=cells)).execute()
    assert len(processes()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_processes_end_with_the_run(how):
    script = write_lines("mine.py", [SCRIPT.replace("ROWS", "9999")])
    with background([sys.executable, script], stderr=subprocess.DEVNULL) as process:
        eventually(lambda: len(processes()) == 2)
        workers = [psutil.Process(int(pid)) for pid in processes()]
        process.send_signal(how)
        process.wait(20)
    eventually(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers), 20)


@pytest.mark.slow
def test_errors_and_crashes():
    from tensorprep.tasks.core.runtime.tracebacks import own_traceback

    step = tp.step(per_row=True, parallel=True)
    with pytest.raises(tp.TensorprepError, match="on the row 3: ZeroDivisionError") as error:
        tp.run(texts(5, mine=step(lambda text: 1 / (int(text[-1]) - 3))), quiet=True, workers=1)
    assert "test_parallel.py" in own_traceback(error.value)
    with pytest.raises(tp.TensorprepError, match="A process of the step 'mine' has died"):
        tp.run(texts(5, mine=step(lambda text: os._exit(1))), quiet=True, workers=1)


@pytest.mark.slow
def test_an_error_in_a_process_hides_a_secret(monkeypatch):
    monkeypatch.setenv("MINE", "open-sesame-please")
    greeting = f"Hello {tp.secret('MINE')}"
    fail = tp.step(per_row=True, parallel=True)(lambda text: int(greeting))
    with pytest.raises(tp.TensorprepError, match="Hello <hidden>"):
        tp.run(texts(2, mine=fail), quiet=True, workers=1)


SHARED = {}


def plain(name):
    def step(batch):
        logging.warning(name)
        time.sleep(0.05)
        logging.warning(name)
        return [len(Path(f"{name}.txt").read_text())] * len(batch)

    step.__code__ = step.__code__.replace()  # as if it were written twice
    return step


def seeding(name):
    inner = plain(name)
    return lambda batch: torch.manual_seed(0) and inner(batch)


def writing(name):
    inner = plain(name)
    return lambda batch: Path("scratch").write_text(name) and inner(batch)


def sharing(name):
    inner = plain(name)
    return lambda batch: SHARED.get(name) or inner(batch)


@pytest.mark.parametrize(
    ("kinds", "overlap"),
    [
        ((plain, plain), True),
        ((plain, seeding), False),
        ((sharing, sharing), False),
        ((writing, writing), False),
    ],
)
def test_independent_steps_overlap_where_that_is_safe(run, caplog, kinds, overlap):
    for name in "ab":
        Path(f"{name}.txt").write_text("1")
    steps = {
        name: {"use": kind(name), "input": "load"} for name, kind in zip("ab", kinds, strict=True)
    }
    run(texts(4, **steps), foreseen=False)
    a, b = (
        torch.tensor([r.created for r in caplog.records if r.msg == n], dtype=float).view(-1, 2)
        for n in "ab"
    )
    assert bool(((a[:, None, 0] < b[:, 1]) & (b[:, 0] < a[:, None, 1])).any()) == overlap
    Path("a.txt").write_text("22")
    assert counts(run(texts(4, **steps), foreseen=False)) == {"a": 4}
