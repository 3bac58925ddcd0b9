from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

import tensorprep as tp
from tests.helpers import command, counts, planned, refused, said, write_lines, write_photo
from tests.media import made

VALUES = np.random.default_rng(0).choice([0, 1, 2, 255], (5, 6)).repeat(8, 0).repeat(8, 1)
COLOURS = np.zeros((256, 3), np.uint8)
COLOURS[[1, 2, 255]] = (128, 0, 0), (0, 128, 0), (224, 224, 192)


def pipeline(image=None, mask=None, steps=None, upright=False, **settings):
    source = {"path": "set", "fields": {"image": "images/*", "mask": mask or "masks/*"}}
    source["upright"] = upright
    own = {"image": {"use": "load", **(image or {})}, "mask": {"use": "load"}} | (steps or {})
    return tp.Pipeline(source=source, steps=own, split={"train": 1}, max_rejected=0.9, **settings)


def write_pair(name, mask, **options):
    write_photo(f"set/images/{name}.png", len(name))
    mask = Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask
    mask.save(made(f"set/masks/{name}.png"), **options)


def with_palette(values=VALUES):
    (image := Image.fromarray(values.astype("u1"))).putpalette(COLOURS.tobytes())
    return image


def write_telling_pair(name, values=VALUES, turn=1):
    """Each pixel of the image shows its mask's value."""
    (exif := Image.Exif())[0x0112] = turn
    image = Image.fromarray(values.astype("u1"))
    image.convert("RGB").save(made(f"set/images/{name}.png"), exif=exif)
    image.save(made(f"set/masks/{name}.png"))


def test_values_are_kept(run):
    write_pair("grey", VALUES.astype("u1"))
    write_pair("grey_as_rgb", np.dstack([VALUES] * 3).astype("u1"))
    write_pair("palette", with_palette(), transparency=0)
    write_pair("palette_of_2_bits", with_palette(VALUES % 4), bits=2)
    write_pair("two_values", VALUES > 1)
    data = run(pipeline())
    assert data["mask"].dtype == torch.uint8
    for mask, values in zip(data["mask"], [*[VALUES] * 3, VALUES % 4, VALUES > 1], strict=True):
        assert np.array_equal(mask, values)

    write_pair("wide", (VALUES * 257).astype("u2"))
    write_photo("set/images/z.png", 0)
    np.save("set/masks/z.npy", VALUES - 1)
    masks = (data := run(pipeline()))["mask"]
    assert data.summary["rejected"] == []
    assert masks.dtype == torch.int32
    assert np.array_equal(masks[[0, 5, 6]], [VALUES, VALUES * 257, VALUES - 1])


def test_colours(run):
    write_pair("a", COLOURS[VALUES])
    write_pair("b", COLOURS[VALUES % 2])
    write_pair("c", with_palette())
    data = run(pipeline())
    assert "#000000 is 0, #008000 is 1, #800000 is 2, #e0e0c0 is 3" in said(data.summary)
    assert np.array_equal(data["mask"][[0, 2]], [np.array([0, 2, 1, 3])[VALUES.clip(max=3)]] * 2)

    table = {"#000000": 0, "800000": 1, "#008000": 2, "#E0E0C0": 255}
    assert np.array_equal(
        run(pipeline(mask={"files": "masks/*", "colours": table}))["mask"][0], VALUES
    )
    few = run(
        pipeline(mask={"files": "masks/*", "colours": [[0, 0, 0], "#800000"]}), foreseen=False
    )
    assert (few.ids, np.array_equal(few["mask"][0], VALUES % 2)) == (["images/b.png"], True)
    assert "is none of the field's `colours:`" in few.summary["rejected"][0]["reason"]
    with refused("for a colour"):
        pipeline(mask={"files": "masks/*", "colours": ["red"]})


def test_bad_masks_are_rejected_with_the_reason(run):
    for name in ("a", "b", "cut"):
        write_pair(name, with_palette())
    write_pair("coloured", COLOURS[VALUES])
    write_pair("small", VALUES[:20].astype("u1"))
    Path("set/masks/cut.png").write_bytes(Path("set/masks/a.png").read_bytes()[:-40])
    reasons = [row["reason"] for row in run(pipeline(), foreseen=False).summary["rejected"]]
    assert (
        reasons[0]
        == "in its mask, the file is in colour, unlike the others; give the field `colours:`"
    )
    assert reasons[1].startswith("its mask, masks/cut.png, is rejected: the file cannot be decoded")
    assert reasons[2] == "in its mask, the file has 48 x 20 pixels, but the image has 48 x 40"


@pytest.mark.parametrize(
    "image",
    [
        {},
        {"size": 30},
        {"size": [21, 50], "crop": 0.8},
        {"size": 24, "squash": True},
        {"size": 32, "buckets": 8},
    ],
    ids=str,
)
def test_a_mask_follows_its_images_turn_resize_and_crop(run, image):
    for turn in range(1, 9):
        write_telling_pair(f"turn{turn}", turn=turn)
    write_telling_pair("strip", np.tile(VALUES[:16], 9))
    write_telling_pair("upright", turn=6)
    ImageOps.exif_transpose(Image.open("set/images/upright.png")).convert("L").save(
        "set/masks/upright.png"
    )
    data = run(pipeline(image and image | {"filter": "nearest"}))
    assert len(data) == 10
    for name, pixels, mask in zip(data.ids, data["image"], data["mask"], strict=True):
        # Where a centre falls exactly between two pixels, either is right.
        assert (pixels[0] != mask).float().mean() < (0.08 if image else 1e-9), name


