"""Probes: what each step gave for a made-up input, and under which libraries it still does."""

import re
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Any, TypeAlias

import numpy as np

from tensorprep.errors import DamageError, some
from tensorprep.storage.backend.files import Place, Stamp, listing
from tensorprep.storage.backend.libraries import installed_version
from tensorprep.storage.format.records import read_json, write_json

Libraries: TypeAlias = dict[str, str]

STRAYS = 0.002  # rounding flips the sign of a few gradients, or the last bit of a few pixels
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.json")
# All that built-in steps compute with: each distribution, and its module.
_LIBRARIES = {"pillow": "PIL"} | {
    name: name.replace("-", "_")
    for name in (
        "tensorprep", "torch", "torchvision", "numpy", "scipy", "timm", "transformers",
        "tokenizers", "sentencepiece", "sentence-transformers", "onnxruntime", "soundfile", "soxr",
        "av", "pillow-heif", "tifffile", "imagecodecs", "rensa", "regex", "jinja2", "nibabel",
        "pydicom",
    )
}  # fmt: skip


def library_versions() -> Libraries:
    """Return the installed version of each library that built-in steps compute with.

    One that this process imported before an upgrade shows both versions.
    """
    found = {}
    for name, module in _LIBRARIES.items():
        with suppress(metadata.PackageNotFoundError):
            installed = installed_version(name)
            imported = str(getattr(sys.modules.get(module), "__dict__", {}).get("__version__", ""))
            versions = (version.partition("+")[0] for version in (installed, imported) if version)
            found[name] = "/".join(dict.fromkeys(versions))
    return found


@dataclass(frozen=True)
class Reading:
    """A step's output for a specimen, cut down to what a comparison needs."""

    exact: str  # a hash of its shapes, texts and whole numbers
    numbers: list[list[float]]  # some of the values of each other tensor
    are_pixels: list[bool]
    processor: str | None  # if they were computed in full precision on a CPU

    def agrees_with(self, other: "Reading") -> bool:
        """Whether the two readings differ by no more than rounding."""
        if self.exact != other.exact:
            return False
        share = 1e-3 if self.processor and self.processor == other.processor else 3e-2
        for old, new, is_pixels in zip(self.numbers, other.numbers, self.are_pixels, strict=True):
            margin = 1 if is_pixels else share * np.abs(old).max(initial=0) + 1e-7
            if np.count_nonzero(np.abs(np.subtract(old, new)) > margin) > STRAYS * len(old):
                return False
        return True


@dataclass(frozen=True)
class Probe:
    """Records under which library versions a step gives its stored rows.

    The probe of a step of the user's has no specimen and no reading.
    """

    agreeing: list[Libraries] = field(default_factory=list)
    differing: list[Libraries] = field(default_factory=list)
    is_outdated: bool = False  # no run may use the stored rows again
    specimen: dict[str, Any] | None = None  # how to make the input
    reading: Reading | None = None

    def rules_out(self, libraries: Libraries) -> bool:
        """Whether a run with those libraries needs the step's next generation."""
        return self.is_outdated or libraries in self.differing

    def changes(self, libraries: Libraries) -> str:
        """Describe how those libraries' versions differ from the ones that made the rows."""
        old = self.agreeing[0] if self.agreeing else {}
        changed = (name for name in old | libraries if old.get(name) != libraries.get(name))
        return some(f"{n} {old.get(n, 'none')} -> {libraries.get(n, 'none')}" for n in changed)


class ProbeFiles:
    """A store's probes, by step key. If two writers race, a comparison is made again."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder

    def path(self, step_key: str) -> Place:
        return self.folder / f"{step_key}.json"

    def get(self, step_key: str) -> Probe | None:
        """Return a step's probe.

        A damaged one counts as missing, so the rows are examined again.
        """
        with suppress(DamageError):
            if stored := read_json(self.path(step_key)):
                reading = stored.pop("reading")
                return Probe(**stored, reading=reading and Reading(**reading))
        return None

    def put(self, step_key: str, probe: Probe) -> None:
        write_json(self.path(step_key), asdict(probe))

    def stamps(self) -> dict[str, Stamp]:
        found = listing(self.folder, _FILE_NAME)
        return {name.removesuffix(".json"): seen for name, seen in found.items()}
