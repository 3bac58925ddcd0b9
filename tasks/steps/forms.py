"""The dtype and shape that `load` will give, known before it runs."""

import math

import numpy as np

from tensorprep.tasks.sources.base.scan import Scan

_TYPICAL_TEXT_BYTES = 256


def loaded_form(scan: Scan) -> tuple[str, list[int]]:
    """Before any resizing."""
    if scan.modality == "images":
        return "uint8", [3, 0, 0]
    if scan.modality == "text":
        return "text", []
    if scan.modality == "table":
        return "float64", [len(scan.schema["columns"])]
    shape, layout = scan.schema["shape"], scan.schema["layout"]
    if layout == "hwc":
        shape = [shape[2], *shape[:2]]
    return scan.schema["dtype"], [1, *shape] if layout == "hw" or not shape else shape


def row_bytes(dtype: str, shape: list[int]) -> int:
    if dtype == "text":
        return _TYPICAL_TEXT_BYTES
    return math.prod(shape) * np.dtype(dtype.replace("bfloat", "float")).itemsize
