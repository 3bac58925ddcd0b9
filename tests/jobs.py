"""What the processes of a test do. They are forked from one that has made the slow imports."""

import multiprocessing
import os
import urllib.request

import torch

import tensorprep as tp
from tests import every_step, helpers

processes = multiprocessing.get_context("forkserver")
# Not this module itself: before Python 3.13, the fork server ignores our sys.path.
processes.set_forkserver_preload(["timm", "tensorprep.flows.run", "pytest"])


def perform(ready, page_rows, job, *arguments):
    ready.set()
    with helpers.page_rows(page_rows):
        job(*arguments)


def pipeline(photos, size=32):
    return tp.Pipeline(source=photos, steps={"load": {"size": size}, "embed": {}})


def run(photos, store, name=None, size=32):
    tp.run(pipeline(photos, size), store=store, name=name, quiet=True)


def gc(store):
    helpers.gc(*["--store", store] if store else [])


def gc_until(stop):
    while not stop.wait(0.2):
        gc(None)


def read_until(stop):
    first = tp.open("photos")
    expected = first["embed"][:]
    while not stop.wait(0.1):
        torch.testing.assert_close(first.dataset()[0][0], expected[0])
        latest = tp.open("photos")
        rows = [latest.ids.index(name) for name in first.ids]
        torch.testing.assert_close(latest["embed"][:][rows], expected)


def own_step(folder, settings):
    os.chdir(folder)
    steps = {"load": {}, "mine": {"use": "steps:mine", **settings}}
    source = torch.arange(1.0, 9)[:, None]
    data = tp.run(tp.Pipeline(source=source, steps=steps), quiet=True)
    return data["mine"][0].item(), data.summary["steps"]["mine"]["computed"]


def run_every_step(store):
    tp.run(every_step.pipeline("set"), store=store, quiet=True)


@tp.step(external=True)
def post(text, url):
    with urllib.request.urlopen(url, text.encode()) as response:
        return response.read().decode()


def asking(url, rows=2000):
    steps = {"load": {}, "ask": {"use": post, "url": url}}
    return tp.Pipeline(source=[f"text {n}" for n in range(rows)], steps=steps)


def ask(url):
    tp.run(asking(url), quiet=True)
