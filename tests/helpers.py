import gc as python_gc
import importlib.util
import io
import itertools
import json
import mmap
import os
import re
import runpy
import shutil
import signal
import struct
import subprocess
import sys
import time
import zipfile
import zlib
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
import pytest
import torch
from PIL import Image

import tensorprep as tp

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "tensorprep"]
RESNET18 = "timm/resnet18.a1_in1k"
RESNET50 = "timm/resnet50.a1_in1k"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PIXELS_ONLY = {"load": {"size": 16}}


def write_photo(path, seed, size=(48, 40), **options):
    blobs = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC).save(path, **options)
    return path


def write_photos(folder, count, start=0, classes=("cat", "dog")):
    for seed in range(start, start + count):
        write_photo(folder / classes[seed % len(classes)] / f"{seed:04}.png", seed)
    return folder


def small(source, **steps):
    """The default image pipeline at a size that is quick, with some steps changed or added."""
    return tp.Pipeline(
        source=source, steps={"load": {"size": 32}, "normalise": {}, "embed": {}} | steps
    )


def only_load(source):
    """In a store that all tests share, so that a plan can tell the version of known rows."""
    store = Path(os.environ["PREFECT_HOME"]).with_name("loaded")
    unrelated = {"max_removed": 1, "keep_splits": False}  # each source replaces the one before
    return tp.Pipeline(source=source, steps={"load": {}}, store=store, name="loaded", **unrelated)


def loaded(source):
    return tp.run(only_load(source), quiet=True)


def planned(source, **settings):
    """The summary of a plan that only loads."""
    return tp.plan(tp.Pipeline(source=source, steps={"load": {}}, name="planned", **settings))


def said(summary):
    return "\n".join([*summary["reading"], *summary["notes"], *summary["warnings"]])


def warned(summary):
    """Less what follows from a test's few rows, or from the run before it."""
    others = "No row falls in|have no training rows|A split lacks|previous version|changes hands"
    return "\n".join(line for line in summary["warnings"] if not re.search(others, line))


def write_lines(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))
    return str(path)


def write_tree(*patterns, root="set"):
    """A photo for each path that patterns such as "[a,b]/[1,2].png" stand for."""
    for pattern in patterns:
        choices = [part.split(",") for part in re.split(r"[][]", pattern)]
        for name in map("".join, itertools.product(*choices)):
            write_photo(Path(root, name), zlib.crc32(name.encode()), (8, 8))
    return root


def version_of(source):
    return tp.plan(only_load(source))["version"] or loaded(source).version


@contextmanager
def refused(message):
    """As the user's mistake, which trying again cannot help."""
    with pytest.raises(tp.TensorprepError, match=message) as refusal:
        yield refusal
    assert refusal.value.exit_code == 2


class Trap:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


def computed(run):
    return [step["computed"] for step in run.summary["steps"].values()]


def counts(run):
    """The steps that computed any rows, and how many."""
    return {
        name: step["computed"] for name, step in run.summary["steps"].items() if step["computed"]
    }


def reasons(run):
    return [step["reason"] for step in run.summary["steps"].values()]


def assert_same(data, other, tables=()):
    assert (data.version, data.ids, data.classes) == (other.version, other.ids, other.classes)
    assert data.splits == other.splits
    assert torch.equal(data.labels, other.labels)
    for column in data.columns:
        for epoch in range(data[column].epochs or 1):
            ours, theirs = (d[column].at_epoch(epoch)[:] for d in (data, other))
            if data[column].dtype in (str, bytes, object):
                assert ours == theirs
            else:
                torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, equal_nan=True)
    for table in tables:
        assert_same(data.table(table), other.table(table))


