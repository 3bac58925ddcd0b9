"""A loader's transform, where masks or boxes lie on the images."""

import pickle

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

import tensorprep as tp
from tests.helpers import refused

FLIP = v2.RandomHorizontalFlip(1)
BOXES = torch.tensor([[1.0, 2, 6, 8], [12, 10, 20, 16], [24, 20, 30, 23]])


@tp.step(per_row=True)
def scene(row):
    """Two or three objects, each as bright as its number."""
    boxes = BOXES[: 2 + int(row) % 2]
    masks = torch.zeros(len(boxes), 24, 32, dtype=torch.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    numbers = torch.arange(1, len(boxes) + 1)
    mask = (masks * numbers.view(-1, 1, 1)).sum(0).byte()
    objects = {
        "boxes": boxes,
        "labels": numbers - 1,
        "masks": masks,
        "size": torch.tensor([24, 32]),
    }
    return {"image": mask.expand(3, -1, -1) * 50, "mask": mask, "depth": mask / 2} | objects


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    @tp.step(per_row=True)
    def objects(scene):
        return {name: scene[name] for name in ("boxes", "labels", "masks", "size")}

    @tp.step(per_row=True)
    def scores(labels):
        return labels * 10

    steps = {"load": {}, "scene": scene, "objects": objects}
    steps |= {"scores": {"use": scores, "input": "objects.labels"}}
    pipeline = tp.Pipeline(source=torch.arange(6.0)[:, None], steps=steps)
    return tp.run(pipeline, store=tmp_path_factory.mktemp("store"), quiet=True)


def first_batch(data, transform, column="scene.image", **options):
    return next(iter(data.loader(None, column, transform=transform, **options)))


@pytest.mark.parametrize(
    "transform",
    [
        FLIP,
        v2.Compose([torch.clone, FLIP, v2.Lambda(torch.clone), v1.Normalize([0], [1])]),
        v1.Compose([v2.RandomApply(nn.ModuleList([FLIP]), 1), v2.RandomChoice([torch.clone])]),
        nn.Sequential(v2.ToPILImage(), FLIP, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)),
    ],
)
def test_a_mask_moves_with_its_image(data, transform):
    plain = first_batch(data, None, target="scene.mask")
    dataset = data.dataset(None, "scene.image", target="scene.mask", transform=transform)
    moved = first_batch(data, transform, target="scene.mask")
    for found, given in zip(moved, plain, strict=True):
        assert type(found) is torch.Tensor
        torch.testing.assert_close(found, given.flip(-1))
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[0][1], moved[1][0])


def test_further_columns_move_and_keep_their_values(data):
    columns = ["scene.mask", "scene.image", "scene.depth", "load", "id"]
    inputs, _ = first_batch(data, v2.Compose([FLIP, v2.RandomInvert(1)]), columns)
    assert torch.equal(inputs["scene.image"], 255 - data["scene.image"][:].flip(-1))
    for name in ("scene.mask", "scene.depth"):
        assert torch.equal(inputs[name], data[name][:].flip(-1))
    assert torch.equal(inputs["load"], data["load"][:])


@pytest.mark.parametrize("tidying", [[], [v2.SanitizeBoundingBoxes()]])
def test_all_of_an_object_goes_when_it_leaves_the_picture(data, tidying):
    transform = v2.Compose([v2.CenterCrop((12, 16)), FLIP, *tidying])
    columns = ["scene.image", "scores", "objects.boxes"]
    dataset = data.dataset(None, columns, target="objects", transform=transform)
    for inputs, target in (dataset[0], dataset[1]):
        assert target["boxes"].tolist() == inputs["objects.boxes"].tolist() == [[4, 4, 12, 10]]
        assert (target["labels"].tolist(), inputs["scores"].tolist()) == ([2], [10])
        assert target["size"].tolist() == [24, 32]
        assert torch.equal(target["masks"] > 0, inputs["scene.image"][:1] > 0)


def test_boxes_in_another_format_all_stay(data):
    transform = v2.ConvertBoundingBoxFormat("XYWH")
    plain, sized = (first_batch(data, t, target="objects")[1] for t in (None, transform))
    for corners, sizes in zip(plain, sized, strict=True):
        assert torch.equal(sizes["boxes"][:, 2:], corners["boxes"][:, 2:] - corners["boxes"][:, :2])


def test_a_random_crop_by_the_boxes(data):
    torch.manual_seed(0)
    images, targets = first_batch(data, v2.RandomIoUCrop(), target="objects")
    for image, target in zip(images, targets, strict=True):
        assert len(target["boxes"]) == len(target["masks"]) > 0
        for box, label in zip(target["boxes"].int().tolist(), target["labels"], strict=True):
            assert (image[:, box[1] : box[3], box[0] : box[2]] == label * 50 / 255).all()


@pytest.mark.parametrize("transform", [v1.RandomCrop(8), v2.Compose([v1.RandomApply([v1.Pad(1)])])])
def test_older_geometric_transforms_are_refused_beside_a_mask(data, transform):
    with refused("leave scene.mask behind. Import it from torchvision.transforms.v2"):
        data.loader(None, "scene.image", target="scene.mask", transform=transform)
    assert data.dataset(None, "scene.image", transform=transform)[0][0].ndim == 3


def test_other_callables_get_the_image_alone(data):
    images, masks = first_batch(data, torch.zeros_like, target="scene.mask")
    assert not images.any()
    assert torch.equal(masks, data["scene.mask"][:].long())
    dataset = data.dataset(None, "scene.image", target="objects", transform=v1.ToPILImage())
    assert isinstance(dataset[0][0], Image.Image)


def test_masks_that_are_the_sources_labels_move_too(run):
    masks = torch.randint(0, 3, (4, 6, 8))
    source = {"data": (masks[:, None].expand(-1, 3, -1, -1).byte(), masks)}
    data = run(tp.Pipeline(source=source, steps={"load": {}}))
    images, targets = first_batch(data, FLIP, "load")
    assert torch.equal(targets, masks.flip(-1))
    assert torch.equal(images[:, 0].long(), targets)
