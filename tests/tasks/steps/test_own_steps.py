import functools
import os
import random
import string
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from prefect.task_runners import ProcessPoolTaskRunner
from torch import nn
from transformers import GPT2Tokenizer

import tensorprep as tp
from tests.helpers import cli_json, computed, example, reasons, small, write_photos

STEPS = """
import tensorprep as tp
import helpers

OFFSET = 1
UNUSED = 0

def shift(batch):
    return batch + OFFSET

def unrelated():
    return 1

@tp.step
def mine(batch, amount=1):
    return shift(helpers.scale(batch.float())) * amount
"""
HELPERS = "GAIN = 2\n\ndef scale(batch):\n    return batch * GAIN\n\ndef spare():\n    return 1\n"
PIPELINE = """
source: photos
steps:
  load: {size: 8}
  beside: {use: normalise, stats: {mean: 0, std: 1}}
  mine: {use: "my_steps:mine", input: load, amount: 2}
  below: {use: normalise, stats: {mean: 0, std: 2}}
"""


@pytest.fixture
def project(photos):
    for name, text in {"my_steps.py": STEPS, "helpers.py": HELPERS, "p.yaml": PIPELINE}.items():
        Path(name).write_text(text)


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.fixture(scope="module")
def version_of(tmp_path_factory):
    """A plan tells the version once the rows are loaded."""
    store = tmp_path_factory.mktemp("store")
    pixels = tp.Pipeline(source=write_photos(store / "photos", 24), steps={"load": {"size": 8}})
    for pipeline in (pixels, rows()):
        tp.run(pipeline, store=store, name="loaded", quiet=True)

    def version_of(target):
        version = tp.plan(target, store=store)["version"]
        assert version
        return version

    return version_of


def rows(**steps):
    inputs = torch.rand(20, 6, generator=torch.Generator().manual_seed(0))
    return tp.Pipeline(source=(inputs, torch.arange(20) % 2), steps={"load": {}} | steps)


@pytest.mark.slow
def test_editing_a_helper_recomputes_that_step_and_those_below(run, project):
    first = run("p.yaml")
    assert torch.equal(first["mine"][:], (first["load"][:] * 2.0 + 1) * 2)
    edit("helpers.py", "batch * GAIN", "batch - GAIN")
    second = run("p.yaml")
    assert computed(second) == [0, 0, 24, 24]
    assert reasons(second)[2:] == ["its code changed", "mine changed (its code changed)"]
    assert torch.equal(second["mine"][:], (first["load"][:] - 2.0 + 1) * 2)
    assert cli_json("plan", "p.yaml", env={"PYTHONHASHSEED": "7"})["version"] == second.version
    edit("p.yaml", "amount: 2", "amount: 3")
    assert reasons(run("p.yaml"))[2] == "amount: 2 -> 3"


@pytest.mark.parametrize(
    ("file", "old", "new", "matters"),
    [
        ("my_steps.py", "OFFSET = 1", "OFFSET = 2", True),
        ("my_steps.py", "batch + OFFSET", "batch - OFFSET", True),
        ("my_steps.py", "amount=1", "amount=5", True),
        ("helpers.py", "GAIN = 2", "GAIN = 3", True),
        ("helpers.py", "return 1", "return 2", True),
        ("my_steps.py", "UNUSED = 0", "UNUSED = 1", False),
        ("my_steps.py", "return 1", "return 2", False),
        ("my_steps.py", "@tp.step", "\n\ndef more():\n    pass\n# why\n@tp.step", False),
        ("my_steps.py", "    return shift(", '    """Doc."""\n    return shift(  # so\n', False),
        ("helpers.py", "GAIN = 2", "# a comment\nGAIN  =  (2)", False),
    ],
)
def test_what_changes_the_key(version_of, project, file, old, new, matters):
    before = version_of("p.yaml")
    edit(file, old, new)
    assert (version_of("p.yaml") != before) == matters


