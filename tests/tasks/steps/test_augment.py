import random
from pathlib import Path

import pytest
import torch
from torchvision.transforms import v2

import tensorprep as tp
from tests.helpers import assert_same, computed, reasons, write_photos

JITTER = [{"RandomRotation": {"degrees": 90}}, {"ColorJitter": 0.5}]


def augmented(source, transforms=JITTER, below=None, **settings):
    steps = {"load": {"size": 32}, "augment": {"transforms": transforms, **settings}}
    return tp.Pipeline(source=source, steps=steps | (below or {}))


def test_more_epochs_compute_only_those(run, photos):
    below = {"normalise": {}, "embed": {}}
    three = run(augmented(photos, below=below, epochs=3))
    train = three.splits.count("train")
    assert computed(three) == [24] + [24 + 2 * train] * 3
    five = run(augmented(photos, below=below, epochs=5))
    assert computed(five) == [0] + [2 * train] * 3
    assert reasons(five)[3] == f"{2 * train} rows for epochs: 3 -> 5"
    assert torch.equal(five["embed"].at_epoch(2)[:], three["embed"].at_epoch(2)[:])
    assert computed(run(augmented(photos, below=below, epochs=2))) == [0] * 4


def test_a_row_depends_on_its_content_the_seed_and_the_epoch_alone(run, photos):
    transforms = [v2.RandomRotation(90), lambda image: image // random.randint(1, 4)]
    run(augmented(photos, transforms, epochs=2))
    write_photos(photos, 6, start=24)
    (photos / "cat").rename(photos / "zebra")
    state = torch.manual_seed(5).get_state()
    grown = run(augmented(photos, transforms, epochs=2))
    assert torch.equal(state, torch.get_rng_state())
    assert_same(grown, run(augmented(photos, transforms, epochs=2), store="empty", workers=1))
    reseeded = run(augmented(photos, transforms, epochs=2, seed=1))
    assert not torch.equal(reseeded["augment"][:], grown["augment"][:])


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_loader_moves_through_the_epochs(run, photos, workers):
    data = run(augmented(photos, epochs=2))
    loaders = data.loaders(shuffle=False, batch_size=8, **workers)

    def one_pass(split):
        return torch.cat([inputs for inputs, _ in loaders[split]])

    next(iter(loaders["train"]))  # a peek is no pass
    first, second, third = (one_pass("train") for _ in range(3))
    assert (first != second).flatten(1).any(1).all()
    assert torch.equal(first, third)
    loaders["train"].set_epoch(1)
    assert torch.equal(one_pass("train"), second)
    plain = data["load"][[split == "val" for split in data.splits]]
    assert torch.equal(one_pass("val"), plain)
    assert torch.equal(one_pass("val"), plain)


def test_unstored_pixels_give_the_same_columns(run, photos):
    below = {"flat": lambda batch: batch.flatten(1)[:, ::97].float(), "normalise": {}}
    kept = run(augmented(photos, below=below, epochs=2))
    passed = run(augmented(photos, below=below, epochs=2, keep=False), store="other")
    assert not Path("other/artifacts/augment").exists()
    assert torch.equal(passed["normalise"].at_epoch(1)[:], kept["normalise"].at_epoch(1)[:])


def test_eval_transforms_let_the_size_change(run, photos):
    with pytest.raises(tp.TensorprepError, match="eval:"):
        tp.run(augmented(photos, {"RandomCrop": 16}), quiet=True)
    data = run(augmented(photos, {"RandomCrop": 16}, eval={"CenterCrop": 16}))
    row = data.splits.index("val")
    assert torch.equal(data["augment"][row], data["load"][row][:, 8:24, 8:24])
    assert torch.equal(data.transform([photos / data.ids[row]])[0], data["augment"][row])


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ("RandomRotaton", "Did you mean 'RandomRotation'"),
        ("RandomRotation", "degrees"),
        (v2.MixUp(num_classes=2), "mixes rows"),
        (v2.ToDtype(torch.float32), "normalise"),
        (lambda image: image[5], r"'augment' failed on the row \w+/\d+.png: IndexError"),
    ],
)
def test_bad_transforms(photos, transforms, message):
    with pytest.raises(tp.TensorprepError, match=message):
        tp.run(augmented(photos, transforms), quiet=True)
