"""What a GPU gives, beside what the CPU gives. With a GPU, all other tests run on it too."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

import tensorprep as tp
from tests.helpers import (
    MINILM,
    RESNET18,
    artifacts,
    assert_same,
    cli_json,
    counts,
    refused,
    small,
    write_photos,
)
from tests.media import write_sound

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on_both(run, source, steps):
    pipeline = tp.Pipeline(source=source, steps=steps)
    return [run(pipeline, device=device, store=device) for device in ("cuda", "cpu")]


def worst_cosine(one, other):
    return torch.cosine_similarity(one["embed"][:], other["embed"][:]).min()


@pytest.mark.parametrize("model", [RESNET18, "facebook/dinov2-small"])
def test_images_on_many_threads(run, tmp_path, model):
    photos = write_photos(tmp_path / "photos", 600)
    steps = {"load": {"size": 112}, "normalise": {}, "embed": {"model": model}}
    gpu, cpu = on_both(run, photos, steps)
    assert_same(gpu, cpu)
    for path in artifacts("embed", "cuda"):
        stored = torch.load(path, weights_only=True)
        assert (stored["data"].device.type, stored["metadata"]["device"]) == ("cpu", "cuda:0")


def test_texts(run):
    texts = [f"Question {n}: " + "why " * (n % 40) for n in range(3000)]
    assert_same(*on_both(run, texts, {"load": {}, "embed": {"model": MINILM}}))


def test_long_texts_in_overlapping_tasks(run):
    texts = [f"Question {n}: " + "why " * (600 if n % 100 == 0 else n % 9) for n in range(4200)]
    assert_same(*on_both(run, texts, {"load": {}, "embed": {"model": MINILM}}))


def test_augment_after_normalise_draws_as_on_the_cpu(run, photos):
    augment = {"transforms": ["GaussianNoise"], "eval": ["GaussianNoise"]}
    gpu, cpu = on_both(run, photos, {"load": {"size": 32}, "normalise": {}, "augment": augment})
    assert_same(gpu, cpu)
    paths = [photos / name for name in gpu.ids]
    torch.testing.assert_close(*(gpu.transform(paths, device=name) for name in ("cuda", "cpu")))


def test_sounds(run):
    for n in range(12):
        write_sound(f"sounds/a/{n}.wav", 200 + 50 * n, 0.5 + n % 3 / 4)
    assert worst_cosine(*on_both(run, "sounds", {"load": {}, "embed": {}})) > 0.99999


def test_small_arrays_are_enlarged_there(run):
    images = np.random.default_rng(0).integers(0, 256, (40, 1, 28, 28), np.uint8)
    assert_same(*on_both(run, images, {"load": {}, "normalise": {}, "embed": {"model": RESNET18}}))


@pytest.mark.parametrize(("precision", "least"), [("bf16", 0.995), ("fp16", 0.9999)])
def test_16_bits(run, photos, precision, least):
    usual = run(photos)
    assert least < worst_cosine(run(photos, precision=precision), usual) < 1


def test_devices_share_a_store(run, photos):
    run(photos, device="cpu")
    write_photos(photos, 4, start=24)
    both = run(photos, device="cuda:0")
    assert counts(both)["embed"] == 4
    assert_same(both, run(photos, device="cpu", store="other"))
    files = [photos / name for name in both.ids]
    torch.testing.assert_close(both.transform(files), both["embed"][:], atol=1e-4, rtol=1e-4)


def test_the_callers_tf32_and_autocast_do_not_apply(run, photos):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            assert_same(*on_both(run, photos, {"load": {}, "normalise": {}, "embed": {}}))
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_module_stays_where_it_is_and_has_one_key(run, photos, home):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten()).to(home)
    steps = {"load": {"size": 8}, "normalise": {}, "embed": {"model": network}}
    gpu, cpu = on_both(run, photos, steps)
    assert_same(gpu, cpu)
    assert (network[0].weight.device.type, network.training) == (home, True)
    network.to("cpu" if home == "cuda" else "cuda")
    assert not counts(run(tp.Pipeline(source=photos, steps=steps), store="cuda"))


def test_own_steps_get_their_rows_where_they_ask(run, photos):
    def there(images, labels, device):
        assert images.device.type == labels.device.type == device.type
        return {"sums": images.sum((2, 3)) + labels[:, None], "rows": [*images[:, 0, 0]]}

    def here(images):
        return images.numpy().mean((2, 3))

    @tp.step(expand=True)
    def halves(image, device):
        yield from image.chunk(2, 1)

    steps = {"load": {"size": 8}, "normalise": {}}
    steps |= {use.__name__: {"use": use, "input": "normalise"} for use in (there, here, halves)}
    assert_same(*on_both(run, photos, steps | {"pool": {}}), tables=["halves"])


@pytest.mark.parametrize(
    "last",
    [
        {"use": "tiles", "size": 8},
        {"use": "normalise"},
        {"use": "augment", "transforms": "RandomHorizontalFlip"},
    ],
)
def test_steps_below_values_that_are_only_on_the_gpu(run, photos, last):
    def doubled(images, device):
        return images * 2

    steps = {"load": {"size": 16}, "normalise": {}, "doubled": {"use": doubled, "keep": False}}
    assert_same(*on_both(run, photos, steps | {"last": last}))


def test_rare_draws_on_the_gpu_are_noticed(run):
    def flicker(rows, device):
        return rows + (torch.rand(len(rows), 1, device=device) < 0.1)

    for seed in range(5):
        torch.manual_seed(seed)
        steps = {"load": {}, "flicker": {"use": flicker}}
        with refused("another result each time|mixes rows"):
            run(tp.Pipeline(source=torch.eye(3), steps=steps), store=str(seed))


def test_a_spot_check_leaves_the_callers_generator(run, photos):
    def noisy(images, seeds, device):
        draws = []
        for seed in seeds.tolist():
            torch.manual_seed(seed)
            draws.append(torch.rand(3, device=device))
        return torch.stack(draws)

    pipeline = tp.Pipeline(source=photos, steps={"load": {"size": 8}, "noisy": {"use": noisy}})
    run(pipeline)
    torch.manual_seed(1)
    before = torch.cuda.get_rng_state()
    run(pipeline)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_tensor_on_the_gpu_as_the_source(run):
    rows, labels = torch.randn(50, 4), torch.arange(50) % 2
    assert_same(run((rows.cuda(), labels.cuda()), store="gpu"), run((rows, labels)))


def test_batches_shrink_until_they_fit(run, tmp_path):
    photos = write_photos(tmp_path / "photos", 256)
    pipeline = small(photos, load={"size": 448})
    cpu = run(pipeline, device="cpu", store="cpu")
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2**30  # 128 such images need over three times as much
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert_same(run(pipeline), cpu)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_memory_does_not_grow_with_threads_or_runs(run, tmp_path):
    pipeline = small(write_photos(tmp_path / "photos", 2048), load={"size": 224})
    peaks = []
    for number, workers in enumerate([1, 16, 16, 16]):
        if not number:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        run(pipeline, workers=workers, store=str(number))
        peaks.append(torch.cuda.max_memory_reserved())
    assert peaks[-1] < 1.5 * peaks[0], peaks


@pytest.mark.parametrize("options", [{}, {"pin_memory": True}, {"num_workers": 2}])
@pytest.mark.parametrize("column", ["normalise", "embed", ["load", "embed"]])
def test_loaders(run, photos, column, options):
    data = run(small(photos))
    there = [*data.loader("train", column, batch_size=4, device="cuda", **options)]
    here = [*data.loader("train", column, batch_size=4)]
    assert all(labels.is_cuda for _, labels in there)
    torch.testing.assert_close(there, here, check_device=False)


@pytest.mark.parametrize("shaping", [{}, {"pad": 0}, {"pack": 8}])
def test_ragged_loaders(run, shaping):
    steps = {"load": {}, "tokenise": {"model": MINILM}}
    data = run(tp.Pipeline(source=["a b " * n for n in range(1, 30)], steps=steps))
    loader = data.loader("train", batch_size=4, device="cuda", pin_memory=True, **shaping)
    there, here = [*loader], [*data.loader("train", batch_size=4, **shaping)]
    assert all(leaf.is_cuda for leaf in torch.utils._pytree.tree_leaves(there))
    torch.testing.assert_close(there, here, check_device=False)


def test_saved_tensors_come_back_on_the_cpu_unless_asked():
    tp.save({"weights": torch.ones(3, device="cuda")}, "saved.pt")
    assert not torch.load("saved.pt", weights_only=True)["data"]["weights"].is_cuda
    assert tp.load("saved.pt", "cuda")["weights"].is_cuda


def test_runs_on_several_threads_of_the_caller(run, photos):
    data, made = run(small(photos)), []
    files = [photos / name for name in data.ids]
    threads = [threading.Thread(target=lambda: made.append(data.transform(files))) for _ in files]
    for act in (threading.Thread.start, threading.Thread.join):
        [*map(act, threads)]
    torch.testing.assert_close(made, [data["embed"][:]] * len(files), atol=1e-4, rtol=1e-4)


def test_a_dask_worker_for_the_gpu(run, server, photos, tmp_path):
    (tmp_path / "dask.yaml").write_text("source: photos\nrunner: dask\n")
    summary = cli_json("run", "dask.yaml")
    assert_same(tp.open(summary["name"]), run(photos, device="cpu", store="cpu"))
    devices = {torch.load(path)["metadata"]["device"] for path in artifacts("embed")}
    assert devices == {"cuda"}