def example(name):
    """A module in examples/."""
    spec = importlib.util.spec_from_file_location(name, ROOT / f"examples/{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def environment(changes):
    """A child process with Prefect settings of its own chooses its way as a user's does."""
    merged = os.environ | (changes or {})
    if any(name.startswith("PREFECT_") for name in changes or ()):
        merged.pop("TENSORPREP_TEST_IN_PROCESS", None)
    return merged


def cli(*arguments, code=0, env=None, traceback=False, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment(env),
        timeout=600,
        **options,
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert ("Traceback" in done.stderr) == traceback
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def command(*arguments):
    """What the command prints with --json, without the wait for a process of its own."""
    line = ["tensorprep", *map(str, arguments), "--json"]
    with patch("sys.argv", line), redirect_stdout(out := io.StringIO()), suppress(SystemExit):
        runpy.run_module("tensorprep", run_name="__main__")
    if "error" in (found := json.loads(out.getvalue())):
        raise tp.TensorprepError(found["error"])
    return found


def gc(*options, keep=1, grace=0):
    python_gc.collect()  # a version stays for as long as an object has it open
    return command("gc", "--keep", keep, "--grace", grace, *options)


def verify(*options):
    return command("verify", *options)


def eventually(look, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return found


@contextmanager
def background(command, env=None, **options):
    process = subprocess.Popen(
        [*map(str, command)],
        env=environment(env),
        text=True,
        # A shell starts background jobs with SIGINT ignored, and children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        **options,
    )
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(30)
        finally:
            process.kill()


class Api:
    """A Prefect server's REST interface."""

    def __init__(self, addresses):
        self.url, self.ui = addresses["api"], addresses["ui"]
        file = addresses.get("password_file")
        self.password = file and Path(file).read_text().strip()
        self.auth = file and tuple(self.password.split(":"))
        self._client = httpx.Client(base_url=self.url, auth=self.auth, trust_env=False, timeout=30)

    @property
    def env(self):
        """Points Prefect's own commands at this server."""
        return {"PREFECT_API_URL": self.url, "PREFECT_API_AUTH_STRING": self.password}

    def get(self, path):
        return self._ask("GET", path)

    def post(self, path, **body):
        return self._ask("POST", path, json=body)

    def _ask(self, method, path, **content):
        """A server whose SQLite is busy answers 503, which Prefect's own client retries too."""

        def answer():
            response = self._client.request(method, path, **content)
            return response.status_code != httpx.codes.SERVICE_UNAVAILABLE and response

        return eventually(answer).raise_for_status().json()

    def of_run(self, what, flow_run_id):
        return self.post(f"/{what}/filter", flow_runs={"id": {"any_": [flow_run_id]}})

    def tasks(self, flow_run_id):
        """The state of each task by its name, once the last one is recorded."""

        def recorded():
            states = {t["name"]: t["state_name"] for t in self.of_run("task_runs", flow_run_id)}
            is_whole = "build loaders" in states and not {"Running", "Pending"} & {*states.values()}
            return is_whole and states

        return eventually(recorded)

    def edges(self, flow_run_id):
        """Of the graph that the UI draws, by the tasks' names."""
        self.tasks(flow_run_id)
        names = {task["id"]: task["name"] for task in self.of_run("task_runs", flow_run_id)}
        nodes = self.get(f"/flow_runs/{flow_run_id}/graph-v2")["nodes"]
        return {(names[up["id"]], names[own]) for own, node in nodes for up in node["parents"]}

    def flow_runs(self, name):
        runs = self.post("/flow_runs/filter", flow_runs={"name": {"like_": name}})
        return sorted(runs, key=lambda run: run["expected_start_time"])


def read_addresses(process):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if line == "}\n":
            break
    return Api(json.loads("".join(lines)))


@contextmanager
def ui_process(env=None):
    command = [*COMMAND, "ui", "--port", "0", "--json"]
    with background(command, env, stdout=subprocess.PIPE) as process:
        yield read_addresses(process)


def probe_accuracy(data, epochs=30):
    """Of a linear classifier trained from the loaders, on val and test together."""
    torch.manual_seed(0)
    loaders = data.loaders()
    train = loaders.pop("train")
    model = torch.nn.Linear(next(iter(train))[0].shape[1], len(data.classes))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for inputs, targets in train:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimiser.step()
    hits = [model(x).argmax(1) == y for loader in loaders.values() for x, y in loader]
    return torch.cat(hits).float().mean().item()


def artifacts(kind, store=".tensorprep"):
    return sorted(Path(store).glob(f"artifacts/{kind}/**/*.pt"))


def pages(store=".tensorprep"):
    return set(Path(store).glob("pages/*.pt"))


def page_rows(count):
    """So that a few rows cross the edges of pages, and lie in temporary files."""
    return patch.dict(os.environ, TENSORPREP_PAGE_ROWS=str(count))


@contextmanager
def files_read():
    """Gives the list of the paths that Python code opens for reading."""
    paths = []

    def opened(path, mode="r", *rest, real=io.open, **options):
        paths.extend([str(path)] * (mode in ("r", "rb")))
        return real(path, mode, *rest, **options)

    with patch("io.open", opened), patch("builtins.open", opened):
        yield paths


def settle():
    """Files that were written just now are not yet trusted to show a change."""
    time.sleep(2.05)


def first_value(path):
    """Its place in a file of `torch.save`."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        header = next(m for m in archive.infolist() if m.filename.endswith("/data/0")).header_offset
        file.seek(header + 26)  # the lengths of its name and its padding
        return header + 30 + sum(struct.unpack("<HH", file.read(4)))


def flip(path):
    """One bit of the values, leaving the size and the time of modification."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[first_value(path) if path.suffix == ".pt" else len(content) // 2] ^= 1
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rot(path, look):
    """One bit of the values, leaving no trace at all in the status that `look` saw."""
    at = first_value(path)
    # Only the first write to a mapped page changes the file's times.
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[at] = mapped[at]
        look()
        mapped[at] ^= 1


@contextmanager
def browser_page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page(viewport={"width": 1400, "height": 1000})


@contextmanager
def as_rank(rank, ranks):
    group = {"is_initialized": lambda: True, "get_rank": lambda: rank}
    with patch.multiple("torch.distributed", **group, get_world_size=lambda: ranks):
        yield
