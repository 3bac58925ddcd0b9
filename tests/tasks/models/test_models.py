import copy
import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from torch.nn.functional import cosine_similarity

import tensorprep as tp
from tensorprep.tasks.models.tuning import tuned
from tensorprep.tasks.steps import backoff
from tests.helpers import RESNET18, RESNET50, command, computed, reasons, refused, small


@pytest.fixture
def samples(real_data, tmp_path):
    (tmp_path / "samples").mkdir()
    large = real_data / "formats/exif-orientation/Landscape_1.jpg"
    for path in [*sorted(real_data.glob("flowers/*/*.jpg"))[::250], large]:
        shutil.copy(path, tmp_path / "samples")
    return tmp_path / "samples"


@pytest.fixture(scope="module")
def weights():
    return timm.create_model(f"hf-hub:{RESNET18}", pretrained=True).state_dict()


def assert_matches(data, folder, embed):
    with torch.no_grad():
        expected = torch.cat([embed(Image.open(folder / name).convert("RGB")) for name in data.ids])
    assert cosine_similarity(data["embed"][:], expected.flatten(1)).min() >= 0.999


@pytest.mark.slow
@pytest.mark.parametrize("name", [RESNET18, RESNET50])
def test_timm(run, samples, name):
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_matches(run(samples, model=name), samples, lambda image: model(transform(image)[None]))


@pytest.mark.parametrize(
    ("name", "released_key"),
    [
        ("facebook/dinov2-small", "fe5e9fd52614b83a7aa201e6d1070bb4"),
        ("microsoft/resnet-50", "1ce617c4843624d999d513d890f5cba4"),
        ("google/vit-base-patch16-224", "556d4336c3d9fe0e92303cd43e7c0dd2"),
    ],
)
@pytest.mark.slow
def test_transformers(run, samples, name, released_key):
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()

    def embed(image):
        output = model(**processor(image, return_tensors="pt"))
        # ViT's checkpoint has no pooler, so its pooled output is random.
        return output.last_hidden_state[:, 0] if "vit" in name else output.pooler_output

    assert_matches(run(samples, model=name), samples, embed)
    assert command("show", "samples")["steps"]["embed"]["key"] == released_key


@pytest.mark.slow
def test_torchvision_from_its_download_cache(run, samples, weights, tmp_path, monkeypatch):
    preset = torchvision.models.ResNet18_Weights.DEFAULT
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    (cache := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    torch.save(weights, cache / Path(preset.url).name)
    model = torchvision.models.resnet18(weights=preset).eval()
    model.fc = torch.nn.Identity()
    data = run(samples, model="torchvision/resnet18")
    assert_matches(data, samples, lambda image: model(preset.transforms()(image)[None]))


@pytest.mark.slow
def test_a_weights_file_is_keyed_by_its_values(run, photos, weights):
    pipeline = small(photos, embed={"model": "timm/resnet18", "weights": "w.pt"})
    torch.save(weights, "w.pt")
    first = run(pipeline)
    torch.testing.assert_close(first["embed"][:], run(small(photos), name="hub")["embed"][:])
    torch.save(dict(reversed(weights.items())), "other.pt")
    os.replace("other.pt", "w.pt")
    assert computed(run(pipeline)) == [0, 0, 0]

    status = os.stat("w.pt")
    tuned = weights | {"bn1.bias": weights["bn1.bias"] + 1, "fc.weight": torch.zeros(2, 512)}
    torch.save({"state_dict": {f"module.{k}": v for k, v in tuned.items()}, "epoch": 3}, "w.pt")
    os.utime("w.pt", ns=(status.st_atime_ns, status.st_mtime_ns))
    second = run(pipeline)
    assert (computed(second), reasons(second)[2]) == ([0, 0, 24], "the model's weights changed")
    assert not torch.allclose(first["embed"][:], second["embed"][:])


@pytest.mark.slow
def test_a_local_copy_of_a_model_is_the_same_model(run, photos):
    run(small(photos))
    shutil.copytree(Path(hf_hub_download(RESNET18, "config.json")).parent, "copy")
    assert computed(run(small(photos), model="copy")) == [0, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {k: v for k, v in state.items() if "layer4" not in k}, "lacks layer4"),
        (
            lambda state: state | {"layer4.2.conv1.weight": torch.ones(1)},
            "unknown weights layer4.2",
        ),
        (lambda state: state | {"bn1.bias": torch.ones(1)}, "other shapes for bn1.bias"),
        (lambda state: torch.nn.Linear(1, 1), "holds code"),
    ],
)
def test_weights_are_never_left_random(run, photos, weights, change, message):
    torch.save(change(weights), "w.pt")
    with pytest.raises(tp.TensorprepError, match=message):
        run(small(photos, embed={"model": "torchvision/resnet18", "weights": "w.pt"}))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("resnet81", "Did you mean"),
        ("torchvision/resnet81", "Did you mean"),
        ("./nowhere", "does not exist"),
        ("w.pt", "name both"),
        ("sentence-transformers/all-MiniLM-L6-v2", "not an image model"),
    ],
)
def test_wrong_models(photos, model, message):
    with pytest.raises(tp.TensorprepError, match=message):
        tp.plan(photos, model=model)


