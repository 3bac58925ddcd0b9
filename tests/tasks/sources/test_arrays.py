import gzip
import io
import os
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision.datasets import FakeData, ImageFolder

import tensorprep as tp
from tests.helpers import (
    RESNET18,
    Trap,
    assert_same,
    computed,
    loaded,
    reasons,
    refused,
    version_of,
    write_photo,
)

FASHION = Path("/usr/share/datasets/fashion-mnist")
X = np.random.default_rng(0).integers(0, 256, (30, 3, 5, 4), np.uint8)
Y = np.arange(30) % 3
x, y = torch.tensor(X), torch.tensor(Y)


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


def gzipped(name, write):
    write(content := io.BytesIO())
    Path(name).write_bytes(gzip.compress(content.getvalue()))
    return name


def saved(content, name="d.pt", **options):
    torch.save(content, name, **options)
    return name


def two_files():
    Path("in").write_bytes(idx(X))
    return {"inputs": "in", "targets": saved(y, "out.bin")}


FORMS = {
    "pair": lambda: saved((x, y)),
    "old format": lambda: saved([x, y], _use_new_zipfile_serialization=False),
    "dict": lambda: saved({"data": x, "labels": Y.tolist(), "epoch": 3}),
    "numpy in pt": lambda: saved({"x": X, "y": Y}),
    "named keys": lambda: {
        "path": saved({"a": {"b": x}, "c": y, "data": y}),
        "inputs": "a.b",
        "targets": "c",
    },
    "pt.gz": lambda: gzipped("d.pt.gz", lambda file: torch.save((x, y), file)),
    "npz": lambda: np.savez("d.npz", X, Y) or "d.npz",
    "compressed npz": lambda: np.savez_compressed("d.npz", x=np.asfortranarray(X), y=Y) or "d.npz",
    "npy pair": lambda: (
        np.save("x", X) or np.save("y", Y[:, None]) or {"path": "x.npy", "targets": "y.npy"}
    ),
    "two files": two_files,
    "tensors": lambda: (x, y),
    "arrays": lambda: (X, Y),
    "dataset": lambda: TensorDataset(x, y),
    "samples": lambda: list(zip(X, Y, strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_one_dataset_is_one_version(form):
    assert version_of(FORMS[form]()) == version_of((x, y))


def test_values_labels_and_fit(run):
    data = run(saved((x, y)))
    assert torch.equal(data["load"][:], x)
    assert (data.labels.tolist(), data.classes, data.ids[:2]) == (
        Y.tolist(),
        ["0", "1", "2"],
        ["0", "1"],
    )
    train = X[np.array(data.splits) == "train"] / 255
    mean, std = (f(train, axis=(0, 2, 3), keepdims=True) for f in (np.mean, np.std))
    np.testing.assert_allclose(data["normalise"].numpy(), (X / 255 - mean) / std, atol=1e-5)
    np.testing.assert_allclose(data.stats()["std"], std.ravel())
    assert torch.equal(data.transform(X[:4]), data["normalise"][:4])
    with refused("must be uint8"):
        data.transform(X / 255)


def test_splits_come_from_keys_and_file_names(run):
    parts = {"train": (x[:20], y[:20]), "test": (x[20:], y[20:])}
    nested = {split: {"inputs": a, "targets": b} for split, (a, b) in parts.items()}
    data = run(saved({"data": nested, "metadata": {"made": "today"}}))
    assert (data.summary["splits"], data.ids[20]) == ({"train": 20, "test": 10}, "test:0")
    for folder in ("npy", "pt", "idx"):
        os.mkdir(folder)
    for split, (a, b) in parts.items():
        np.save(f"npy/X_{split}.npy", a)
        np.save(f"npy/y_{split}.npy", b)
        saved((a, b), f"pt/{split}.pt")
        prefix = f"idx/{split.replace('test', 't10k')}"
        Path(f"{prefix}-images-idx4-ubyte").write_bytes(idx(a.numpy()))
        Path(f"{prefix}-images-idx4-ubyte.gz").write_bytes(gzip.compress(idx(a.numpy())))
        Path(f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(b.numpy())))
    datasets = {split: TensorDataset(*pair) for split, pair in parts.items()}
    for source in ("npy", "pt", "idx", parts, datasets):
        assert tp.plan(source, name="other")["version"] == data.version


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int16, torch.bool, torch.uint16]
)
def test_dtypes_are_kept(run, dtype):
    values = (torch.arange(60).view(20, 3) % 7).to(dtype)
    data = run(saved({"tensor": values, "metadata": {}}))
    assert data["load"].dtype == dtype
    assert torch.equal(data["load"][:].double(), values.double())
    assert data["normalise"][:].isfinite().all()
    assert set(data.labels.tolist()) == {-1}


