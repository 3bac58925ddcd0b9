"""Arrays as other libraries hold them, and folders of them."""

import resource
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import scipy.sparse
import torch
from PIL import Image

from tests.helpers import cli_json, loaded, planned, refused, said, version_of, warned

X = np.random.default_rng(0).random((12, 5)) * (np.arange(5) % 2)
Y = np.arange(12) % 3


def save(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(torch.tensor(array), path) if path.endswith(".pt") else np.save(path, array)


FORMS = {
    "sparse": lambda: (scipy.sparse.coo_matrix(X), Y),
    "sparse tensor": lambda: (torch.tensor(X).to_sparse(), Y),
    "sparse file": lambda: (
        scipy.sparse.save_npz("x", scipy.sparse.csc_array(X))
        or np.save("y", Y)
        or {"path": "x.npz", "targets": "y.npy"}
    ),
    "objects": lambda: (X.astype(object), pd.Series(Y)),
    "series of vectors": lambda: (pd.Series(list(X)), Y),
    "matlab": lambda: scipy.io.savemat("d.mat", {"X": X, "y": Y}) or "d.mat",
    "matlab's order": lambda: scipy.io.savemat("d.mat", {"X": X.T, "y": Y[:, None]}) or "d.mat",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_dense_one(form):
    assert version_of(FORMS[form]()) == version_of((X, Y))


def test_only_matlabs_arrays_are_turned():
    with refused("5 inputs, but targets of shape"):
        planned((X.T, Y))


def test_a_newer_matlab_file_is_named():
    Path("d.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(400))
    with refused("MATLAB's format 7.3"):
        planned("d.mat")


@pytest.mark.parametrize("shape", [(20, 20, 13), (20, 24, 2), (9, 9, 200)])
def test_any_number_of_channels_at_either_end(run, shape):
    values = np.random.default_rng(0).integers(0, 9999, (12, *shape), np.uint16)
    channels_first = values.transpose(0, 3, 1, 2)
    for source in (values, channels_first):
        data = run(source)
        assert np.array_equal(data["load"].numpy(), channels_first)
        assert data.stats()["mean"].shape == (shape[2],)


@pytest.mark.parametrize("suffix", ["npy", "pt"])
def test_a_file_for_each_sample(suffix):
    names = [f"{'test' if n > 8 else 'train'}/{'abc'[Y[n]]}/{n:02}.{suffix}" for n in range(12)]
    for name, row in zip(names, X, strict=True):
        save(f"set/{name}", row)
    data = loaded("set")
    assert np.array_equal([data.row(name)["load"] for name in names], X)
    assert [data.row(name)["label"] for name in names] == Y.tolist()
    assert data.summary["splits"] == {"train": 9, "test": 3}
    save(f"set/train/a/odd.{suffix}", X[0, :3])
    with refused(r"odd\.\w+ is float64\[3\], but"):
        planned({"path": "set", "whole_files": True})


@pytest.mark.slow
def test_more_files_than_may_be_open():
    for number in range(300):
        save(f"set/{number % 2}/{number}.npy", X + number)
    found = cli_json(
        "plan", "set", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))
    )
    assert found["classes"] == {"0": 150, "1": 150}


@pytest.mark.parametrize("name", ["{}.npy", "{}/data.npy"])
def test_a_file_for_each_class(name):
    save("set/" + name.format("cat"), X[:6])
    save("set/" + name.format("dog"), X[6:])
    data = loaded("set")
    assert (data.classes, data.labels.tolist()) == (["cat", "dog"], [0] * 6 + [1] * 6)
    assert np.array_equal(data["load"].numpy(), X)


def test_parts_stay_parts_until_the_source_says_otherwise():
    for number in range(4):
        save(f"set/part{number}.npy", X[3 * number : 3 * number + 3])
    found = planned("set")
    assert (found["rows"], found["classes"], warned(found)) == (12, {}, "")
    assert loaded({"path": "set", "whole_files": True})["load"].shape == (4, 1, 3, 5)


def test_arrays_left_in_a_file_are_warned_of():
    np.savez("d.npz", trainX=X, trainY=Y, testX=X + 1, testY=Y, weights=Y)
    found = planned("d.npz")
    assert found["splits"] == {"train": 12, "test": 12}
    assert "not used: weights" in warned(found)
    assert not warned(planned({"path": "d.npz", "inputs": "x", "targets": "y"}))


FRAME = pd.DataFrame({"size": X[:, 1], "town": list("ab" * 6), "label": Y})


@pytest.mark.parametrize(
    "form",
    [
        datasets.Dataset.from_pandas,
        pa.table,
        lambda frame: frame.to_dict("records"),
        lambda frame: (frame[["size", "town"]], frame["label"]),
        lambda frame: datasets.Dataset.from_pandas(frame[::-1], preserve_index=False).select(
            range(11, -1, -1)
        ),
    ],
)
def test_every_table_in_memory_is_the_frame(form):
    assert version_of(form(FRAME)) == version_of(FRAME)


def test_a_frame_of_numbers_and_dummies():
    dummies = pd.get_dummies(FRAME[["size", "town"]])
    assert version_of((dummies, FRAME["label"])) == version_of((dummies.to_numpy(float), Y))


def test_texts_in_a_series():
    texts = pd.Series(["one", "two"], index=[7, 3])
    assert version_of((texts, texts.str.len())) == version_of((["one", "two"], [3, 3]))


def test_hugging_face_splits_keep_their_class_names():
    def splits(name, values, kind):
        features = datasets.Features(
            {name: kind, "label": datasets.ClassLabel(names=["no", "yes"])}
        )
        rows = datasets.Dataset.from_dict({name: values, "label": [1, 0, 1]}, features)
        parts = {"validation": [2], "train": [0, 1], "unsupervised": [0]}
        return datasets.DatasetDict({part: rows.select(at) for part, at in parts.items()})

    texts = loaded(
        {"data": splits("review", ["a", "b", "c"], datasets.Value("string")), "text": "review"}
    )
    photos = loaded(
        splits("img", [Image.new("RGB", (4, 4), n) for n in range(3)], datasets.Image())
    )
    for data in (texts, photos):
        assert (data.classes, data.labels.tolist()) == (["no", "yes"], [1, 0, 1])
        assert data.splits == ["train", "train", "val"]
        assert "unsupervised" in warned(data.summary)
    assert (texts["load"][:], photos["load"][:, 0, 0, 0].tolist()) == (["a", "b", "c"], [0, 1, 2])
    assert "Labels come from each sample's label" in said(photos.summary)
