"""A kind of field: what its samples are, and how they become values."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from tensorprep.errors import UsageError
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.geometry.view import View
from tensorprep.tasks.core.samples import Samples

if TYPE_CHECKING:
    from PIL.Image import Image

    from tensorprep.storage.batch import Values


@dataclass(frozen=True)
class Codec(ABC):
    """One subclass for each kind of field. Importing it imports no torch."""

    name: ClassVar[str]  # a scan's `modality`; stores hold it
    description: ClassVar[str]  # follows "Read as"
    default_steps: ClassVar[tuple[str, ...]]
    model_step: ClassVar[str] = "embed"  # the kind of step that --model is for
    version: ClassVar[int] = 1  # raise it whenever a sample would give other values
    is_slow: ClassVar[bool] = False
    hashes_samples: ClassVar[bool] = True  # whether `sample_keys` gives its rows' keys
    is_row_wise: ClassVar[bool] = False  # it has `decode_row` in place of `decode`
    has_copies: ClassVar[bool] = True  # equal samples are copies of one, and no coincidence
    is_photo: ClassVar[bool] = False  # masks and boxes are laid on it, and tables may list it
    can_be_cut: ClassVar[bool] = False  # an amendment may name a part of a sample, in seconds
    follows_samples: ClassVar[bool] = False  # `decode_on` gets the sample that it follows
    # The settings of `load` that it takes, with their defaults. They join its schema.
    options: ClassVar[dict[str, Any]] = {}

    schema: dict[str, Any]  # the scan's
    dialect: dict[str, Any]  # how a table is written
    profiles: bool
    words: dict[float, str] = field(default_factory=dict)
    typical_bytes: int = 0
    is_finished: bool = False  # its values have been through their steps already
    # Old releases stripped texts and did not turn PIL images. `transform` follows the version.
    is_from_old_release: bool = False

    @property
    def usual_steps(self) -> tuple[str, ...]:
        return self.default_steps[: 1 if self.is_finished else None]

    @property
    def settings(self) -> dict[str, Any] | None:
        """The codec's part of the load step's key."""
        return self.schema

    @property
    @abstractmethod
    def form(self) -> Form:
        """The dtype and shape of a decoded row, before any resizing."""

    @abstractmethod
    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        """Return what a user gives to `transform` as the samples that a scan would read."""

    def decode(self, samples: Samples) -> Values:
        """Return the values of a batch of samples, unless the codec `is_row_wise`."""
        raise NotImplementedError

    def decode_row(self, sample: Any, view: View | None, notice: Callable[[str], None]) -> Any:
        """Return one sample's array, or a dict of its outputs. It may raise `Reject`.

        An annotation follows the `view` of its image. `notice` is as in `RowInfo`, for this row.
        """
        raise NotImplementedError

    def decode_on(self, sample: Any, leader: Any) -> Any:
        """Return an annotation's array, laid on the sample that it follows, or raise `Reject`."""
        raise NotImplementedError

    def picture(self, sample: Any, name: str, min_side: int) -> tuple[Image, tuple[int, int]]:
        """Return one image, perhaps reduced, and its full size. Images have this for `decode`."""
        raise NotImplementedError


def require_batch(given: Any) -> None:
    from PIL.Image import Image

    if isinstance(given, str | bytes | os.PathLike | Image):
        raise UsageError("transform() takes a batch. Put a single sample in a list.")