def test_channels_last_and_greyscale_become_channels_first(run):
    assert torch.equal(run(X.transpose(0, 2, 3, 1))["load"][:], x)
    assert torch.equal(run(X[:, 0])["load"][:], x[:, :1])
    assert run(tp.Pipeline(source={"data": X[:, 0], "layout": "plain"})).stats()["mean"].shape == (
        4,
    )


def test_equal_bytes_in_another_form_are_another_row(run):
    forms = [X, X.view(np.int8), X.reshape(30, 3, 4, 5)]
    assert [computed(run(form))[0] for form in forms] == [30] * 3
    wide = X.astype(np.int32)
    assert version_of(wide.astype(">i4")) == version_of(wide)


def test_bad_values_never_poison_the_statistics(run):
    values = np.column_stack(
        [np.arange(40.0), np.full(40, 0.1), 1.7e9 + np.arange(40), np.full(40, np.nan)]
    )
    values[:3, 0] = np.nan, np.inf, -np.inf
    data = run(tp.Pipeline(source=values, split={"train": 1}))
    found, kept = data["normalise"].numpy(), np.arange(3.0, 40)
    np.testing.assert_allclose(
        found[:, 0], [0, 0, 0, *(kept - kept.mean()) / kept.std()], atol=1e-6
    )
    np.testing.assert_allclose(found[:, [1, 3]], 0, atol=1e-12)
    np.testing.assert_allclose(found[:, 2].std(), 1, rtol=1e-5)
    assert "NaN or infinity is in 40 rows" in data.summary["warnings"][0]


def test_a_fit_follows_the_training_rows_unless_frozen(run):
    values = np.random.default_rng(0).normal(size=(60, 4))

    def fitted(rows, **settings):
        return tp.Pipeline(source=values[rows], steps={"load": {}, "normalise": settings})

    first = run(fitted(slice(40)))
    assert computed(run(fitted(slice(39, None, -1)))) == [0, 0]
    frozen = run(fitted(slice(50), freeze=True))
    assert computed(frozen) == [10, 10]
    assert torch.equal(frozen["normalise"][:40], first["normalise"][:])
    grown = run(fitted(slice(60), freeze=True))
    assert computed(grown) == [10, 10]
    assert computed(run(fitted(slice(60), freeze=True, save_as="float16"), refit=True)) == [0, 60]
    back = run(fitted(slice(60), freeze=True))
    assert (computed(back), back.version) == ([0, 0], grown.version)
    refitted = run(fitted(slice(60), freeze=True), refit=True)
    assert (computed(refitted), reasons(refitted)[1]) == (
        [0, 60],
        "refitted on other training rows",
    )
    assert_same(refitted, run(fitted(slice(60)), store="empty"))


@pytest.mark.parametrize("keep", [True, False])
def test_a_fit_on_images_leaves_out_what_load_rejects(run, photos, keep):
    steps = {"load": {"size": 16, "keep": keep}, "normalise": {"save_as": "float32"}}
    pipeline = tp.Pipeline(source=photos, steps=steps, split={"train": 1})
    clean = run(pipeline, store="clean")
    cut = write_photo(photos / "cat/cut.jpg", 99, (200, 200))
    cut.write_bytes(cut.read_bytes()[:2000])
    assert_same(run(pipeline, foreseen=False), clean)
    # Without stored pixels, only the fit's own pass over the images can find the bad one.
    assert computed(run(pipeline, store="clean", foreseen=False)) == [0 if keep else 24, 0]
    new = [
        photos / clean.ids[0],
        Image.open(photos / clean.ids[1]),
        (photos / clean.ids[2]).read_bytes(),
    ]
    assert torch.equal(clean.transform(new), clean["normalise"][:3])


@pytest.mark.slow
def test_small_grey_arrays_are_enlarged_for_the_model(run):
    grey = X[:4, 0, :4]
    found = run(grey, model=RESNET18)
    assert found["load"].shape == (4, 1, 4, 4)
    model = timm.create_model(f"hf-hub:{RESNET18}", pretrained=True, num_classes=0).eval()
    images = torch.tensor(grey)[:, None].expand(-1, 3, -1, -1) / 255
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert torch.cosine_similarity(found["embed"][:], model(transform(images))).min() >= 0.999
    with refused("divide by 255"):
        run(grey.astype(np.float32), model=RESNET18)


def test_torchvision_datasets(run, photos):
    assert run(FakeData(6, (3, 8, 8), 2))["load"].shape == (6, 3, 8, 8)
    write_photo(photos / "dog/wide.png", 99, (70, 30))
    steps = {"load": {"size": 16}}
    data, files = (run(tp.Pipeline(source=s, steps=steps)) for s in (ImageFolder(photos), photos))
    assert (data.classes, data.labels.tolist()) == (files.classes, files.labels.tolist())
    assert torch.equal(data["load"][:], files["load"][:])
    noisy = ImageFolder(photos, lambda image: torch.rand(2))
    with refused("other values each time"):
        tp.plan(noisy)
    assert tp.plan(list(noisy))["rows"] == len(noisy)


