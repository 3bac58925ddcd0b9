"""What a look at a source gives, whatever its kind."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorprep.storage.keys import Array, Keys, Positions, as_keys, content_key, row_keys

Modality: TypeAlias = Literal["images", "arrays", "table", "text"]
Samples: TypeAlias = list[bytes] | list[str] | Array
Rejection: TypeAlias = tuple[str, str]  # a row's id, and the reason


@dataclass
class Scan:
    modality: Modality
    ids: list[str]
    keys: Keys
    read: Callable[[Positions], Samples]
    labels: Array | None = None
    classes: list[str] = field(default_factory=list)
    splits: NDArray[np.uint8] | None = None  # if the source has its own
    groups: Keys | None = None  # what to split by, if not the content
    schema: dict[str, Any] = field(default_factory=dict)  # part of the load step's key
    ids_are_positions: bool = False
    rejected: list[Rejection] = field(default_factory=list)
    ignored: int = 0
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def sample_keys(samples: Samples) -> Keys:
    if isinstance(samples, np.ndarray):
        return row_keys(samples, [samples.dtype.name, samples.shape[1:]])
    return as_keys(content_key(s.encode() if isinstance(s, str) else s) for s in samples)