@pytest.mark.parametrize(
    "body",
    [
        "import helpers as h; return h.scale(batch)",
        "from helpers import GAIN; return batch * GAIN",
        "import helpers; return getattr(helpers, 'sc' + str('ale'))(batch)",
    ],
)
def test_values_are_followed_through_imports_in_a_function(version_of, project, monkeypatch, body):
    Path("my_steps.py").write_text(f"def mine(batch, amount):\n    {body}\n")
    before = version_of("p.yaml")
    monkeypatch.setattr(sys.modules["helpers"], "GAIN", 5)
    assert version_of("p.yaml") != before


class Scaler:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, batch):
        return batch * self.gain


def closure(value):
    return lambda batch: batch * value


def times(batch, gain):
    return batch * gain


@pytest.mark.parametrize(
    "make",
    [
        closure,
        Scaler,
        lambda n: Scaler(n).__call__,
        lambda n: closure(torch.full([3], n)),
        lambda n: closure({"a": [np.array([n])], "b": {"x", "y", n}}),
        lambda n: functools.partial(times, gain=n),
        lambda n: torch.no_grad()(closure(n)),
        lambda n: closure(functools.cache(closure(n))),
        lambda n: closure(nn.Sequential(nn.LeakyReLU(n))),
        lambda n: [lambda b: b + 1, lambda b: b + 2][n - 1],
        lambda n: {"use": times, "gain": torch.tensor(n)},
    ],
)
def test_captured_values_are_in_the_key(version_of, make):
    one, again, two = (version_of(rows(mine=make(n))) for n in (1, 1, 2))
    assert one == again != two


CELLS = {
    "pydantic": "import pydantic\nclass C(pydantic.BaseModel):\n gain: float | None = {n}\n"
    "def mine(b): return b * C().gain",
    "dataclass": "import dataclasses as d\n@d.dataclass\nclass C:\n"
    " gain: list = d.field(default_factory=lambda: [{n}])\ndef mine(b): return b * C().gain[0]",
    "enum set": "import enum\nclass M(enum.Enum):\n A = 'a'; B = 'b'; C = {n}\n"
    "ON = set(M)\ndef mine(b): return b * len(ON)",
    "metaclass": "class M(type):\n def gain(c): return {n}\nclass C(metaclass=M): pass\n"
    "def mine(b): return b * C.gain()",
    "dispatch": "import functools\n@functools.singledispatch\ndef f(x): return 0\n"
    "f.register(int, lambda x: {n})\ndef mine(b): return b * f(1)",
    "filled cache": "import functools\nG = {n}\n@functools.lru_cache(2)\ndef f(): return G\n"
    "f(); G = 0\ndef mine(b): return b * f()",
    "filled unbounded cache": "import functools\nG = {n}\n@functools.cache\ndef f(): return G\n"
    "f(); G = 0\ndef mine(b): return b * f()",
    "compiled": "import torch, sys\nnet = torch.compile(torch.nn.LeakyReLU({n}))\n"
    "def mine(b): print(net.modules(), file=sys.stderr); return net(b)",
    "over compiled": "import torch, functools\ndef scaled(f):\n"
    " return functools.wraps(f)(lambda b: f(b) * {n})\n"
    "@scaled\n@torch.compile\ndef mine(b): return b",
    "usual globals": "import argparse, logging, pathlib, re\n"
    "from torchvision.transforms import v2\n"
    "all = logging.getLogger('a'), re.compile('a'), pathlib.Path('a'), argparse.Namespace(a=1)\n"
    "blur = v2.GaussianBlur(3, {n})\ndef mine(b): return all and blur(b)",
    "cython": "from numpy.random import default_rng\n"
    "def mine(b): return b * default_rng({n}).random()",
    "variable in pieces": "import os\nos.environ['MY_APP_GAIN'] = '{n}'\nAPP = 'MY_APP'\n"
    "def mine(b): return b * int(os.getenv(f'{{APP}}_GAIN'))",
    "variable by a template": "import os\nos.environ['MY_APP_GAIN'] = '{n}'\n"
    "def mine(b, app='app'): return b * int(os.getenv('MY_%s_GAIN' % app.upper()))",
    "variable": "import os\nos.environ['MY_APP_GAIN'] = '{n}'\n"
    "def mine(b, name='gain'): return b * int(os.environ[f'MY_APP_{{name.upper()}}'])",
}