def python2_batch(images, labels):
    """Byte for byte the kind of pickle that CIFAR has: Python 2 strings and an old NumPy."""

    def text(content):
        return b"T" + struct.pack("<I", len(content)) + content

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\x00K\x01\x87R(K\x03" + text(b"|")
    dtype += b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b") + b"\x87R"
    )
    array += (
        b"(K\x01K"
        + bytes([len(images)])
        + b"M\x00\x0c\x86"
        + dtype
        + b"\x89"
        + text(images.tobytes())
        + b"tb"
    )
    numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(b"labels") + numbers + b"u."


def test_cifar(run):
    images = np.random.default_rng(0).integers(0, 256, (9, 3, 32, 32), np.uint8)
    os.mkdir("c10"), os.mkdir("c100")
    for at, name in enumerate(["data_batch_1", "data_batch_2", "test_batch"]):
        Path("c10", name).write_bytes(python2_batch(images[3 * at : 3 * at + 3], [0, 1, 1]))
    assert pickle.loads(Path("c10/test_batch").read_bytes(), encoding="latin1")["data"].shape == (
        3,
        3072,
    )
    Path("c10/batches.meta").write_bytes(pickle.dumps({b"label_names": [b"ship", b"cat"]}, 2))
    data = run("c10")
    assert (data.classes, data.summary["splits"]) == (["ship", "cat"], {"train": 6, "test": 3})
    assert np.array_equal(data["load"].numpy(), images)
    with tarfile.open("cifar-10-python.tar.gz", "w:gz") as archive:
        archive.add("c10")
    assert tp.plan("cifar-10-python.tar.gz")["version"] == data.version

    for name, protocol in (("train", 4), ("test", 5)):
        batch = {"data": images.reshape(9, -1), "fine_labels": [7] * 9, "coarse_labels": [1] * 9}
        Path("c100", name).write_bytes(pickle.dumps(batch, protocol))
    assert set(loaded("c100").labels.tolist()) == {7}
    assert set(loaded({"path": "c100", "label": "coarse_labels"}).labels.tolist()) == {1}
    Path("c100/test").write_bytes(pickle.dumps({"data": Trap()}))
    with refused(r"would call posix\.mkdir"):
        tp.plan("c100")
    assert not os.path.exists("sprung")


def test_nothing_is_unpickled_freely_without_trust():
    np.save("objects.npy", np.array([Trap()]))
    for name in ("objects.npy", saved({"x": x, "trap": Trap()})):
        with refused("trust: true"):
            tp.plan(name)
    assert not os.path.exists("sprung")
    assert tp.plan(tp.Pipeline(source={"path": "d.pt", "trust": True}))["rows"] == 30
    assert os.path.exists("sprung")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: saved({"a": x, "b": y}), "not clear which arrays .* It has: a, b"),
        (lambda: saved((x, y[:5])), "30 inputs, but targets of shape"),
        (lambda: {"path": saved({"pixels": x}), "inputs": "pixel"}, "Did you mean 'pixels'"),
        (lambda: Path("c-idx4-ubyte").write_bytes(idx(X)[:-9]) and "c-idx4-ubyte", "cut short"),
        (lambda: Path("d.npy").write_text("hello") and "d.npy", "not a .pt, .npy"),
        (lambda: {"path": saved(x), "delimiter": ";"}, "`delimiter` has no meaning"),
        (lambda: [torch.ones(2), torch.ones(3, 1)] * 2, "Sample 1 is float32 of rank 2"),
        (lambda: iter(x), "cannot be a source"),
    ],
)
def test_mistakes_are_named(source, message):
    with refused(message):
        tp.plan(tp.Pipeline(source=source()))


def test_a_source_of_the_users_own(run):
    @tp.source("signals", ".sig")
    def read_signals(path, scale=1):
        return [np.loadtxt(file) * scale for file in sorted(path.glob("*.sig"))]

    os.mkdir("signals")
    for number in range(5):
        np.savetxt(f"signals/{number}.sig", [number, 1, 2])
    assert run("signals")["load"][3].tolist() == [3, 1, 2]
    Path("readers.py").write_text(
        "import torch\ndef read(path, rows):\n    return torch.eye(rows)\n"
    )
    Path("own.yaml").write_text("source: {path: signals, type: 'readers:read', options: {rows: 9}}")
    assert run("own.yaml")["load"].shape == (9, 9)


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.exists(), reason="Debian's dataset-fashion-mnist is not installed")
def test_fashion_mnist(run):
    data = run(FASHION, foreseen=False)
    assert data.summary["splits"] == {"train": 60_000, "test": 10_000}
    assert [round(data.stats()[name].item(), 4) for name in ("mean", "std")] == [0.2860, 0.3530]
    size = sum(path.stat().st_size for path in Path(".tensorprep").rglob("*"))
    assert size < 1.2 * 70_000 * 28 * 28
