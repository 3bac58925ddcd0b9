"""Patches, one child of several, and live transforms: each a function of seed, epoch and row."""

import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import tensorprep as tp
from tests.helpers import as_rank, refused, write_photo
from tests.media import write_voc
from tests.volumes import write_nifti

SHAPES = [(9, 12, 7), (12, 8, 10), (5, 9, 11)]


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    """Each voxel's value tells its row and place, and one voxel is foreground."""
    folder = tmp_path_factory.mktemp("volumes")
    for row in range(9):
        x, y, z = np.indices(shape := SHAPES[row % 3])
        write_nifti(
            folder / f"images/{row}.nii", (1 + row * 10**6 + x * 10**4 + y * 100 + z).astype("i4")
        )
        (mask := np.zeros(shape, np.uint8))[row % 5, 4, 6] = 2
        write_nifti(folder / f"labels/{row}.nii", mask)
    return tp.run(
        tp.Pipeline(source=folder, split={"val": 0.3}), store=folder / "store", quiet=True
    )


@tp.step(expand=True)
def captions(row):
    return [
        torch.full((1 + (int(row) + n) % 4, 2), 10.0 * int(row) + n)
        for n in range(1 + int(row) % 3)
    ]


@tp.step(per_row=True)
def latent(row):
    return torch.full((2, 3 + int(row) % 2, 4), float(row))


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    steps = {"load": {}, "latent": latent, "captions": {"use": captions, "input": "load"}}
    pipeline = tp.Pipeline(source=torch.arange(24.0)[:, None], steps=steps, split={"val": 0.3})
    return tp.run(pipeline, store=tmp_path_factory.mktemp("store"), quiet=True)


@pytest.fixture(scope="module")
def detection(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detection")
    for row in range(6):
        write_photo(folder / f"{row}.png", row)
        write_voc(folder / f"{row}.xml", [("a", [4, 4, 24, 20]), ("b", [20, 14 + row, 44, 36])])
    steps = {"image": {"use": "load", "size": [40, 48]}, "objects": {"use": "load"}}
    pipeline = tp.Pipeline(source={"path": folder, "type": "voc"}, steps=steps, split={"train": 1})
    return tp.run(pipeline, store=folder / "store", quiet=True)


def noisy(row):
    return row + torch.rand(()) + np.random.rand() + random.random()


@pytest.fixture(params=["patch", "one_of", "transform"])
def drawing(request, volumes, captioned):
    """A function that makes a loader whose inputs have the rows' ids, and the drawn column."""
    data, column, options = {
        "patch": (volumes, "scan", {"target": "mask", "patch": 4, "foreground": 0.5}),
        "one_of": (captioned, "captions", {"one_of": "captions"}),
        "transform": (captioned, "load", {"transform": lambda s: s | {"load": noisy(s["load"])}}),
    }[request.param]
    return lambda split="train", **more: data.loader(
        split, [column, "id"], **options | more
    ), column


def drawn(loader, column):
    pairs = (zip(inputs["id"], inputs[column], strict=True) for inputs, _ in loader)
    return {name.partition("#")[0]: value.tolist() for batch in pairs for name, value in batch}


def test_a_draw_depends_on_seed_epoch_and_row_alone(drawing):
    make, column = drawing
    loader = make(batch_size=2)
    state = random.getstate()
    first, second = drawn(loader, column), drawn(loader, column)
    assert random.getstate() == state
    assert first != second != drawn(make(seed=1), column) != first
    assert drawn(make(batch_size=5, shuffle=False), column) == first
    assert drawn(make(None), column).items() >= first.items()
    kept = make(num_workers=1, persistent_workers=True)
    assert [drawn(kept, column), drawn(kept, column)] == [first, second]
    with as_rank(1, 2):
        assert drawn(make(), column).items() <= first.items()

    (stopped := make(batch_size=2)).set_epoch(1)
    next(iter(stopped))
    (resumed := make(batch_size=2)).load_state_dict(stopped.state_dict())
    rest = drawn(resumed, column)
    assert (len(rest), rest.items() <= second.items()) == (len(second) - 2, True)


def test_a_patch_is_one_box_of_the_image_and_its_mask(volumes):
    loader = volumes.loader(None, patch=[6, 4, 5], patches=20, batch_size=7)
    corners = Counter()
    for scans, masks in loader:
        assert (scans.shape[1:], masks.shape[1:], masks.dtype) == (
            (1, 6, 4, 5),
            (6, 4, 5),
            torch.int64,
        )
        for scan, mask in zip(scans, masks, strict=True):
            row, x, y, z = np.unravel_index(int(scan[0, 0, 0, 0]) - 1, (9, 100, 100, 100))
            box = slice(x, x + 6), slice(y, y + 4), slice(z, z + 5)
            whole = volumes.row(f"images/{row}.nii")
            side = min(6, SHAPES[row % 3][0])
            assert torch.equal(scan[0, :side], whole["scan"][0][box])
            assert torch.equal(mask[:side], whole["mask"][box].long())
            assert not scan[0, side:].any()
            corners[row % 3, z] += 1
    assert corners.total() == len(loader.dataset) == 9 * 20
    assert corners.keys() == {(n, z) for n, shape in enumerate(SHAPES) for z in range(shape[2] - 4)}


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0, 0.1), (0.5, 0.42, 0.62), (1, 1, 1)])
def test_the_share_of_foreground(volumes, share, least, most):
    loader = volumes.loader(None, patch=2, patches=50, foreground=share, batch_size=450)
    assert least <= next(iter(loader))[1].flatten(1).any(1).float().mean() <= most


