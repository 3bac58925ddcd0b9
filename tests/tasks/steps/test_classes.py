"""A class as a step is made once, and only if it is needed."""

import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import tensorprep as tp
from tests.helpers import counts, reasons, refused


def note(what):
    """Where no key and no trace sees it."""
    with open("made.log", "a") as log:
        log.write(f"{what}\n")


def made():
    found = Path("made.log").read_text().split() if Path("made.log").exists() else []
    Path("made.log").unlink(missing_ok=True)
    return found


@pytest.fixture(autouse=True)
def new_process():
    from tensorprep.tasks.steps.custom.instances import _kept

    _kept.clear()
    return _kept.clear


@tp.step
class Scale:
    def __init__(self, weights, device):
        note(device)
        self.gain = float(Path(weights).read_text())

    def __call__(self, batch, labels, shift=0):
        return batch * self.gain + shift + 0 * labels[:, None]


def numbers(rows=600, **steps):
    source = torch.arange(rows * 2.0).view(-1, 2)
    return tp.Pipeline(source=source, steps={"load": {}} | steps, max_rejected=1)


def scaled(rows=600, **settings):
    return numbers(rows, scale={"use": Scale, "weights": "gain.txt"} | settings)


def test_it_is_made_once_and_only_for_missing_rows(run, new_process):
    Path("gain.txt").write_text("2")
    assert (tp.plan(scaled())["steps"]["scale"]["computed"], made()) == (600, [])
    assert (run(scaled(), foreseen=False)["scale"][1].tolist(), made()) == ([4, 6], ["cpu"])
    assert (counts(run(scaled(601), foreseen=False))["scale"], made()) == (1, [])
    new_process()
    assert (run(scaled(601)).summary["steps"]["scale"]["spot_checked"], made()) == (0, [])
    summary = run(scaled(602), foreseen=False).summary["steps"]["scale"]
    assert (summary["computed"], summary["spot_checked"], made()) == (1, 4, ["cpu"])
    assert tp.open("data").transform(torch.ones(1, 2), "load").tolist() == [[1, 1]]


def test_its_arguments_and_files_count(run):
    Path("gain.txt").write_text("2")
    Path("other.txt").write_text("5")
    run(scaled(9), foreseen=False)
    Path("gain.txt").write_text("3")
    assert tp.plan(scaled(9))["steps"]["scale"]["reason"] == "9 rows whose files changed"
    assert run(scaled(9), foreseen=False)["scale"][1].tolist() == [6, 9]
    assert reasons(run(scaled(9, shift=1), foreseen=False))[1] == "shift: none -> 1"
    assert run(scaled(9, weights="other.txt"), foreseen=False)["scale"][1].tolist() == [10, 15]
    Path("gain.txt").unlink()
    assert counts(run(scaled(9, weights="other.txt"))) == {}


def test_weights_that_python_does_not_open(run):
    class Network(torch.nn.Module):
        def __init__(self, folder):
            super().__init__()
            self.layer, self.dropout = torch.nn.Linear(2, 1, bias=False), torch.nn.Dropout()
            if os.path.isfile(file := f"{folder}/model" + ".safetensors"):  # as transformers does
                self.load_state_dict(safetensors.torch.load_file(file))

        def forward(self, batch):
            return self.dropout(self.layer(batch))

    pipeline = numbers(9, net={"use": Network, "folder": "."})
    for gain in (1.0, 2.0):
        safetensors.torch.save_file({"layer.weight": torch.full((1, 2), gain)}, "model.safetensors")
        data = run(pipeline, foreseen=False)
        assert data["net"][1] == data.transform(torch.tensor([[2.0, 3]])) == 5 * gain


def test_a_changed_library_brings_a_spot_check(run, monkeypatch, new_process, tmp_path):
    Path("gain.txt").write_text("2")
    run(scaled(9), foreseen=False)
    new_process(), made()
    (tmp_path / "site/new-1.0.dist-info").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "site")])
    for checked in (4, 0):
        assert run(scaled(9)).summary["steps"]["scale"]["spot_checked"] == checked


@pytest.mark.parametrize("by_file", [False, True])
def test_rejected_rows_are_tried_again_only_if_a_file_may_have_come(run, new_process, by_file):
    @tp.step(per_row=True)
    class Picky:
        def __init__(self):
            note("picky")

        def __call__(self, row):
            if row[0] == 2 and not (by_file and os.path.exists("permit")):
                raise tp.Reject("it is 2")
            return row

    assert len(run(numbers(9, picky=Picky), foreseen=False)) == 8
    for _ in range(2):
        new_process(), made()
        assert (len(run(numbers(9, picky=Picky))), len(made())) == (8, by_file)
    Path("permit").touch()
    assert len(run(numbers(9, picky=Picky), foreseen=False)) == 8 + by_file


def test_mistakes():
    with refused("Did you mean 'weights'"):
        tp.plan(numbers(scale={"use": Scale, "wieghts": "x"}))
    with refused("a class without `__call__`"):
        tp.plan(numbers(scale=Path))
    with pytest.raises(
        tp.TensorprepError, match=r"failed on being made: FileNotFound.*test_classes"
    ):
        tp.run(scaled(), quiet=True)
    assert made() == ["cpu"]


def test_weights_that_torch_reads_by_itself_count(run):
    class Scripted:
        def __init__(self, weights):
            self.network = torch.jit.load(weights)

        def __call__(self, rows):
            return self.network(rows)

    steps = {"load": {}, "net": {"use": Scripted, "weights": "net.pt"}}
    for gain in (1.0, 2.0):
        torch.nn.init.constant_((network := torch.nn.Linear(1, 1, bias=False)).weight, gain)
        torch.jit.script(network).save("net.pt")
        assert run(tp.Pipeline(source=torch.ones(1, 1), steps=steps))["net"][0] == gain