def test_what_an_edit_computes(run):
    for turn in (1, 2, 3):
        write_telling_pair(str(turn), turn=turn)
    run(pipeline({"size": 16}))
    Image.fromarray((VALUES % 2).astype("u1")).save("set/masks/1.png")
    assert counts(run(pipeline({"size": 16}))) == {"mask": 1}
    write_telling_pair("2", turn=4)
    assert counts(run(pipeline({"size": 16}))) == {"image": 1, "mask": 1}
    data = run(pipeline({"size": 8}))
    assert counts(data) == {"image": 3, "mask": 3}
    new = data.transform([{"image": "set/images/3.png", "mask": VALUES}], "mask")
    assert torch.equal(new[0], data["mask"][2])


def test_one_draw_moves_both(run):
    for n in range(4):
        write_telling_pair(str(n), np.roll(VALUES, 3 * n))
    transforms = ["RandomHorizontalFlip", {"RandomRotation": 30}, {"RandomCrop": 24}]
    transforms.append({"RandomInvert": 1})  # which leaves masks alone
    augment = {"input": ["image", "mask"], "transforms": transforms, "eval": {"CenterCrop": 24}}
    steps = {"augment": augment | {"epochs": 2}, "normalise": {"input": "augment.image"}}
    data = run(pipeline({"size": [40, 48]}, steps=steps))
    loader = data.loader("train", "augment.image", target="augment.mask", shuffle=False)
    (images, masks), (later, _) = *loader, *loader
    assert (images.shape, masks.shape, masks.dtype) == ((4, 3, 24, 24), (4, 24, 24), torch.int64)
    assert torch.equal(((1 - images[:, 0]) * 255).round().long(), masks)
    assert not torch.equal(images, later)
    mean, std = (data.stats()[name][:, None, None] for name in ("mean", "std"))
    torch.testing.assert_close(data["normalise"][:], ((images - mean) / std).float())
    with refused("moves the pixels of only one"):
        data.loader("train", "normalise", target="mask")


def test_mistakes(photos):
    write_telling_pair("a")
    for steps, message in [
        ({"mask": {"use": "load", "size": 8}}, "Set `size` on the image's load"),
        ({"small": {"use": "load", "size": 8}}, "Give it `follows: image`"),
        ({"mask": {"use": "load", "follows": "imag"}}, "Did you mean 'image'"),
        ({"augment": {"transforms": "RandomHorizontalFlip"}}, r"`input: \[image, mask\]`"),
        ({"normalise": {}}, "would scale the mask"),
    ]:
        with refused(message):
            tp.plan(pipeline(steps=steps))
    steps = {"mask": {"use": "load", "follows": "small"}, "small": {"use": "load", "size": 8}}
    assert "mask uint8[8, 8]" in said(tp.plan(pipeline(steps=steps)))
    assert "`fields:` as `mask`" in said(planned("set"))


@pytest.mark.parametrize(
    ("steps", "column", "message"),
    [
        (
            {"augment": {"input": "image", "transforms": v2.RandomVerticalFlip()}},
            "augment",
            "moves",
        ),
        (
            {"augment": {"input": ["image", "mask"], "transforms": "Identity"}},
            "augment.image",
            "moves",
        ),
        ({"tiles": {"input": "image", "size": 8}}, "tiles", "moves"),
        ({"middle": {"use": "load", "size": 16, "crop": 0.5}}, "middle", "another size or crop"),
        ({"large": {"use": "load", "size": 32}}, "large", None),
        ({"augment": {"input": "image", "transforms": v2.ColorJitter(0.5)}}, "augment", None),
    ],
)
def test_a_mask_that_would_not_fit_its_input_is_refused(steps, column, message):
    write_telling_pair("a")
    steps = steps | {"mask": {"use": "load", "follows": "image"}}
    for loaders in ({"column": column, "target": "mask"}, {"column": [column, "mask"]}):
        with refused(f"'mask' does not fit '{column}'.*{message}") if message else nullcontext():
            assert tp.plan(pipeline({"size": 16}, steps=steps, loaders=loaders))["rows"] == 1


def test_tables_and_memory(run):
    write_pair("a", with_palette())
    image, mask = Path("set/images/a.png"), Path("set/masks/a.png")
    write_lines("set/rows.csv", ["image,mask", "images/a.png,masks/a.png"])
    pd.DataFrame([{"image": image.read_bytes(), "mask": mask.read_bytes()}]).to_parquet("a.parquet")
    rows = [{"image": Image.open(image), "mask": Image.open(mask)}]
    for source in ({"path": "set/rows.csv"}, {"path": "a.parquet"}, {"data": rows}):
        steps = {"image": {"use": "load", "size": [20, 24]}, "mask": {"use": "load"}}
        data = run(tp.Pipeline(source=source | {"fields": ["image", "mask"]}, steps=steps))
        assert np.array_equal(data["mask"][0], VALUES[1::2, 1::2])


def test_the_usual_steps(run):
    write_pair("a", with_palette())
    data = run(pipeline().model_copy(update={"steps": None}))
    ((image,), (mask,)) = next(iter(data.loader()))
    assert (data.columns, image.shape, image.dtype) == (
        ["image", "mask"],
        (3, 40, 48),
        torch.float32,
    )
    assert command("export", "set", "out.pt")["target"] == "mask"
    assert (mask.dtype, np.array_equal(mask, VALUES)) == (torch.int64, True)
