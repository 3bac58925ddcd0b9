"""What docs/architecture.md promises to those who extend the code."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

import tensorprep as tp
from tensorprep.tasks.codecs import registry as codecs
from tensorprep.tasks.core.operation import Operation
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.sources import scanning
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.source import Source
from tensorprep.tasks.steps import registry
from tests.helpers import (
    ROOT,
    artifacts,
    cli_json,
    command,
    computed,
    gc,
    reasons,
    settle,
    verify,
    write_lines,
)

SOURCES = [path for top in ("flows", "tasks", "storage") for path in (ROOT / top).rglob("*.py")]
NUMBERS = np.arange(40, dtype=np.float32).reshape(20, 2)


def code_with(word):
    page = (ROOT / "docs/architecture.md").read_text()
    (code,) = (c for c in re.findall(r"(?ms)^```py\n(.*?)^```", page) if word in c)
    return code


@pytest.fixture
def example(monkeypatch):
    def imported(word):
        monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
        exec(code_with(word), vars(module))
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


def test_a_new_source_takes_one_file_and_one_line(tmp_path):
    shutil.copytree(ROOT / "src/tensorprep", package := tmp_path / "copy/tensorprep")
    (package / "tasks/sources/subtitles.py").write_text(code_with("class SubtitleSource"))
    kinds = package / "tasks/sources/registry.py"
    line = code_with("import SubtitleSource")
    kinds.write_text(kinds.read_text().replace("\nSOURCES", f"{line}\nSOURCES", 1))
    for name in ("drama/1", "drama/2", "comedy/3"):
        cues = ["1", "0 --> 1", f"In {name}", "", "2", "1 --> 2", "Oh", "", "3", "2 --> 3"]
        write_lines(f"films/{name}.srt", cues)
    write_lines("films.yaml", ["source: {path: films, min_words: 2}", "steps: {load: {}}"])
    plan = cli_json("plan", "films.yaml", env={"PYTHONPATH": str(package.parent)})
    assert (plan["rows"], plan["classes"]) == (3, {"comedy": 1, "drama": 2})
    assert plan["rejected"][0] == {"id": "comedy/3.srt, cue 3", "reason": "it has no text"}
    assert "Skipped: short cues (3)." in plan["notes"]


@pytest.fixture
def boards(example, monkeypatch):
    class BoardSource(Source):
        name, suffixes = "boards", frozenset({".board"})

        @staticmethod
        def read(spec, path):
            return Scan.of("boards", Path(path).read_text().split())

    codec = example("class BoardCodec").BoardCodec
    monkeypatch.setattr(codecs, "CODECS", [*codecs.CODECS, codec])
    monkeypatch.setattr(scanning, "SOURCES", [*scanning.SOURCES, BoardSource])
    return codec


def test_a_new_field(run, boards):
    write_lines("games/won/1.board", ["xxxoo...."])
    write_lines("games/lost/2.board", ["oooxx.x.."])
    data = run("games")
    assert data.classes == ["lost", "won"]
    assert data["load"][1].tolist() == [1, 1, 1, 2, 2, 0, 0, 0, 0]
    assert data.summary["reading"][0].startswith("Read as game boards.")
    write_lines("games/won/3.board", ["x..xo.xo."])
    assert computed(run(command("init", "games")["path"])) == [1]
    assert tp.open("games").transform(["o........"]).tolist() == [[2] + [0] * 8]
    boards.version = 2
    assert reasons(run("games.yaml")) == ["this tensorprep decodes the rows differently"]


@pytest.mark.slow
def test_a_sources_own_labels_and_version(run, boards, monkeypatch):
    def read(spec, path):
        words = Path(path).read_text().split()
        scan = Scan.of("boards", ["xo......."] * len(words))
        scan.classes, scan.labels = words[:: kind.version * 2 - 3], np.arange(len(words))
        return scan

    monkeypatch.setattr(kind := scanning.SOURCES[-1], "read", staticmethod(read))
    write_lines("games/a/1.board", ["10", "2"])
    write_lines("games/b/2.board", ["1"])
    settle()
    assert ((data := run("games")).classes, data.labels.tolist()) == (["1", "2", "10"], [1, 2, 0])
    kind.version = 2
    assert run("games").labels.tolist() == [2, 1, 0]


def test_init_writes_a_new_default_step(run, example, register, boards):
    register(example("class Clamp").Clamp)
    boards.default_steps = ("load", "clamp")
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
        "codecs": r"modality\W*(==|!=|in)\W|isinstance\(.*Codec",
    }
    found = [
        path
        for home, pattern in asking.items()
        for path in SOURCES
        if not path.is_relative_to(ROOT / "tasks" / home) and re.search(pattern, path.read_text())
    ]
    assert found == []
