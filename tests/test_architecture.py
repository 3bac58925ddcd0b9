"""What docs/architecture.md promises to those who extend the code."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from types import ModuleType

import numpy as np
import pytest
import torch

import tensorprep as tp
from tensorprep.tasks.codecs import registry as codecs
from tensorprep.tasks.core.operation import Operation
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.sources.registry import READERS
from tensorprep.tasks.steps import registry
from tests.helpers import ROOT, artifacts, command, computed, gc, reasons, verify, write_lines

SOURCES = [path for top in ("flows", "tasks", "storage") for path in (ROOT / top).rglob("*.py")]
NUMBERS = np.arange(40, dtype=np.float32).reshape(20, 2)


@pytest.fixture
def example(monkeypatch):
    def imported(word):
        page = (ROOT / "docs/architecture.md").read_text()
        (code,) = (c for c in re.findall(r"(?ms)^```py\n(.*?)^```", page) if word in c)
        monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
        exec(code, vars(module))
        return module

    return imported


@pytest.fixture
def register():
    known = list(registry.BUILT_IN)
    yield registry.BUILT_IN.append
    registry.BUILT_IN[:] = known


def numbers(rows=20, **steps):
    return tp.Pipeline(source=NUMBERS[:rows], steps={"load": {}} | steps)


def test_a_new_step(run, example, register):
    register(example("class Clamp").Clamp)
    assert run(numbers(19, clamp={"high": 6}))["clamp"][3].tolist() == [6, 6]
    assert computed(run(numbers(clamp={"high": 6}))) == [1, 1]
    assert reasons(run(numbers(clamp={"high": 7}))) == ["cached", "high: 6.0 -> 7.0"]
    assert command("diff", "data")["steps"] == {"clamp": "high: 6.0 -> 7.0"}
    assert tp.open("data").transform(-NUMBERS[1:2] + 10).tolist() == [[7, 7]]

    shutil.copytree(".tensorprep/artifacts/clamp", ".tensorprep/artifacts/backup")
    gc()
    assert (len(artifacts("clamp")), len(artifacts("backup")), verify()["ok"]) == (1, 3, True)


def test_a_version_opens_without_its_kind_of_step(run, example, register):
    register(example("class Clamp").Clamp)
    run(numbers(clamp={}))
    registry.BUILT_IN.pop()
    assert command("show", "data")["steps"]["clamp"]["params"] == {"low": 0, "high": 1}
    assert tp.open("data")["clamp"][0].tolist() == [0, 1]
    with pytest.raises(tp.TensorprepError, match="no 'clamp' step"):
        tp.open("data").transform(NUMBERS)


class Bare(Step):
    spec = StepSpec

    @classmethod
    def from_spec(cls, name, spec, scope):
        return cls(name=name)


class Small(Bare):
    kind, rows = "small", "select"

    def open(self, device, state):
        def apply(batch, rows):
            for row in torch.nonzero(is_large := batch.values[:, 0] > 35):
                rows.reject(int(row), "it is large")
            return replace(batch, values=batch.values[~is_large])

        return Operation(apply)


def test_a_new_selection_above_a_new_fit(run, example, register):
    register(Small)
    register(example("class Centre").Centre)
    data = run(numbers(small={}, centre={}), foreseen=False)
    assert [row["id"] for row in data.summary["rejected"]] == ["18", "19"]
    mean = NUMBERS[:18][np.equal(data.splits, "train")].mean(0)
    torch.testing.assert_close(data["centre"][:], torch.tensor(NUMBERS[:18] - mean))
    assert computed(run(numbers(small={}, centre={}))) == [0, 0, 0]
    assert command("show", "data")["steps"]["centre"]["fitted"]["mean"] == pytest.approx(mean)


def test_a_new_field(run, example, monkeypatch):
    monkeypatch.setitem(READERS, "boards", (boards := example("class BoardCodec")).READER)
    monkeypatch.setattr(codecs, "CODECS", [*codecs.CODECS, boards.BoardCodec])
    write_lines("games/won/0.board", ["xxx"])
    write_lines("games/won/1.board", ["xxxoo...."])
    write_lines("games/lost/2.board", ["oooxx.x.."])
    data = run("games")
    assert (data.classes, data["load"][1].tolist()) == (
        ["lost", "won"],
        [1, 1, 1, 2, 2, 0, 0, 0, 0],
    )
    assert data.summary["reading"][0].startswith("Read as game boards.")
    assert data.summary["rejected"] == [{"id": "won/0.board", "reason": "it is not nine squares"}]
    write_lines("games/won/3.board", ["x..xo.xo."])
    assert computed(run(command("init", "games")["path"])) == [1]
    assert tp.open("games").transform(["o........"]).tolist() == [[2] + [0] * 8]
    boards.BoardCodec.version = 2
    assert reasons(run("games.yaml")) == ["this tensorprep decodes the rows differently"]


def test_init_writes_a_new_default_step(run, example, register, monkeypatch):
    register(example("class Clamp").Clamp)
    boards = example("class BoardCodec")
    boards.BoardCodec.default_steps = ("load", "clamp")
    monkeypatch.setitem(READERS, "boards", boards.READER)
    monkeypatch.setattr(codecs, "CODECS", [*codecs.CODECS, boards.BoardCodec])
    write_lines("games/1.board", ["xxxoo...."])
    assert run(command("init", "games")["path"])["clamp"][0].tolist() == [1] * 5 + [0] * 4


def test_the_command_and_the_planner_import_neither_torch_nor_prefect():
    script = "import sys, tensorprep.cli as cli; cli.make_app([]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "tensorprep.tasks.steps.registry" in modules
    assert not {"torch", "prefect"} & set(modules)


def test_no_folder_has_over_15_modules():
    folders = {path.parent for path in SOURCES}
    assert [folder for folder in folders if len([*folder.glob("*.py")]) > 15] == []


def test_only_their_own_folders_ask_for_a_kind_of_step_or_field():
    steps = "|".join(step.kind for step in (*registry.BUILT_IN, registry.Custom))
    asking = {
        "steps": rf'kind\W*(==|!=|in) \W?"({steps})"|isinstance\(.*\b({steps.title()})(Spec)?\b',
        "sources": r"modality\W*(==|!=|in)\W|isinstance\(.*Codec",
    }
    found = [
        path
        for home, pattern in asking.items()
        for path in SOURCES
        if not path.is_relative_to(ROOT / "tasks" / home) and re.search(pattern, path.read_text())
    ]
    assert found == []
