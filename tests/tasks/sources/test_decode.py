import io
import json

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from tensorprep.tasks.codecs.images.decode import BadImageError, decode
from tensorprep.tasks.core.geometry.resize import Resize
from tests.helpers import write_photo


def pixels(path):
    return np.asarray(decode(path.read_bytes(), path.name, enough=10**6)[0]).astype(float)


def distance(left, right):
    assert left.shape == right.shape
    return np.abs(left - right).mean()


def test_pngsuite(real_data):
    paths = sorted((real_data / "formats/pngsuite/png").glob("*.png"))
    assert len(paths) == 161
    wrong = []
    for path in paths:
        found = pixels(path)
        rgba = np.array(json.loads((path.parent.parent / f"json/{path.stem}.json").read_text()))
        rgba = rgba.reshape(*found.shape[:2], 4) / (65535 if rgba.max() > 255 else 255)
        on_white = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        if np.abs(found - on_white).max() > 2:  # 16-bit colour and alpha are each rounded
            wrong.append(path.name)
    assert wrong == []


@pytest.mark.parametrize(
    ("pattern", "reference", "tolerance"),
    [
        # Each is encoded anew and shows its own digit; a wrong turn is over 40 away.
        ("exif-orientation/Landscape_?.jpg", "exif-orientation/Landscape_1.jpg", 5),
        ("exif-orientation/Portrait_?.jpg", "exif-orientation/Portrait_1.jpg", 3),
        ("webp/hopper*.webp", "reference/hopper.png", 10),
        ("tiff/hopper*.tif", "reference/hopper.png", 6),
        ("*/hopper.*", "reference/hopper.png", 8),
        ("jpeg/pil_sample_cmyk.jpg", "jpeg/pil_sample_rgb.jpg", 5),
        ("tiff/16bit.*.tif", "tiff/16bit.cropped.tif", 0),
    ],
)
def test_one_picture_in_many_forms(real_data, pattern, reference, tolerance):
    expected = np.asarray(Image.open(real_data / "formats" / reference)).astype(float)
    if expected.ndim == 2:
        expected = np.rint(expected / 257)[..., None].repeat(3, axis=2)
    distances = {
        p.name: distance(pixels(p), expected) for p in (real_data / "formats").glob(pattern)
    }
    assert max(distances.values()) <= tolerance, distances


@pytest.mark.slow
def test_every_other_sample_gives_its_first_frame_on_white(real_data):
    for folder in ("gif", "webp", "jpeg", "tiff", "reference"):
        for path in (real_data / "formats" / folder).iterdir():
            image = ImageOps.exif_transpose(Image.open(path))
            if image.mode.startswith("I;16"):
                expected = np.asarray(image)[..., None].repeat(3, axis=2) / 257
            else:
                rgba = (
                    np.asarray(
                        image.convert("RGB" if image.mode == "LAB" else "RGBA").convert("RGBA")
                    )
                    / 255
                )
                expected = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
            assert distance(pixels(path), expected) < 0.5, path


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
def test_each_format_is_read_by_content_and_turned_once(tmp_path, kind):
    pillow_heif.register_heif_opener()
    upright = Image.open(write_photo(tmp_path / "upright.png", 1, (96, 64)))
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = upright if kind in ("BMP", "GIF") else upright.transpose(Image.Transpose.ROTATE_90)
    stored.save(tmp_path / "misnamed.jpg", kind, exif=exif.tobytes())
    assert distance(pixels(tmp_path / "misnamed.jpg"), np.asarray(upright)) < 8


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
def test_a_cut_file_is_bad_even_if_the_process_told_pillow_otherwise(tmp_path, kind, monkeypatch):
    pillow_heif.register_heif_opener()
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    content = write_photo(tmp_path / "whole", 1, (200, 200), format=kind).read_bytes()
    with pytest.raises(BadImageError, match=kind):
        decode(content[: len(content) * 2 // 3], "cut", 224)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_floats_of_unknown_scale_are_refused():
    Image.fromarray(np.full((4, 4), 3.5, np.float32)).save(file := io.BytesIO(), "TIFF")
    with pytest.raises(BadImageError, match="scale is unknown"):
        decode(file.getvalue(), "depth", 224)


@pytest.mark.parametrize("size", [(200_000, 1), (1, 200_000), (1, 1)])
def test_a_thin_strip_is_not_scaled_whole(size):
    image = Image.new("RGB", size, (9, 99, 199))
    found = torch.tensor(Resize(224, 224, 0.95, False, "bicubic").picture(image, size))
    assert torch.equal(found, torch.tensor([9, 99, 199]).view(3, 1, 1).expand(3, 224, 224))
