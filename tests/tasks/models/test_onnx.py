import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tensorprep as tp
from tests.helpers import cli, computed, flip, gc, reasons, small, write_photos

INCREMENT = """
import json, sys, tensorprep as tp
run = tp.run("p.yaml", quiet=True)
print(json.dumps([run.summary["steps"]["embed"]["computed"], "timm" in sys.modules]))
"""


def other_warnings(data):
    """So few photos may leave a class out of a split."""
    return [line for line in data.summary["warnings"] if not line.startswith("A split lacks")]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORPREP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/onnx"


@pytest.mark.slow
def test_the_export_agrees_with_torch_and_spares_importing_timm(run, photos, cache):
    by_torch = run(small(photos, embed={"runtime": "torch"}), store="torch")
    assert not cache.exists()
    by_onnx = run(small(photos))
    assert (by_onnx.version, other_warnings(by_onnx)) == (by_torch.version, [])
    assert by_onnx.summary["warnings"] == by_torch.summary["warnings"]
    torch.testing.assert_close(by_onnx["embed"][:], by_torch["embed"][:], atol=1e-4, rtol=1e-4)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"

    write_photos(photos, 2, start=24)
    Path("p.yaml").write_text("source: photos\nsteps: {load: {size: 32}, normalise: {}, embed: {}}")
    assert json.loads(subprocess.check_output([sys.executable, "-c", INCREMENT])) == [2, False]

    (export,) = cache.iterdir()
    sound = export.read_bytes()
    flip(export)
    cli("run", "p.yaml", "--store", "again")  # this process holds the export in memory
    assert export.read_bytes() == sound


@pytest.mark.slow
def test_a_bad_export_means_torch_for_fp32_and_an_error_for_int8(run, photos, cache, monkeypatch):
    export = torch.onnx.export

    def distorting(model, *arguments, **options):
        export(torch.nn.Sequential(model, torch.nn.Softplus()).eval(), *arguments, **options)

    monkeypatch.setattr(torch.onnx, "export", distorting)
    (warning,) = other_warnings(run(small(photos)))
    assert warning.startswith("torch, not ONNX Runtime, embedded 24 rows")
    assert "its export differs" in warning
    with pytest.raises(tp.TensorprepError, match="cannot run in int8"):
        tp.run(small(photos, embed={"precision": "int8"}), quiet=True)
    assert not cache.exists()


@pytest.mark.slow
def test_int8_stays_frozen_until_a_refit(run, photos):
    def pipeline(precision):
        return small(photos, load={"size": 96}, embed={"precision": precision})

    exact, first = run(pipeline("fp32")), run(pipeline("int8"))
    assert (computed(first), reasons(first)[2]) == ([0, 0, 24], "precision: fp32 -> int8")
    assert 0.9 < torch.cosine_similarity(exact["embed"][:], first["embed"][:]).mean() < 0.9999
    write_photos(photos, 10, start=24)
    gc()
    grown = run(pipeline("int8"))
    assert computed(grown) == [10] * 3
    torch.testing.assert_close(grown.transform([photos / first.ids[0]])[0], first["embed"][0])
    assert computed(run(pipeline("int8"), refit=True)) == [0, 0, 34]


@pytest.mark.slow
def test_int8_holds_on_photos_unlike_those_of_its_calibration(run, real_data):
    """On any processor. One that let the sums overflow would give cosines of about 0.8."""
    for path in sorted(real_data.glob("flowers/*/*.jpg"))[::25]:
        Path("few", path.parent.name).mkdir(parents=True, exist_ok=True)
        Path("few", path.parent.name, path.name).symlink_to(path)
    others = sorted(real_data.glob("annotated/yolo/**/*.jpg"))[::2]
    exact, rough = (run("few", precision=p).transform(others) for p in ("fp32", "int8"))
    assert torch.cosine_similarity(exact, rough).min() > 0.975


@pytest.mark.slow
def test_bf16_holds_on_the_photos_that_it_finds_hardest(run, real_data):
    for path in sorted(real_data.glob("flowers/*/*.jpg"))[10::50]:
        Path("few/all").mkdir(parents=True, exist_ok=True)
        Path("few/all", path.name).symlink_to(path)
    exact, rough = (run("few", precision=p)["embed"][:] for p in ("fp32", "bf16"))
    assert 0.999 < torch.cosine_similarity(exact, rough).min() < 0.99999
