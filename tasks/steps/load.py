"""The load step: raw samples become tensors."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.tensors import Values, to_tensor
from tensorprep.tasks.models.processors import Processor, pack
from tensorprep.tasks.resize import Resize
from tensorprep.tasks.sources.base.scan import Samples
from tensorprep.tasks.sources.pictures.decode import BadImageError, decode
from tensorprep.tasks.steps.node import Node

_JPEG_HEADROOM = 3  # decoding at only twice the size needed moved embeddings to cosine 0.999
_FULL_SIZE = 2**16  # no JPEG has a longer side
_MAX_ASPECT = 100  # a processor scales a thin strip whole, which could take gigabytes
_building = threading.Lock()  # transformers imports lazily, which is not safe across threads


def load(
    node: Node, samples: Samples, ids: Callable[[], list[str]]
) -> tuple[Values, dict[int, str]]:
    """The good samples, and the position of each bad one with the reason."""
    if node.extras["modality"] == "images":
        return _load_images(node, cast(list[bytes], samples), ids())
    if isinstance(samples, list):
        return cast(list[str], samples), {}
    values, schema = to_tensor(samples), node.params["schema"]
    if schema.get("dtype") == "bfloat16":
        values = values.view(torch.bfloat16)
    if schema.get("layout") == "hwc":
        values = values.permute(0, 3, 1, 2)
    elif schema.get("layout") == "hw" or values.ndim == 1:
        values = values.unsqueeze(1)
    if "processor" in node.params:
        images = map(Image.fromarray, values.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy())
        return torch.stack([_process(node, *row) for row in zip(images, ids(), strict=True)]), {}
    return Resize.of(node.params).batch(values) if "size" in node.params else values, {}


def _load_images(
    node: Node, files: list[bytes], ids: Sequence[str]
) -> tuple[Values, dict[int, str]]:
    dtype = getattr(torch, node.extras["dtype"])
    images = torch.empty((len(files), *node.extras["shape"]), dtype=dtype)
    rejected: dict[int, str] = {}
    for position, (content, name) in enumerate(zip(files, ids, strict=True)):
        try:
            images[position - len(rejected)] = _load_image(node, content, name)
        except BadImageError as error:
            rejected[position] = str(error)
    return images[: len(files) - len(rejected)], rejected


def decoding(node: Node) -> dict[str, Any]:
    """The first release applied no profiles, and its versions transform new samples alike."""
    return {**node.params.get("schema", {}), "profiles": node.extras.get("profiles", False)}


def _load_image(node: Node, content: bytes, name: str) -> Tensor:
    settings = decoding(node)
    if "processor" not in node.params:
        resize = Resize.of(node.params)
        enough = _JPEG_HEADROOM * max(resize.before_crop)
        return resize.picture(*decode(content, name, enough, **settings))
    image = decode(content, name, _FULL_SIZE, **settings)[0]
    if max(image.size) > _MAX_ASPECT * min(image.size):
        raise BadImageError(f"one side is over {_MAX_ASPECT} times the other")
    return _process(node, image, name)


def _process(node: Node, image: Image.Image, name: str) -> Tensor:
    with _building:
        processor, shape = _processor(node), node.extras["shape"]
    try:
        outputs = processor(image)
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"The model's own processor fails on {name}: {str(error).rstrip('.')}. Exclude it."
        ) from error
    row = processor.picture(outputs) if "size" in node.params else pack(outputs)
    if list(row.shape) != shape:
        raise UsageError(
            f"The model's own processor gives {name} the shape {list(row.shape)}, but the rows of "
            f"a column need one shape, here {shape}. Set `size:` on '{node.name}'."
        )
    return row


@lru_cache(maxsize=4)
def _processor(node: Node) -> Processor:
    return Processor(node.params["processor"], node.params.get("size", 0))
