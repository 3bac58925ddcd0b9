import datetime
import gzip
import io
import json
import pickle
import zipfile
from pathlib import Path

import dill
import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

import tensorprep as tp
from tests.helpers import Trap, cli, cli_json, command, write_photos

TENSOR = torch.arange(12.0).view(3, 4)


@pytest.mark.parametrize("name", ["a.pt", "a.pt.gz", None])
def test_nested_values_come_back(name):
    plain = {
        "when": [datetime.datetime(2024, 1, 31, 9, tzinfo=datetime.UTC), datetime.date.max],
        "rest": (None, True, 2**70, 1.5, "é", b"", Path("a/b"), {3: np.float32(2)}),
    }
    arrays = [np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.array([1], "M8[D]")]
    file = name or io.BytesIO()
    tp.save({"x": {"y": TENSOR.bfloat16()}, "arrays": arrays, **plain}, file, metadata={"by": "me"})
    data, metadata = tp.load(name or io.BytesIO(file.getvalue()), with_metadata=True)
    assert torch.equal(data.pop("x")["y"], TENSOR.bfloat16())
    for found, array in zip(data.pop("arrays"), arrays, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)
    assert (data, metadata["by"]) == (plain, "me")
    if name:
        with (gzip.open if name.endswith(".gz") else open)(name, "rb") as content:
            assert set(torch.load(content, weights_only=True)) == {"data", "metadata"}


def test_a_slice_is_saved_small_and_detached():
    tp.save(torch.zeros(10**6, requires_grad=True)[:10], "a.pt")
    assert Path("a.pt").stat().st_size < 4000
    assert not tp.load("a.pt").requires_grad


def test_a_failed_save_leaves_the_old_file():
    tp.save(TENSOR, "a.pt")
    with pytest.raises(tp.TensorprepError, match=r"object at data\.bad"):
        tp.save({"bad": object()}, "a.pt")
    assert torch.equal(tp.load("a.pt"), TENSOR)
    assert [path.name for path in Path().iterdir()] == ["a.pt"]


def test_no_flipped_byte_gives_other_values():
    tp.save({"x": TENSOR, "n": 5}, file := io.BytesIO())
    for at in range(0, len(content := file.getvalue()), 7):
        damaged = content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :]
        try:
            found = tp.load(io.BytesIO(damaged))
        except tp.TensorprepError:
            continue
        torch.testing.assert_close(found, {"x": TENSOR, "n": 5})


@pytest.mark.parametrize("save", [tp.save, torch.save])
@pytest.mark.parametrize("place", ["meta", torch.device("meta"), {"cpu": "meta"}])
def test_map_location(save, place):
    save(TENSOR, "a.pt")
    assert tp.load("a.pt", place).device.type == "meta"
    assert torch.equal(tp.load("a.pt", lambda storage, _: storage), TENSOR)


@pytest.mark.slow
def test_old_files_and_files_from_a_gpu():
    torch.save(TENSOR, "old.pt", _use_new_zipfile_serialization=False)
    torch.save(TENSOR, "cpu.pt")
    with zipfile.ZipFile("cpu.pt") as cpu, zipfile.ZipFile("gpu.pt", "w") as gpu:
        for name in cpu.namelist():
            gpu.writestr(name, cpu.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    for name, device in (("old.pt", "cpu"), ("gpu.pt", "cuda:0")):
        assert torch.equal(tp.load(name), TENSOR)
        shown = cli_json("inspect", name)["content"]
        assert shown == {"dtype": "float32", "shape": [3, 4], "device": device}


def test_free_unpickling_needs_trust():
    torch.save(Trap(), "trap.pt")
    torch.save(TENSOR, "five.pt", pickle_protocol=5)
    torch.save({"f": lambda x: x + 1}, "dill.pt", pickle_module=dill)
    for name in ("trap.pt", "five.pt", "dill.pt"):
        with pytest.raises(tp.TensorprepError, match="trust"):
            tp.load(name)
    assert not Path("sprung").exists()
    assert torch.equal(tp.load("five.pt", trust=True), TENSOR)
    assert tp.load("dill.pt", trust=True, pickle_module=dill)["f"](1) == 2


def test_python_2_text_needs_latin1():
    torch.save("abc", file := io.BytesIO(), _use_new_zipfile_serialization=False)
    modern = pickle.BINUNICODE + b"\3\0\0\0abc"
    Path("two.pt").write_bytes(file.getvalue().replace(modern, pickle.SHORT_BINSTRING + b"\1\xe9"))
    with pytest.raises(tp.TensorprepError, match="latin1"):
        tp.load("two.pt")
    assert tp.load("two.pt", trust=True, encoding="latin1") == "é"


def read_parquet(name):
    table = pq.read_table(name, filters=[("split", "=", "train")])
    return [torch.tensor(table[part].to_pylist()) for part in ("inputs", "targets")]


@pytest.mark.slow
def test_exports_hold_the_column(run, tmp_path):
    steps = {"load": {"size": 4}, "normalise": {}}
    data = run(tp.Pipeline(source=write_photos(tmp_path / "photos", 24), steps=steps))
    expected, parts = next(iter(data.loader("train", shuffle=False))), ("inputs", "targets")
    readers = {
        "a.pt": lambda n: [torch.load(n, weights_only=True)["data"]["train"][p] for p in parts],
        "a.pt.gz": lambda n: [tp.load(n)["train"][p] for p in parts],
        "a.npz": lambda n: [torch.tensor(np.load(n)[f"train_{p}"]) for p in parts],
        "a.safetensors": lambda n: [safetensors.torch.load_file(n)[f"train.{p}"] for p in parts],
        "a.parquet": read_parquet,
    }
    for name, read in readers.items():
        command("export", "photos", name)
        torch.testing.assert_close(read(name), expected)
    assert json.loads(np.load("a.npz")["metadata"].item())["classes"] == ["cat", "dog"]
    assert run("a.pt").summary["splits"] == data.summary["splits"]

    written = Path(cli_json("export", "photos", "out/", "--column", "load")["path"])
    assert written.match("out/photos_load_24x3x4x4_*-*.pt")
    assert tp.load(written, with_metadata=True)[1]["version"] == data.version
    assert "safetensors" in cli("export", "photos", "a.csv", code=2).stderr
    assert "no epochs" in cli("export", "photos", "a.pt", "--epoch", "3", code=2).stderr
    np.testing.assert_array_equal(np.asarray(data["load"]), data["load"][:].numpy())