def test_val_keeps_its_draws_and_a_plain_dataset_does_not(volumes):
    loader, dataset = volumes.loader("val", patch=3), volumes.dataset("val", patch=3)
    torch.testing.assert_close([*loader], [*loader])
    assert len({float(dataset[0][0].sum()) for _ in range(9)}) > 1


def test_a_patch_reads_only_its_part(run):
    (mask := np.zeros((160, 160, 160), np.uint8))[100:, 3, 3] = 1
    write_nifti("set/images/a.nii", mask)
    write_nifti("set/labels/a.nii", mask)
    loader = run("set").loader(None, patch=8, patches=4, foreground=1, batch_size=1)
    tracemalloc.start()
    assert all(mask.any() for _, mask in loader)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mask.nbytes / 8


@pytest.mark.parametrize(
    "load", [{"size": "native"}, {"size": "native", "encoded": True}, {"size": [40, 48]}]
)
def test_patches_of_images(run, load):
    for row in range(3):
        pixels = np.array(Image.open(write_photo(f"set/images/{row}.png", row)))
        np.save(f"set/images/{row}.npy", (pixels[..., 0] > 128).astype(np.uint8))
    steps = {"image": {"use": "load", **load}, "mask": {"use": "load"}}
    steps["normalise"] = {"input": "image", "stats": {"mean": 0.5, "std": 0.25}}
    source = {"path": "set", "fields": {"image": "**/*.png", "mask": "**/*.npy"}}
    data = run(tp.Pipeline(source=source, steps=steps))
    images, masks = next(iter(data.loader(None, "image", target="mask", patch=16, foreground=1)))
    assert (images.shape, torch.equal(masks.bool(), images[:, 0] > 128.5 / 255)) == (
        (3, 3, 16, 16),
        True,
    )
    options = {"target": "mask", "patch": 16, "foreground": 1, "device": "cpu"}
    scores, _ = next(iter(data.loader(None, "normalise", **options)))
    torch.testing.assert_close(scores, (images - 0.5) / 0.25)
    flipped = data.loader(None, "image", transform=v2.RandomHorizontalFlip(1), **options)
    torch.testing.assert_close(next(iter(flipped)), [images.flip(-1), masks.flip(-1)])
    with refused("has 2 axes in space"):
        data.loader(None, "image", patch=[4, 4, 4])


def test_masks_that_are_the_sources_labels_are_cut_too(run):
    masks = torch.randint(0, 9, (4, 6, 8))
    source = {"data": (masks[:, None].expand(-1, 3, -1, -1).byte(), masks)}
    images, targets = next(
        iter(run(tp.Pipeline(source=source, steps={"load": {}})).loader(patch=3))
    )
    assert torch.equal(images[:, 0].long(), targets)


def test_what_cannot_give_patches_says_why(volumes, captioned, detection):
    with refused(r"as in \[4, 4, 1\]"):
        volumes.loader(patch=[4, 4])
    with refused("Name that as the `target`"):
        volumes.loader(patch=4, foreground=0.5, target="")
    with refused("cuts images and volumes"):
        captioned.loader(None, "load", patch=4)
    with refused("does not move boxes"):
        detection.loader(None, "image", target="objects", patch=4)


