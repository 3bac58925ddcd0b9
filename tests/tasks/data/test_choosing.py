import pickle
from collections import Counter

import numpy as np
import pytest
import torch

import tensorprep as tp
from tests.helpers import artifacts, refused, write_lines


@tp.step(expand=True)
def copies(row):
    return [row + at / 4 for at in range(1 + int(row) % 3)]


@pytest.fixture
def data(run):
    """Each row holds its own id."""
    rows = torch.arange(60.0)[:, None], torch.arange(60) % 3
    steps = {"load": {}, "copies": copies}
    return run(tp.Pipeline(source=rows, steps=steps, loaders={"column": "load"}))


def values(loader):
    return [value for inputs, _ in loader for value in inputs[:, 0].tolist()]


def test_several_splits_and_chosen_rows(data):
    both = values(data.loader(["train", "val"]))
    assert sorted(both) == [n for n, split in enumerate(data.splits) if split != "test"] != both
    for rows in (["7", "2", "7"], [7, 2, 7], torch.tensor([7, 2, -53]), np.array(["7", "2", "7"])):
        assert values(data.loader(rows, batch_size=2)) == [7, 2, 7]
    assert values(data.loader(data.labels == 1)) == [*range(1, 60, 3)]
    assert values(data.loader([2, 1], "copies")) == [2, 2.25, 2.5, 1, 1.25]
    assert values(data.table("copies").loader(["2#1"])) == [2.25]
    for rows, message in [
        (["x"], "no row 'x'"),
        ([60], "only 60"),
        ([], "No row"),
        ([0.5], "Choose"),
    ]:
        with refused(message):
            data.loader(rows)
    with refused("chosen rows"):
        data.loader([1, 2]).load_state_dict(data.loader([3, 4]).state_dict())


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"transform": dict}, {"dtype": torch.half, "device": "cpu"}]
)
def test_ids_in_batches(data, options):
    for inputs, _ in data.loaders(["load", "id"], batch_size=16, **options)["train"]:
        assert inputs["id"] == [f"{value:.0f}" for value in inputs["load"][:, 0]]
    assert data.dataset([2], ["copies", "id"])[1][0]["id"] == "2#1"


def test_folds(data):
    stored, folds = artifacts("*"), data.folds(4)
    pool = [name for name, split in zip(data.ids, data.splits, strict=True) if split != "test"]
    seen = []
    for fold in map(pickle.loads, map(pickle.dumps, data.folds(4))):
        loaders = fold.loaders()
        assert (fold.ids, [*loaders]) == (pool, ["train", "val"])
        train, val = map(values, loaders.values())
        assert sorted(train + val) == fold["load"][:, 0].tolist() == [*map(int, pool)]
        assert fold.dataset("val").ids == [f"{value:.0f}" for value in val]
        assert sorted({*map(int, values(fold.loader("val", "copies")))}) == val
        for label, count in Counter(int(name) % 3 for name in pool).items():
            assert abs(sum(value % 3 == label for value in val) - count / 4) < 1
        seen += val
    assert (sorted(seen), artifacts("*")) == ([*map(int, pool)], stored)
    assert data.table("copies").folds(4)[1].splits == folds[1].table("copies").splits
    with refused("chosen rows"):
        folds[0].loader("train").load_state_dict(folds[1].loader("train").state_dict())
    with refused(f"2 to {len(pool)} folds"):
        data.folds(1)


def test_folds_keep_groups(run):
    lines = [f"p{n // 4},{n},{n % 2}" for n in range(80)]
    source = {"path": write_lines("t.csv", ["who,x,label", *lines]), "group": "who"}
    folds = run(tp.Pipeline(source=source, exclude=["0", "5"])).folds(3)
    for fold in folds:
        train, val = ({int(name) // 4 for name in fold.dataset(s).ids} for s in ("train", "val"))
        assert val
        assert not train & val


def test_each_fold_of_a_table_is_standardised_by_its_training_rows(run):
    kinds = ["rare" if n % 20 == 0 else "ab"[n % 2] for n in range(60)]
    lines = [f"{n**3 / 7 if n % 9 else ''},{kind},{n % 3}" for n, kind in enumerate(kinds)]
    data = run(write_lines("t.csv", ["x,kind,label", *lines]))
    stored, features, unseen = data["normalise"][:], data.stats()["features"], 0
    for fold in data.folds(4):
        fold = pickle.loads(pickle.dumps(fold))
        x, is_train = fold["load"].numpy()[:, 0], np.array(fold.splits) == "train"
        mean, std = np.nanmean(x[is_train]), np.nanstd(x[is_train])
        values = fold["normalise"].numpy()
        assert values.shape[1] == len(features)
        assert np.allclose(values[:, 0], np.nan_to_num((x - mean) / std), atol=1e-5)
        assert fold.stats()["mean"].item() == pytest.approx(mean)
        assert np.array_equal(next(iter(fold.loader("val")))[0], values[~is_train])
        made = fold.transform([{"x": 5.0, "kind": "a"}])
        assert made[0, 0].item() == pytest.approx((5 - mean) / std)
    assert torch.equal(data["normalise"][:], stored)

    kinds[7] = "lone"
    table = write_lines("u.csv", ["id,kind", *(f"{n},{kind}" for n, kind in enumerate(kinds))])
    data = run(tp.Pipeline(source={"path": table, "id": "id"}, split={"train": 1}))
    for fold in data.folds(3):
        lone = fold["normalise"][:, fold.stats()["features"].index("kind=lone")]
        assert lone.sum() == lone[np.array(fold.splits) == "train"].sum()
        unseen += not lone.any()
    assert unseen == 1


@pytest.mark.parametrize("save_as", [None, "float16"])
def test_each_fold_of_images_is_standardised_by_its_training_rows(run, photos, save_as):
    steps = {"load": {"size": 8}, "normalise": {"stats": "fit", "save_as": save_as}}
    data = run(tp.Pipeline(source=photos, steps=steps | {"twice": lambda x: x * 2}))
    for fold in data.folds(2):
        images = torch.cat([x for x, _ in fold.loader("train", "normalise")])
        assert images.dtype == data["normalise"].dtype
        std, mean = torch.std_mean(images.float(), (0, 2, 3), correction=0)
        assert torch.allclose(torch.stack([std - 1, mean]), torch.zeros(2, 3), atol=1e-3)
        assert fold.columns == ["load", "normalise"]
        with refused("whose fit has seen this fold's val rows"):
            fold.loaders()


def test_a_fold_is_never_validated_on_augmented_rows(run, photos):
    steps = {"load": {"size": 8}, "augment": {"transforms": "RandomInvert", "epochs": 2}}
    fold = run(tp.Pipeline(source=photos, steps=steps)).folds(2)[0]
    assert fold.columns == ["load"]
    with refused("validated on augmented rows"):
        fold.loaders()
