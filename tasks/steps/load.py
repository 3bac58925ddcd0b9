"""The load step: raw samples become tensors."""

from collections.abc import Callable, Sequence
from typing import cast

import torch

from tensorprep.storage.tensors import Values, to_tensor
from tensorprep.tasks.sources.scan import Samples
from tensorprep.tasks.steps.decode import BadImageError, decode
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.resize import Resize

_JPEG_HEADROOM = 3  # decoding at only twice the size needed moved embeddings to cosine 0.999


def load(
    node: Node, samples: Samples, ids: Callable[[], list[str]]
) -> tuple[Values, dict[int, str]]:
    """The good samples, and the position of each bad one with the reason."""
    if node.extras["modality"] == "images":
        return _load_images(cast(list[bytes], samples), ids(), Resize.of(node.params))
    if isinstance(samples, list):
        return cast(list[str], samples), {}
    values, schema = to_tensor(samples), node.params["schema"]
    if schema.get("dtype") == "bfloat16":
        values = values.view(torch.bfloat16)
    if schema.get("layout") == "hwc":
        values = values.permute(0, 3, 1, 2)
    elif schema.get("layout") == "hw" or values.ndim == 1:
        values = values.unsqueeze(1)
    return Resize.of(node.params).batch(values) if "size" in node.params else values, {}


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