def test_monais_and_ones_own_transforms_move_the_mask(volumes):
    from monai import transforms as t

    scans, masks = next(iter(volumes.loader("train", patch=6, foreground=1)))
    for transform in (
        t.RandFlipd(["image", "label"], 1, 0),
        t.Compose([t.Flipd(["scan", "mask"], 0)]),
        lambda scan, mask: (scan.flip(1), mask.flip(0)),
    ):
        moved = next(iter(volumes.loader("train", patch=6, foreground=1, transform=transform)))
        assert [*map(type, moved)] == [torch.Tensor] * 2
        torch.testing.assert_close(moved, [scans.flip(2), masks.flip(1)])
    shaky = t.Compose([t.RandGaussianNoised("image", 1, std=9)])
    passes = [[*volumes.loader("train", patch=6, transform=shaky)] for _ in range(2)]
    torch.testing.assert_close(*passes, atol=0, rtol=0)
    with refused("leave its mask behind. Use RandFlipd"):
        volumes.loader(transform=t.RandFlip())
    for transform in (t.RandFlipd("image"), v2.Compose([t.RandFlip()])):
        with refused("leave its mask behind"):
            volumes.loader(transform=transform)
    with refused("blends the classes"):
        [
            *volumes.loader(
                patch=6, foreground=1, transform=t.Rotated(["image", "label"], [0.3, 0, 0])
            )
        ]