@pytest.mark.parametrize("cell", CELLS)
def test_a_notebook_has_one_key_for_each_meaning(version_of, cell, monkeypatch):
    monkeypatch.setenv("MY_APP_GAIN", "0")

    def version(n):
        exec(CELLS[cell].format(n=n), scope := {"__name__": "__main__"})
        return version_of(rows(mine=scope["mine"]))

    assert version(1) == version(1) != version(2)


def test_a_model_that_is_loaded_once_follows_its_file(run, project):
    Path("my_steps.py").write_text(
        "import functools, pathlib, tensorprep as tp\n@functools.cache\ndef gain():\n"
        "    return int(pathlib.Path('gain.txt').read_text())\n@tp.step(files='gain.txt')\n"
        "def mine(batch, amount):\n    return batch * 0.0 + gain()\n"
    )
    for gain in (1, 22):
        Path("gain.txt").write_text(str(gain))
        assert run("p.yaml")["mine"][0].unique().tolist() == [gain]
        assert computed(run("p.yaml")) == [0] * 4


def test_a_partial_keeps_its_own_labels(run):
    step = functools.partial(lambda batch, labels: batch * 0 + len(labels), labels="abc")
    assert run(rows(mine=step))["mine"][0, 0] == 3


def test_environment_variables_that_the_code_names_are_in_the_key(version_of, project, monkeypatch):
    edit("helpers.py", "batch * GAIN", "batch * float(os.environ.get('MY_GAIN', 1))")
    edit("helpers.py", "GAIN = 2", "import os")
    before = version_of("p.yaml")
    monkeypatch.setenv("OTHER", "2")
    assert version_of("p.yaml") == before
    monkeypatch.setenv("MY_GAIN", "2")
    assert version_of("p.yaml") != before


def test_code_without_a_file_and_code_older_than_its_file(version_of, run, tmp_path):
    cell = {"__name__": "__main__"}
    exec("def helper(b): return b + 1\ndef mine(b): return helper(b)", cell)
    before = version_of(rows(mine=cell["mine"]))
    exec("def helper(b): return b + 2", cell)
    assert version_of(rows(mine=cell["mine"])) != before

    def imported():
        module = {"__name__": "stale", "__file__": str(tmp_path / "stale.py")}
        exec(compile(Path("stale.py").read_text(), module["__file__"], "exec"), module)
        return module["mine"]

    Path("stale.py").write_text("def mine(b):\n    return b * 0 + 1\n")
    old = imported()
    edit("stale.py", "+ 1", "+ 2")
    assert [run(rows(mine=f))["mine"][0, 0] for f in (old, imported())] == [1, 2]


def test_what_cannot_be_hashed_asks_for_a_version(version_of, run):
    with open(__file__) as file:
        for function in (lambda b: b * bool(file), lambda b: eval("b")):
            with pytest.raises(tp.TensorprepError, match=r"'mine' cannot be hashed.*version="):
                tp.plan(rows(mine=function))
            versions = [version_of(rows(mine=tp.step(version=n)(function))) for n in (1, 1, 2)]
            assert versions[0] == versions[1] != versions[2]
    with pytest.raises(tp.TensorprepError, match="seeds"):
        tp.plan(rows(mine=closure(np.random.default_rng())))


