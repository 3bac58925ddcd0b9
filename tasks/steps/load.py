"""The load step: raw samples become tensors."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from tensorprep.storage.tensors import Values
from tensorprep.tasks.sources.scan import Modality, Samples
from tensorprep.tasks.steps.decode import BadImageError, decode
from tensorprep.tasks.steps.resize import Resize

_JPEG_HEADROOM = 3  # decoding at only twice the size needed moved embeddings to cosine 0.999


def load(
    modality: Modality, params: dict[str, Any], samples: Samples, ids: Callable[[], list[str]]
) -> tuple[Values, dict[int, str]]:
    """The good samples, and the position of each bad one with the reason."""
    return _load_images(cast(list[bytes], samples), ids(), Resize.of(params))


def _load_images(
    files: list[bytes], ids: Sequence[str], resize: Resize
) -> tuple[Values, dict[int, str]]:
    images = torch.empty((len(files), 3, resize.height, resize.width), dtype=torch.uint8)
    rejected: dict[int, str] = {}
    for position, (content, name) in enumerate(zip(files, ids, strict=True)):
        try:
            picture = decode(content, name, enough=_JPEG_HEADROOM * max(resize.before_crop))
        except BadImageError as error:
            rejected[position] = str(error)
        else:
            images[position - len(rejected)] = resize.picture(*picture)
    return images[: len(files) - len(rejected)], rejected