def test_each_parent_comes_once_with_any_of_its_children(captioned):
    options = {"one_of": "captions", "bucket": "latent", "pad": {"captions": -1}, "batch_size": 4}
    loader, seen = captioned.loader("train", ["latent", "captions"], **options), set()
    rows = [row for row, split in enumerate(captioned.splits) if split == "train"]
    for _ in range(25):
        batches = [inputs for inputs, _ in loader]
        assert sorted(int(row) for batch in batches for row in batch["latent"][:, 0, 0, 0]) == rows
        assert sum(len(batch["latent"]) < 4 for batch in batches) <= 2
        for batch in batches:
            values, lengths = batch["captions"]
            assert torch.equal(values[:, 0, 0] // 10, batch["latent"][:, 0, 0, 0])
            assert torch.equal((values[..., 0] != -1).sum(1), lengths)
            seen.update(values[:, 0, 0].tolist())
    assert seen == {10 * row + n for row in rows for n in range(1 + row % 3)}


def test_a_target_may_be_drawn_padded_and_bucketed(captioned):
    options = {"target": "captions", "one_of": "captions", "batch_size": 24}
    loader = captioned.loader(None, "latent", pad={"latent": 0, "target": -100}, **options)
    latents, (values, lengths) = next(iter(loader))
    assert (latents.values.shape, values.shape) == ((24, 2, 4, 4), (24, 4, 2))
    assert torch.equal((values[..., 0] != -100).sum(1), lengths)
    loader.capture("batch.pt")
    assert isinstance(loader.replay("batch.pt")[1], tp.Padded)
    assert isinstance(next(iter(captioned.loader(None, "latent", pad=0, **options)))[1], list)
    children = captioned.table("captions").loader(
        None, "load", target="captions", bucket="captions"
    )
    assert sorted(targets.shape[1] for _, targets in children) == [1, 2, 3, 4]


def test_names_that_mean_nothing_are_refused(captioned):
    wrong = [
        ({"bucket": "latents"}, "`bucket` names 'latents'.* Did you mean 'latent'"),
        ({"pad": {"state": 0}}, "`pad` names 'state'"),
        ({"pad": {"latent": "0"}}, "`pad` is the value"),
        ({"one_of": "latent"}, "'latent' is none"),
        ({"one_of": "captions", "bucket": "captions"}, "Pad that column"),
    ]
    for options, message in wrong:
        with refused(message):
            captioned.loader(None, ["latent", "captions"], **options)
    with refused("reads no column of that table"):
        captioned.loader(None, "latent", one_of="captions")


FILL = {tv_tensors.Image: (123, 117, 104), "others": 0}
RECIPES = {
    "ssd": [v2.RandomPhotometricDistort(), v2.RandomZoomOut(fill=FILL), v2.RandomIoUCrop()],
    "lsj": [v2.ScaleJitter((64, 64)), v2.RandomCrop(64, pad_if_needed=True, fill=FILL)],
    "multiscale": [v2.RandomShortestSize([32, 48, 64], max_size=80)],
}


@pytest.mark.parametrize("name", RECIPES)
def test_torchvisions_reference_recipes_give_what_they_give_there(detection, name):
    ending = [v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    ending += [v2.ConvertBoundingBoxFormat("XYXY"), v2.SanitizeBoundingBoxes(), v2.ToPureTensor()]
    recipe = v2.Compose([v2.ToImage(), *RECIPES[name], *ending])
    dataset = detection.dataset(None, "image", target="objects", transform=recipe)
    for at, row in enumerate(map(detection.row, detection.ids)):
        boxes = tv_tensors.BoundingBoxes(row["objects.boxes"], format="XYXY", canvas_size=(40, 48))
        torch.manual_seed(at)
        theirs = recipe(row["image"], {"boxes": boxes, "labels": row["objects.labels"] + 1})
        torch.manual_seed(at)
        torch.testing.assert_close(dataset[at], theirs, atol=0, rtol=0)
    images, targets = next(
        iter(detection.loader("train", "image", target="objects", transform=recipe))
    )
    assert len(images) == len(targets) == 6


def test_a_bright_fill_means_bytes_and_uneven_results_come_as_a_list(detection):
    zoom = v2.RandomZoomOut(fill=255, side_range=(2, 3), p=1)
    images, _ = next(iter(detection.loader(None, "image", target="objects", transform=zoom)))
    assert {(image.dtype, float(image.max())) for image in images} == {(torch.float32, 1)}
    assert isinstance(next(iter(detection.loader(None, "image", transform=zoom)))[0], list)


@pytest.mark.parametrize("name", RECIPES)
def test_a_preset_that_wraps_a_recipe_gives_the_same(detection, name):
    recipe = v2.Compose([*RECIPES[name], v2.ToDtype(torch.float32, scale=True)])
    bare, wrapped = (
        [*detection.loader("train", "image", target="objects", transform=transform)]
        for transform in (recipe, lambda image, target: recipe(image, target))
    )
    torch.testing.assert_close(wrapped, bare, atol=0, rtol=0)
    assert type(wrapped[0][1][0]["boxes"]) is torch.Tensor


def test_texts_as_targets_become_classes_and_can_be_balanced(run):
    @tp.step(per_row=True)
    def answer(row):
        return "rare" if row < 4 else "usual"

    source = {"data": (torch.arange(40.0)[:, None], torch.arange(40) % 2)}
    loaders = {"column": "load", "target": "answer", "classes": ["usual", "rare"]}
    data = run(tp.Pipeline(source=source, steps={"load": {}, "answer": answer}, loaders=loaders))
    rows, numbers = next(iter(data.loader()))
    assert torch.equal(numbers, (rows[:, 0] < 4).long())
    assert next(iter(data.loader(balanced=True)))[1].bincount().tolist() == [20, 20]
    assert Counter(next(iter(data.loader(balanced=True, classes=None)))[1])["rare"] == 20
    with refused("'rare' in the row 0, which is none of the `classes`"):
        data.loader(classes=["usual"])


def test_a_row_that_is_drawn_again_gets_other_numbers(run):
    source = {"data": (torch.arange(40.0)[:, None], (torch.arange(40) < 2).long())}
    data = run(tp.Pipeline(source=source, steps={"load": {}}, split={"train": 1}))
    loader = data.loader("train", transform=noisy, balanced=True, batch_size=8)
    whole = [*loader]
    assert len(torch.cat([rows for rows, _ in whole]).unique()) == 40
    loader.set_epoch(0)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    torch.testing.assert_close([*loader], whole[1:])
    plain = torch.utils.data.DataLoader(loader.dataset)
    assert not torch.equal(next(iter(plain))[0], next(iter(plain))[0])


def test_accelerate_and_trainers_get_the_loaders_draws(volumes, captioned):
    from accelerate import Accelerator

    ours, given = (volumes.loader("train", patch=3, batch_size=2) for _ in range(2))
    prepared = Accelerator(cpu=True).prepare(given)
    for _ in range(2):
        torch.testing.assert_close([*prepared], [*ours])
    assert volumes.for_trainer({"x": "scan"})["train_dataset"][0].keys() == {"x", "labels"}

    loader = captioned.loader("train", ["captions", "id"], one_of="captions", batch_size=None)
    first = [inputs["id"] for inputs, _ in loader]
    loader.set_epoch(0)
    assert [inputs["id"] for inputs, _ in loader] == first
    loader = captioned.loader("train", ["captions", "id"], one_of="captions")
    inputs, _ = next(iter(loader))
    loader.capture("batch.pt")
    assert tp.load("batch.pt")["ids"] == inputs["id"]