def test_declared_files_are_in_the_key(run, tmp_path):
    @tp.step(files=[tmp_path / "gain.txt"])
    def mine(batch):
        return batch * 0 + int(Path("gain.txt").read_text())

    with pytest.raises(tp.TensorprepError, match=r"gain\.txt"):
        tp.plan(rows(mine=mine))
    for gain in (1, 2):
        Path("gain.txt").write_text(str(gain))
        data = run(rows(mine=mine))
        assert data["mine"][0, 0] == gain
    assert reasons(data)[1] == "a file that it reads changed"


@pytest.mark.parametrize("vocabulary", ["tokenizer", "dict", "few words"])
def test_a_vocabulary_names_no_variables(version_of, monkeypatch, vocabulary):
    words = ["environ", "getenv", "argv", "_", *string.ascii_uppercase]
    if vocabulary == "few words":
        before = version_of(pipeline := rows(mine=lambda b: b + len(words)))
    else:
        known = {word: n for n, word in enumerate(words + [f"a{n}" for n in range(30_000)])}
        known = known if vocabulary == "dict" else GPT2Tokenizer(vocab=known, merges=[])
        pipeline = rows(mine=lambda b: b + len(known) + int(os.getenv("MY_GAIN", "0")))
        before = version_of(pipeline)
    monkeypatch.setenv("SOME_JOB_ID", "2")
    monkeypatch.setattr(sys, "argv", ["train.py", "--other"])
    assert version_of(pipeline) == before
    monkeypatch.setenv("MY_GAIN", "2")
    assert (version_of(pipeline) == before) == (vocabulary == "few words")


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1)])
def test_a_step_that_is_often_lucky_is_still_refused(run, draw):
    for salt in range(4):
        step = {"use": lambda b: b.flip(1) if draw() < 0.5 else b, "version": salt}
        with pytest.raises(tp.TensorprepError, match="another result each time"):
            run(rows(mine=step))


def test_a_step_that_fills_a_cache_is_still_reused(run):
    seen = []
    pipeline = rows(mine=lambda batch: seen.append(len(batch)) or batch)
    assert [computed(run(pipeline))[1] for _ in range(2)] == [20, 0]


def test_labels_seeds_and_new_targets(run, photos):
    def mine(batch, labels, seeds):
        return seeds[:, None], labels + 10

    pipeline = tp.Pipeline(
        source=photos, steps={"load": {"size": 8}, "mine": mine, "embed": {"model": nn.Identity()}}
    )
    first = run(pipeline)
    assert len(first["mine"][:].unique()) == 24
    assert torch.equal(next(iter(first.loader(batch_size=24)))[1], first.labels + 10)
    (photos / "cat/0000.png").rename(photos / "dog/0000.png")
    second = run(pipeline)
    assert (computed(second), reasons(second)[1]) == (
        [0, 1, 1],
        "1 row with another label or split",
    )
    assert second.row("dog/0000.png")["mine"] == first.row("cat/0000.png")["mine"]
    assert torch.equal(next(iter(second.loader(batch_size=24)))[1], second.labels + 10)
    with pytest.raises(tp.TensorprepError, match="depends on labels"):
        second.transform([photos / "dog/0000.png"])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: (x - x.mean()) / x.std(), "mixes rows.*normalise"),
        (lambda x: x / x.max(), "mixes rows"),
        (lambda x: x.flip(0), "mixes rows"),
        (lambda x: x + torch.rand_like(x), "seeds"),
        (lambda x: x[:1], "one entry for each row"),
        (lambda x: None, "returned a NoneType"),
        ({"use": times, "gian": 1}, "Did you mean 'gain'"),
        ({"use": "nowhere:f"}, "no module 'nowhere'"),
        ({"use": "embed", "model": nn.Softmax(0)}, "mixes rows"),
    ],
)
def test_bad_steps_are_refused(step, message):
    with pytest.raises(tp.TensorprepError, match=message) as refusal:
        tp.run(rows(mine=step), quiet=True)
    assert refusal.value.exit_code == 2
    assert not list(Path().glob(".tensorprep/artifacts/custom/*/*.pt"))


