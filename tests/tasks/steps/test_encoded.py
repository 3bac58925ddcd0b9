"""Images that `load` keeps as files."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import tensorprep as tp
from tests.helpers import (
    artifacts,
    assert_same,
    cli,
    command,
    computed,
    gc,
    refused,
    verify,
    write_photo,
)


def native(encoded, source="photos", **steps):
    return tp.Pipeline(
        source=source, steps={"load": {"size": "native", "encoded": encoded}} | steps
    )


def stored_files():
    rows = (torch.load(path, weights_only=True)["data"] for path in artifacts("load"))
    return [
        file.numpy().tobytes()
        for data in rows
        for file in data["files"].split(data["offsets"].diff().tolist())
    ]


def size_of(store):
    return sum(path.stat().st_size for path in artifacts("load", store))


@pytest.fixture
def photos():
    for seed in range(9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = seed, "a secret name"
        size, options = (200 + 8 * seed, 150), {"progressive": seed % 2, "comment": "a secret"}
        path = write_photo(f"photos/{seed % 2}/{seed}.jpg", seed, size, exif=exif, **options)
        path.write_bytes(path.read_bytes() + b"a secret video")
    picture = Image.open(path)
    picture.convert("L").save("photos/0/grey.jpg")
    picture.convert("CMYK").save("photos/0/print.jpg")
    picture.rotate(9).save("photos/1/bitmap.bmp")
    picture.convert("RGBA").rotate(30).save("photos/1/clear.png")
    Path("photos/1/unended.jpg").write_bytes(Path("photos/0/grey.jpg").read_bytes()[:-2])


def test_every_step_and_reader_gets_the_same_pixels(run, photos):
    def corner(images):
        return torch.stack([image[:, :3, :3] for image in images])

    steps = {"normalise": {}, "augment": {"transforms": "RandomHorizontalFlip", "input": "load"}}
    steps |= {"corner": {"use": corner, "input": "load"}}
    steps["unkept"] = {"use": "load", "size": "native", "keep": False, "salt": "other"}
    steps["below"] = {"use": corner}
    pixels = run(native(False, **steps), store="pixels")
    steps["unkept"]["encoded"] = True
    files = run(native(True, **steps))
    for column in ("load", "normalise", "augment", "corner", "below"):
        torch.testing.assert_close(files[column][:], pixels[column][:], rtol=0, atol=0)
    assert (files["load"].shape, files["load"][:0]) == (pixels["load"].shape, [])
    batches = [[*data.loader("train", "load", pad=0, shuffle=False)] for data in (files, pixels)]
    torch.testing.assert_close(*batches)
    new = files.transform([Path("photos", name) for name in files.ids], "load")
    torch.testing.assert_close(new, pixels["load"][:])
    assert size_of(".tensorprep") < size_of("pixels") / 4
    assert computed(run(native(True, **steps))) == [0] * 6


def test_a_jpeg_stays_one_and_loses_its_metadata(run, photos):
    run(native(True))
    kinds = [Image.open(io.BytesIO(file)).format for file in stored_files()]
    assert (kinds.count("JPEG"), kinds.count("PNG")) == (11, 3)
    assert not any(b"secret" in file for file in stored_files())


def test_an_orientation_may_be_a_fraction(run):
    tags = b"Exif\0\0II*\0" + struct.pack("<IHHHIIIII", 8, 1, 274, 5, 1, 26, 0, 6, 1)
    write_photo("photos/a/0.jpg", 0, (48, 40), exif=tags)
    assert run(native(True))["load"][0].shape == (3, 48, 40)


def test_upkeep_leaves_the_images_encoded(run, photos):
    run(native(True))
    write_photo("photos/0/new.jpg", 99)
    Path("photos/0/0.jpg").unlink()
    before = run(native(True))["load"][:]
    gc()
    command("copy", "photos", "other")
    assert (len(stored_files()), verify()["ok"]) == (14, True)
    assert_same(tp.open("photos"), tp.open("photos", store="other"))
    torch.testing.assert_close(tp.open("photos")["load"][:], before)


@pytest.mark.parametrize("encoded", [False, True])
def test_a_plan_says_what_each_way_costs(run, encoded):
    Path("photos/a").mkdir(parents=True)
    for seed in range(6):
        grain = np.random.default_rng(seed).integers(0, 256, (300, 400, 3), np.uint8)
        Image.fromarray(grain).save(f"photos/a/{seed}.jpg")
    disk = tp.plan(native(encoded))["disk"]
    run(native(encoded))
    told = disk["images"]["load"]["encoded" if encoded else "pixels"]
    assert [told, disk["needed"]] == pytest.approx([size_of(".tensorprep")] * 2, rel=0.05)


def test_a_plan_counts_augmented_copies_and_prints_both_ways(photos):
    copies = {"augment": {"transforms": "RandomHorizontalFlip", "epochs": 3}}
    disk = tp.plan(native(True, **copies))["disk"]
    assert 2 < disk["needed"] / disk["images"]["load"]["pixels"] < 3.3
    Path("p.yaml").write_text("source: photos\nsteps: {load: {size: native}}")
    assert "as pixels, or" in cli("plan", "p.yaml").stdout


@pytest.mark.slow
def test_real_photos_with_profiles_take_what_their_files_do(run, real_data):
    originals = sorted(real_data.glob("flowers/daisy/*.jpg"))
    source = str(originals[0].parent)
    files, pixels = (run(native(way, source), store=str(way)) for way in (True, False))
    assert all(map(torch.equal, files["load"], pixels["load"]))
    assert size_of("True") < 1.02 * sum(path.stat().st_size for path in originals)


def test_resized_images_are_not_encoded(photos):
    with refused("`encoded` of the step 'load' is for image files with `size: native`"):
        tp.plan(tp.Pipeline(source="photos", steps={"load": {"size": 32, "encoded": True}}))