@pytest.mark.slow
def test_models_that_disagree_are_shown_how_to_branch(photos):
    dino = {"use": "embed", "input": "normalise", "model": "facebook/dinov2-small"}
    with pytest.raises(
        tp.TensorprepError, match=r"crop 0.95 and 0.875(.|\n)*dino_load: \{use: load"
    ):
        tp.plan(small(photos, dino=dino))


@pytest.mark.slow
def test_reduced_precision_has_its_own_key(run, photos):
    full, half = run(small(photos)), run(small(photos, embed={"precision": "bf16"}))
    assert (computed(half), reasons(half)[2]) == ([0, 0, 24], "precision: fp32 -> bf16")
    assert not torch.equal(full["embed"][:], half["embed"][:])
    assert cosine_similarity(full["embed"][:], half["embed"][:]).min() > 0.95


def test_the_precision_option_is_for_every_model(run, photos):
    two = small(photos, other={"use": "embed", "input": "normalise", "precision": "fp16"})
    assert computed(run(two, precision="fp32"))[:3] == [24] * 3
    assert reasons(run(two, precision="bf16"))[2:] == ["precision: fp32 -> bf16"] * 2
    assert command("plan", photos, "--precision", "int8")["steps"]["embed"]["computed"] == 24
    with refused("Choose fp32, bf16, fp16 or int8"):
        tp.plan(photos, precision="fp8")
    with refused("no step embeds"):
        tp.plan(torch.ones(9, 2), precision="bf16")


def test_weights_that_are_cast_once_give_what_autocast_gives():
    model, images = timm.create_model("resnet10t", num_classes=0).eval(), torch.rand(2, 3, 32, 32)
    usual, cast = (tuned(copy.deepcopy(model), dtype) for dtype in (None, torch.bfloat16))
    dtypes = [weights.dtype for weights in cast.parameters()]
    assert (dtypes[:2], {*dtypes[2:]}) == ([torch.float32] * 2, {torch.bfloat16})
    usual.set_submodule(stem := "conv1.0", cast.get_submodule(stem))  # it stays in fp32
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(cast(images), usual(images))


@pytest.mark.slow
def test_out_of_memory_halves_the_batch(run, photos, monkeypatch):
    expected, forward = run(small(photos), store="other")["embed"][:], torch.nn.Conv2d.forward
    tried = []
    monkeypatch.setattr(backoff, "_limits", {})

    def short_of_memory(self, values):
        tried.append(len(values))
        if len(values) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, values)

    monkeypatch.setattr(torch.nn.Conv2d, "forward", short_of_memory)
    found = run(small(photos, embed={"batch_size": 24, "runtime": "torch"}))["embed"][:]
    assert {rows for rows in tried if rows > 1} == {24, 12, 6, 3}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_run_leaves_the_callers_torch_as_it_was(run, photos, weights):
    torch.save(weights | {"bn1.bias": weights["bn1.bias"] * 3}, "unseen.pt")
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    data = run(small(photos, embed={"model": RESNET18, "weights": "unseen.pt"}))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads
    assert not data["embed"][:].is_inference()