def test_rows_must_keep_one_shape_between_runs(run):
    def pipeline(value):
        steps = {"load": {}, "mine": lambda x: torch.zeros(len(x), int(x[0, 0]))}
        return tp.Pipeline(source=torch.full([1, 1], value), steps=steps)

    run(pipeline(1.0))
    with pytest.raises(tp.TensorprepError, match="same shape"):
        run(pipeline(2.0))


def test_an_exception_names_the_step_and_the_row():
    def picky(batch):
        if (batch == 7).any():
            raise KeyError("seven")
        return batch

    pipeline = tp.Pipeline(source=torch.arange(10.0)[:, None], steps={"load": {}, "picky": picky})
    with pytest.raises(tp.TensorprepError, match=r"'picky' failed on the row 7: KeyError.*line \d"):
        tp.run(pipeline, quiet=True)


def test_a_module_embeds_in_eval_mode_and_is_left_as_it_was(run):
    network = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout())
    pipeline = rows(embed={"model": network}, same={"use": network, "input": "load"})
    data = run(pipeline)
    assert all(module.training for module in network.modules())
    expected = network.eval()(data["load"][:])
    for column in ("embed", "same"):
        torch.testing.assert_close(data[column][:], expected)
        torch.testing.assert_close(data.transform(data["load"][:3], column), expected[:3])
    assert computed(run(pipeline)) == [0, 0, 0]
    network[0].weight.data[0, 0] += 1
    with pytest.raises(tp.TensorprepError, match="has changed"):
        data.transform(data["load"][:3])
    assert computed(run(pipeline)) == [0, 20, 20]


@pytest.mark.slow
def test_a_timm_module_brings_its_statistics(run, photos):
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    named, held = run(small(photos)), run(small(photos), model=network)
    assert computed(held) == [0, 0, 24]
    torch.testing.assert_close(held["embed"][:], named["embed"][:], atol=1e-3, rtol=1e-3)


def test_an_opened_version_finds_its_code_again(run, project):
    expected = run("p.yaml").row("cat/0000.png")["below"]
    assert torch.equal(tp.open("p").transform(["photos/cat/0000.png"])[0], expected)
    edit("helpers.py", "GAIN = 2", "GAIN = 3")
    with pytest.raises(tp.TensorprepError, match="has changed"):
        tp.open("p").transform(["photos/cat/0000.png"])


@pytest.mark.slow
def test_the_example_rotates_pastes_and_fools(run, tmp_path):
    module = example("own_steps")
    data = run(module.pipeline(write_photos(tmp_path / "photos", 8)))
    plain, train = data["load"][:], torch.tensor([split == "train" for split in data.splits])
    assert torch.equal((data["rotated"][:] != plain).flatten(1).any(1), train)
    changed = (data["patched"][:] != data["rotated"][:]).any(1).flatten(1).sum(1)
    assert changed.tolist() == [16 * 16] * 8
    assert (data["adversarial"][:].int() - plain).abs().max() == 4
    model = module.classifier.eval()
    before, after = (model(module.to_model(x / 255)) for x in (plain, data["adversarial"][:]))
    assert (after.softmax(1)[range(8), before.argmax(1)] < before.softmax(1).amax(1)).all()


@pytest.mark.slow
def test_a_worker_never_stores_a_changed_file_under_the_old_key(server, tmp_path):
    gain = str(tmp_path / "gain.txt")

    def meddle(batch):
        if Path(gain).read_text() == "1":
            Path(gain).write_text("22")
        return batch

    def mine(batch):
        return batch * 0 + int(Path(gain).read_text())

    pipeline = rows(meddle=meddle, mine={"use": mine, "files": gain})
    Path(gain).write_text("1")
    data = tp.run(pipeline, runner=ProcessPoolTaskRunner(max_workers=1), quiet=True)
    assert "changed during the run" in data.summary["warnings"][0]
    assert data["mine"][0, 0] == 22
    Path(gain).write_text("1")
    assert tp.plan(pipeline)["steps"]["mine"]["computed"] == 20
