"""Stores hold these keys and version ids, so no change to the code may move them."""

import pytest

from tensorprep.storage.keys import digest
from tests.sources import SOURCES, loading, write_source

# A version's id covers its rows' ids, keys, labels and splits, and the keys of its steps.
PINNED = {
    "images": ("2b81ae0e376b", "c26e8e1800cc"),
    "listed_images": ("82b1bcd930d3", "c26e8e1800cc"),
    "shards": ("56637d9b7e07", "c26e8e1800cc"),
    "sounds": ("590c44abd5be", "e5b67b33b668"),
    "videos": ("3fc8cc491339", "36581a470bce"),
    "volumes": ("da2f0fe6e1d3", "0ed6860c80a8"),
    "series": ("e6a4b107d42b", "0ed6860c80a8"),
    "documents": ("d7d928000dcf", "918bfc4ff45a"),
    "lines": ("2f5fd5f5eeef", "918bfc4ff45a"),
    "arrays": ("aa124e7da0e8", "a3b54ae2a379"),
    "array_files": ("cf1eea922226", "79c73f3eced5"),
    "features": ("cbcab2cb39c4", "c8745e1bc5a0"),
    "texts": ("59845101fa3c", "918bfc4ff45a"),
    "conversations": ("43d0041403ec", "9d02ac724b43"),
    "named_images": ("732e4815c575", "c26e8e1800cc"),
    "embedded_images": ("65b06f827b29", "c26e8e1800cc"),
    "parts_of_sounds": ("3bd4d37e1585", "645b17c8cf19"),
    "paired_files": ("f41281238d12", "39c93151c785"),
    "coco": ("c2039a74b909", "f30c388fb92a"),
    "yolo": ("d1c086b6b7df", "552a0c3da51a"),
    "voc": ("299f79dac9c7", "552a0c3da51a"),
    "labelme": ("db92dccfd692", "552a0c3da51a"),
    "cvat": ("7ca50bfae443", "552a0c3da51a"),
    "librispeech": ("e3d7549905ff", "645b17c8cf19"),
    "cifar": ("82404fee6b8e", "f589356df7e3"),
    "export": ("cf38589db9d2", "a3b54ae2a379"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_kind_of_source_keeps_its_version_and_its_steps_keys(run, name):
    data = run(loading(write_source(name, "set")))
    keys = [step.key for step in data._run.steps.values()]
    assert (len(data), data.version, digest(keys)[:12]) == (12, *PINNED[name])
