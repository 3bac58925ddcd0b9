"""Input past a limit is refused quickly, and within little memory."""

import gzip
import json
import resource
from pathlib import Path

import pytest
import safetensors
import torch
from torchvision.transforms import v2

import tensorprep as tp
from tests.helpers import PIXELS_ONLY, cli, command, loaded, refused


def write_one_line(path, start, repeated):
    """Of 1 GiB, as one gzip member after another."""
    piece = gzip.compress(repeated * (2**24 // len(repeated)))
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(gzip.compress(start) + piece * 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [("a.txt", b"", b"word "), ("a.csv", b"x,y\n", b"1,"), ("a.jsonl", b'{"x": "', b"a")],
)
def test_a_line_of_a_gigabyte(name, start, repeated):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    write_one_line(name, start, repeated)
    assert (
        f"{name} has a line of over 128 MiB" in cli("plan", name, code=2, preexec_fn=limit).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_line_of_millions_of_cells(name):
    cells = ",".join(f'"{number}": 1' for number in range(1_100_000))
    Path(name).write_text(f'{{"x": 1, "y": 2}}\n{{"x": 1, "y": 2}}\n{{{cells}}}')
    with refused(f"{name}, line 3, has over 1,000,000 columns"):
        tp.plan(name)


def test_one_such_file_among_many_is_rejected():
    write_one_line("texts/huge.txt", b"", b"a")
    for number in range(3):
        Path(f"texts/{number}.txt").write_text(f"text {number}")
    (rejected,) = loaded("texts").summary["rejected"]
    assert rejected == {"id": "huge.txt", "reason": "it has a line of over 128 MiB"}


@pytest.mark.parametrize(
    "transform",
    [
        {"Resize": 100_000},
        {"Pad": {"padding": [1, 100_000]}},
        {"RandomApply": {"transforms": [{"RandomResizedCrop": {"size": [8, 100_000]}}]}},
        v2.Compose([v2.CenterCrop(100_000)]),
    ],
)
def test_a_transform_to_a_vast_size(photos, transform):
    steps = PIXELS_ONLY | {"augment": {"transforms": [transform]}}
    with refused("100,000 pixels, and the limit is 16,384"):
        tp.plan(tp.Pipeline(source=photos, steps=steps))


@pytest.mark.slow
def test_safetensors_with_more_ids_than_its_header_takes(run):
    ids = [f"{number:05}{'é' * 2000}" for number in range(10_000)]
    Path("t.jsonl").write_text("".join(f'{{"id": "{i}", "x": {n}}}\n' for n, i in enumerate(ids)))
    run(tp.Pipeline(source={"path": "t.jsonl", "id": "id"}, split={"train": 1}))
    command("export", "t", "t.safetensors")
    with safetensors.safe_open("t.safetensors", "pt") as file:
        text, ends = (file.get_tensor(f"train.ids.{part}") for part in ("utf8", "offsets"))
        assert json.loads(file.metadata()["classes"]) == []
    assert [bytes(p.numpy()).decode() for p in torch.tensor_split(text, ends[1:-1])] == ids
