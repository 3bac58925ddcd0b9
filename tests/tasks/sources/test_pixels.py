"""Image files that are more than 8 bits of sRGB."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, PngImagePlugin

import tensorprep as tp
from tests.helpers import computed, planned, refused, said, warned, write_photo

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
VALUES = np.random.default_rng(0).integers(0, 4096, (16, 16, 13), np.uint16)


@pytest.fixture
def read(run):
    Path("set").mkdir()

    def read(steps=None, **settings):
        steps = {"load": {"size": 16, "crop": 1}} | (steps or {})
        return run(tp.Pipeline(source={"path": "set"} | settings, steps=steps), foreseen=False)

    return read


def picture(data, row=0):
    return data["load"][row].permute(1, 2, 0).numpy()


def red_for_blue():
    """A profile whose effect is plain to see."""
    profile, (red, blue) = bytearray(SRGB), (SRGB.index(tag) for tag in (b"rXYZ", b"bXYZ"))
    profile[red : red + 4], profile[blue : blue + 4] = b"bXYZ", b"rXYZ"
    return bytes(profile)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_a_colour_profile_is_applied(read, suffix):
    path = f"set/a.{suffix}"
    Image.new("RGB", (16, 16), (200, 120, 40)).save(path, icc_profile=red_for_blue(), quality=100)
    data = read()
    np.testing.assert_allclose(picture(data)[8, 8], [40, 120, 200], atol=3)
    assert "Converted to sRGB" in said(data.summary)
    assert torch.equal(data.transform([path, Image.open(path)]), data["load"][[0, 0]])
    np.testing.assert_allclose(picture(read(profiles=False))[8, 8], [200, 120, 40], atol=3)


@pytest.mark.parametrize("profile", [SRGB, b"broken", SRGB[:200]], ids=["sRGB", "junk", "cut"])
def test_a_profile_that_says_nothing_changes_nothing(read, profile):
    original = np.asarray(Image.open(write_photo("set/a.png", 1, (16, 16), icc_profile=profile)))
    data = read()
    assert np.array_equal(picture(data), original)
    assert "sRGB" not in said(data.summary)


def test_a_profile_after_the_pixels_is_not_in_the_key_and_so_not_applied(read):
    Image.new("RGB", (16, 16), (200, 120, 40)).save(file := io.BytesIO(), "PNG")
    file.seek(-12, io.SEEK_END)  # the closing chunk
    PngImagePlugin.putchunk(file, b"iCCP", b"late\0\0" + zlib.compress(red_for_blue()))
    PngImagePlugin.putchunk(file, b"IEND", b"")
    Path("set/a.png").write_bytes(file.getvalue())
    data, plain = read(), read(profiles=False)
    assert data.version == plain.version
    assert picture(data)[8, 8].tolist() == [200, 120, 40]


def test_pictures_in_memory_are_transformed_as_they_were_stored(run):
    images = [Image.new("RGB", (side, side), (200, 120, 40)) for side in (16, 20)]
    for image in images:
        image.info["icc_profile"] = red_for_blue()
    data = run(tp.Pipeline(source={"data": images}, steps={"load": {"size": 16}}))
    assert picture(data)[8, 8].tolist() == [40, 120, 200]
    assert torch.equal(data.transform(images), data["load"][:])


def deep_png(path, values):
    def chunk(kind, content):
        PngImagePlugin.putchunk(file, kind, content)

    with open(path, "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        chunk(b"IHDR", struct.pack(">IIBB3x", 16, 16, 16, 2 * (values.ndim == 3)))
        chunk(b"IDAT", zlib.compress(b"".join(b"\0" + r.astype(">u2").tobytes() for r in values)))
        chunk(b"IEND", b"")


@pytest.mark.parametrize("values", [VALUES[..., 0], VALUES[..., :3]], ids=["grey", "colour"])
@pytest.mark.parametrize("write", [deep_png, tifffile.imwrite])
def test_twelve_bits_in_sixteen(read, write, values):
    write("set/a.img", values)
    with refused("only 12 bits"):
        planned("set")
    data = read(bits=12)
    assert np.abs(picture(data) - np.atleast_3d(values) * (255 / 4095)).max() <= 0.501
    assert not warned(data.summary)
    assert torch.equal(data.transform(["set/a.img"]), data["load"][:])
    with pytest.raises(tp.TensorprepError, match="outside 0 to 1023"):
        read(bits=10)
    write("set/a.img", values * 16)
    assert not warned(planned("set"))


@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_bands_that_are_no_colours(read, planar, compression):
    def write(values):
        values = values if planar == "contig" else np.moveaxis(values, -1, 0)
        options = {"photometric": "minisblack", "planarconfig": planar, "compression": compression}
        tifffile.imwrite("set/a.tif", values, **options)

    write(small := (VALUES >> 4).astype(np.uint8)[..., :3])
    assert np.array_equal(picture(read()), small)
    write(VALUES)
    assert np.array_equal(picture(read()), VALUES)
    chosen = picture(read(bands=[4, 3, 2], bits=12))
    assert np.abs(chosen - VALUES[..., [3, 2, 1]] * (255 / 4095)).max() <= 0.501
    write_photo("set/b.png", 1)
    assert "13 bands" in planned("set")["rejected"][0]["reason"]
    assert "too few" in planned({"path": "set", "bands": [14]})["rejected"][0]["reason"]


def test_a_fourth_band_that_is_called_alpha(read):
    values = np.full((16, 16, 4), (20, 50, 70, 25), np.uint8)
    tifffile.imwrite("set/a.tif", values, photometric="rgb", extrasamples=["unassalpha"])
    with refused(r"bands: \[1, 2, 3\]"):
        planned("set")
    assert np.array_equal(picture(read(bands=[1, 2, 3])), values[..., :3])
    assert np.array_equal(picture(read(type="arrays")), values)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_that_lacks_only_its_end_marker(read, options):
    for seed in range(8):
        noise = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)
        Image.fromarray(noise).save(file := io.BytesIO(), "JPEG", **options)
        for missing in (0, 1, 2, 40):
            Path(f"set/{seed}-{missing}.jpg").write_bytes(file.getvalue()[: -missing or None])
    data = read()
    assert [row["id"] for row in data.summary["rejected"]] == [f"{n}-40.jpg" for n in range(8)]
    rows = data["load"][:].view(8, 3, -1)
    assert (rows == rows[:, :1]).all()


def test_a_png_with_megabytes_of_metadata(read):
    (info := PngImagePlugin.PngInfo()).add_text("history", "edit " * 2**20, zip=True)
    write_photo("set/a.png", 1, pnginfo=info)
    assert computed(read()) == [1]


def oriented(path, turn, size):
    (exif := Image.Exif())[0x0112] = turn
    return Image.open(write_photo(path, int(Path(path).stem), size, exif=exif))


@pytest.mark.parametrize("turns", [[1, 3] * 10, [1, 6, 5, 8] * 5])
def test_a_pil_image_gives_what_its_file_gives_and_keeps_its_split(run, turns):
    def loads(source, **settings):
        return run(tp.Pipeline(source=source, steps={"load": settings}))

    images = [oriented(f"set/{n:02}.png", turn, (20, 16)) for n, turn in enumerate(turns)]
    plain = loads({"data": [Image.fromarray(np.asarray(image)) for image in images]})
    held = loads({"data": images}, **({"size": "native"} if 6 in turns else {}))
    for ours, theirs in zip(held["load"], loads("set", size="native")["load"], strict=True):
        assert torch.equal(ours, theirs)
    assert held.splits == plain.splits
    assert torch.equal(held.transform(images[1:2])[0], held["load"][1])
    assert computed(held) == [20 if 6 in turns else 10]


def test_a_mask_turns_with_its_pil_image(run):
    images = [oriented(f"{n}.png", turn, (20, 16)) for n, turn in enumerate([1, 6, 3])]
    rows = [{"image": image, "mask": np.asarray(image)[..., 0] // 128} for image in images]
    steps = {"image": {"use": "load"}, "mask": {"use": "load"}}
    data = run(tp.Pipeline(source={"data": rows, "fields": ["image", "mask"]}, steps=steps))
    for image, mask in zip(data["image"], data["mask"], strict=True):
        assert torch.equal(image[0] // 128, mask)
    assert data["mask"][1].shape == (20, 16)


def test_pil_images_of_twelve_bits(run):
    images = [Image.fromarray(VALUES[..., band]) for band in range(3)]
    with refused("bits: 12"):
        planned({"data": images})
    data = run(tp.Pipeline(source={"data": images, "bits": 12}, steps={"load": {}}))
    assert np.array_equal(data["load"][0][0], np.rint(VALUES[..., 0] / 4095 * 255))
    assert torch.equal(data.transform(images), data["load"][:])


def test_a_pngs_fourth_band_that_is_a_measurement(read):
    bands = (VALUES[..., :4] // 20).astype(np.uint8)
    Image.fromarray(bands).save("set/a.png")
    with refused("(?s)fourth band of 1 image.*bands: .1, 2, 3."):
        read()
    assert np.array_equal(picture(read(bands=[4, 2, 3])), bands[..., [3, 1, 2]])
    bands[..., 3] = np.arange(1, 254, 16)
    Image.fromarray(bands).save("set/a.png")
    assert picture(read())[:, 0].min() > 250


def test_a_pil_tiff_is_turned_once(run):
    image = oriented("set/1.tif", 6, (20, 16))
    held = run(tp.Pipeline(source={"data": [image]}, steps={"load": {}}))
    assert torch.equal(
        held["load"][0],
        run(tp.Pipeline(source="set", steps={"load": {"size": "native"}}))["load"][0],
    )
