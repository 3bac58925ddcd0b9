"""The optional libraries that decode sound, video and volumes."""

from importlib import import_module
from typing import Any

from tensorprep.errors import missing_extra

_EXTRAS = {"audio": ("soundfile", "soxr"), "video": ("av",), "volumes": ("nibabel", "pydicom")}


def library(name: str, purpose: str) -> Any:
    """Import an optional library, or fail with the name of the extra that installs it."""
    try:
        return import_module(name)
    except ImportError:
        extra = next(extra for extra, packages in _EXTRAS.items() if name in packages)
        raise missing_extra(purpose, " ".join(_EXTRAS[extra]), extra) from None


def volume_library(name: str) -> Any:
    """Import nibabel or pydicom. Reading DICOM needs both, since nibabel orients every volume."""
    library("nibabel", "Reading volumes")
    return library(name, "Reading volumes")
