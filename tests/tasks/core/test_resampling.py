import numpy as np
import pytest
import torch
from PIL import Image

from tensorprep.storage.tensors import standardise
from tensorprep.tasks.core.geometry import resize
from tensorprep.tasks.core.runtime.machine import processor


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_numpy_resizes_to_the_bytes_that_torch_gives(monkeypatch, mode):
    generator = np.random.default_rng(0)
    for _ in range(150):
        sides = np.exp(generator.uniform(0, 6.5, 4)).astype(int).tolist()
        picture = Image.fromarray(generator.integers(0, 256, (*sides[:2], 3), np.uint8))
        crop, squash = generator.choice([1, 0.875, 0.95]), generator.random() < 0.3
        way = resize.Resize(sides[2] % 100 + 1, sides[3] % 100 + 1, crop, squash, mode)
        expected = way.picture(picture, picture.size)
        with monkeypatch.context() as patch:
            patch.setattr(resize, "has_torch", lambda: False)
            assert np.array_equal(way.picture(picture, picture.size), expected), (way, sides)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16", "float32", "float64"])
def test_arrays_are_standardised_to_the_bits_of_tensors(dtype):
    values = (np.random.default_rng(0).random((5, 3, 4, 4)) * 255).astype(dtype)
    mean, std = np.random.default_rng(1).random((2, 3, 1, 1))
    expected = standardise(torch.tensor(values), mean, std)
    assert torch.equal(torch.tensor(standardise(values, mean, std)), expected)


def test_the_processor_has_the_name_that_stores_know_it_by():
    assert processor().split()[1][:3] == torch.backends.cpu.get_cpu_capability()[:3]
