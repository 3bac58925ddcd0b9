"""Describe any `.pt` file without reading its tensors or running its code."""

import math
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from tensorprep.errors import TensorprepError, UsageError, explained
from tensorprep.storage.backend.files import uncompressed
from tensorprep.storage.format import ptfile

_MAX_ITEMS = 2000
_MAX_DEPTH = 32
_MAX_VALUES = 100_000  # a small pickle can refer to the same parts without end


def inspect_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Name a .pt file.")
    with explained(f"read {path}"), path.open("rb") as raw:
        try:
            outline = ptfile.outline(uncompressed(raw))
        except ptfile.NotATorchFileError as error:
            raise TensorprepError(f"Cannot inspect {path}: {error}.") from None
    tree = _Describer().describe(outline.tree, 0)
    metadata = tree.pop("metadata", None) if isinstance(tree, dict) else None
    return {
        "path": str(path),
        "bytes": path.stat().st_size,
        "content": tree,
        "metadata": metadata,
        "needs_code": sorted(outline.foreign),
    }


class _Describer:
    def __init__(self) -> None:
        self._values_left = _MAX_VALUES

    def describe(self, value: Any, depth: int) -> Any:
        """Return a description of `value` that holds only JSON's types."""
        self._values_left -= 1
        if depth > _MAX_DEPTH or self._values_left < 0:
            return "..."
        if isinstance(value, ptfile.TensorInfo):
            return {"dtype": value.dtype, "shape": list(value.shape), "device": value.device}
        if isinstance(value, Mapping):
            items = islice(value.items(), _MAX_ITEMS)
            described = {str(key): self.describe(item, depth + 1) for key, item in items}
            return described | dict.fromkeys(_rest(len(value)), "...")
        if isinstance(value, list | tuple):
            return [self.describe(item, depth + 1) for item in value[:_MAX_ITEMS]] + _rest(
                len(value)
            )
        if isinstance(value, ptfile.Opaque):
            state = self.describe(value.state, depth + 1) if isinstance(value.state, dict) else None
            return {f"<{value.origin}>": state} if state else f"<{value.origin}>"
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        return f"<{getattr(value, 'origin', type(value).__name__)}>"


def _rest(length: int) -> list[str]:
    return [f"{length - _MAX_ITEMS:,} more"] if length > _MAX_ITEMS else []
