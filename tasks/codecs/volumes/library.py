"""The optional libraries that read volumes."""

from importlib import import_module
from typing import Any

from tensorprep.errors import missing_extra


def library(name: str) -> Any:
    """Import nibabel or pydicom, or fail with the name of the extra that installs both."""
    try:
        import_module("nibabel")  # it also orients what pydicom has read
        return import_module(name)
    except ImportError:
        raise missing_extra("Reading volumes", "nibabel pydicom", "volumes") from None
