"""One colour is one class in all files, and a blur invents none."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

import tensorprep as tp
from tests.helpers import counts, refused, said, write_photo
from tests.media import made
from tests.tasks.sources.test_masks import pipeline

SIZE = 96, 80


def drawn(*colours, shift=0):
    """Overlapping discs on black."""
    mask = Image.new("L" if isinstance(colours[0], int) else "RGB", SIZE)
    for n, colour in enumerate(colours):
        ImageDraw.Draw(mask).circle((28 + 36 * n + shift, 40), 23, colour)
    return mask


def save(masks, suffix="png", **options):
    for n, mask in enumerate(masks):
        write_photo(f"set/images/{n}.png", n, SIZE)
        mask.save(made(f"set/masks/{n}.{suffix}"), **options)


def adaptive(mask):
    return mask.convert("RGB").convert("P", palette=Image.Palette.ADAPTIVE)


def smoothed(mask):
    return mask.resize((384, 320), Image.Resampling.NEAREST).resize(SIZE, Image.Resampling.LANCZOS)


@pytest.mark.parametrize(
    ("colours", "blur", "suffix", "values"),
    [
        ([255], None, "jpg", [255]),
        ([128, 255], None, "jpg", [128, 255]),
        ([(255, 0, 0), (0, 0, 255)], None, "jpg", [2, 1]),
        ([255], smoothed, "png", [255]),
        ([100, 200], lambda mask: mask.filter(ImageFilter.GaussianBlur(0.7)), "png", [100, 200]),
        ([(0, 128, 0), (128, 0, 0)], smoothed, "png", [1, 2]),
    ],
)
def test_a_blur_is_undone(run, colours, blur, suffix, values):
    masks = [drawn(*colours, shift=n) for n in range(3)]
    save(map(blur, masks) if blur else masks, suffix)
    data = run(pipeline())
    assert "has blurred 3 masks" in said(data.summary)
    for n, mask in enumerate(data["mask"]):
        assert mask.unique().tolist() == sorted([0, *values])
        assert (mask.numpy() != np.asarray(drawn(*values, shift=n))).mean() < 0.01
    new = data.transform([{"image": "set/images/0.png", "mask": f"set/masks/0.{suffix}"}], "mask")
    assert new[0].equal(data["mask"][0])


def test_only_a_blurred_mask_is_computed_again(run):
    save([drawn(255, shift=n) for n in range(3)])
    run(pipeline())
    save([smoothed(drawn(255))])
    data = run(pipeline())
    assert (counts(data), data["mask"][0].unique().tolist()) == ({"mask": 1}, [0, 255])


def test_thin_and_tiny_classes_are_no_blur(run):
    ImageDraw.Draw(mask := drawn(255)).circle((28, 40), 23, outline=128)
    for value in range(1, 9):
        mask.putpixel((70, 8 * value), value)
    save([mask])
    assert np.array_equal(run(pipeline())["mask"][0], mask)


@pytest.mark.parametrize(("blur", "suffix"), [(smoothed, "png"), (lambda mask: mask, "jpg")])
def test_a_blur_between_close_values_stops_the_run(blur, suffix):
    save([blur(drawn(1, 20))], suffix)
    with refused("blurred 1 mask"):
        tp.plan(pipeline())


def test_noise_that_may_be_a_class_needs_the_colours(run):
    save([drawn(255)], "webp")
    with refused('"colours": {"#000000": 0, "#ffffff": 255}'):
        tp.plan(pipeline())
    data = run(pipeline(mask={"files": "masks/*", "colours": ["#000000", "#ffffff"]}))
    assert np.array_equal(data["mask"][0], drawn(1))


def test_a_jpeg_takes_no_class_from_the_others(run):
    ImageDraw.Draw(lined := drawn(255)).line((80, 0, 80, 80), 128, 2)
    save([lined, drawn(255)])
    Path("set/masks/1.png").unlink()
    drawn(255).save("set/masks/1.jpg")
    assert np.array_equal(run(pipeline())["mask"][:], [lined, drawn(255)])


def test_a_blurred_class_that_fills_no_area_rejects_its_row(run):
    ImageDraw.Draw(lined := drawn(255)).line((80, 0, 80, 80), 128, 2)
    save([drawn(255), lined], "jpg")
    (row,) = run(pipeline(), foreseen=False).summary["rejected"]
    assert (row["id"], "near no class's" in row["reason"]) == ("images/1.png", True)


def test_a_few_thin_rings_may_be_classes_or_blur():
    mask = Image.new("L", SIZE)
    for n, value in enumerate((60, 120, 180, 240)):
        mask.paste(value, (10 + n, 10 + n, 60 - n, 60 - n))
    save([mask])
    with refused("(?s)take the nearest.*some are thin"):
        tp.plan(pipeline())


def test_palettes_of_random_colours_stop_the_run():
    masks = [drawn(1, 2) for _ in range(8)]
    for n, mask in enumerate(masks):
        mask.putpalette([0, 0, 0, 9 + n, 0, 0, 0, 9 + n, 0])
    save(masks)
    with refused("The numbers are the classes"):
        tp.plan(pipeline())


def test_palettes_of_each_files_own_colours(run):
    save([adaptive(drawn((255, 0, 0))), adaptive(drawn((0, 255, 0)))])
    data = run(pipeline())
    assert [mask[40, 28].item() for mask in data["mask"]] == [2, 1]
    assert "number their colours differently" in said(data.summary)


@pytest.mark.parametrize("shrunk", [adaptive, lambda mask: mask.convert("1")])
def test_a_grey_mask_that_was_saved_with_fewer_bits(run, shrunk):
    save([drawn(255), shrunk(drawn(255))])
    assert np.array_equal(run(pipeline())["mask"][:], [drawn(255)] * 2)


def test_whole_palettes_that_differ_stop_the_run(run):
    masks = [drawn(1), drawn(1)]
    masks[0].putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    masks[1].putpalette([0, 0, 0, 0, 0, 255, 9, 9, 9])
    save(masks)
    with refused('(?s)1 is #0000ff, #800000.*"#0000ff": 1, "#800000": 1'):
        tp.plan(pipeline())
