"""The metadata that every file has."""

from datetime import UTC, datetime
from functools import cache
from importlib import metadata as distributions
from typing import Any

_NO_STATISTICS = dict.fromkeys(("mean", "std", "min", "max"))


def file_metadata(shape: Any, dtype: Any) -> dict[str, Any]:
    return {
        "format": 1,  # that of `tp.save`, and of all that the first release can read
        "shape": shape,
        "dtype": dtype,
        **_NO_STATISTICS,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "libraries": _libraries(),
    }


@cache
def _libraries() -> dict[str, str]:
    names = ("tensorprep", "torch", "torchvision", "timm", "pillow", "numpy")
    return {name: distributions.version(name) for name in names}
