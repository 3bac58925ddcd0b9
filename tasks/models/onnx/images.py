"""Image models, in fp32 or quantised to int8."""

import logging
import tempfile
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorprep.storage.keys import Array, digest
from tensorprep.storage.tensors import Dense, to_tensor
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.models.onnx.graph import (
    ExportError,
    Graph,
    cached_export,
    exporting,
    require_agreement,
    traced,
)

_LEAST_INT8_COSINE = 0.9
_INT8_STEPS = 127
_IMAGES_CHECKED = 8
_CALIBRATION_BATCH = 4
_POOLING = ("GlobalAveragePool", "ReduceMean", "Flatten", "Reshape")


def exported(card: Card, images: Dense) -> Graph:
    """Return the model's export for images of this shape. A new export is checked on them."""
    return cached_export([card.digest, images.shape[1:]], lambda: _export(card, images))


def quantised(card: Card, images: list[Array]) -> Graph:
    """Quantise a model to int8, with ranges that are calibrated on these images.

    A layer's range is the mean over small batches, so that one outlier costs no precision.
    """
    images = sorted(images, key=lambda image: digest("", image))  # however they came
    batches = [
        np.stack(images[at : at + _CALIBRATION_BATCH])
        for at in range(0, len(images), _CALIBRATION_BATCH)
    ]
    exact = exported(card, batches[0])
    from onnxruntime import quantization

    feed: Iterator[Any] = ({"images": np.ascontiguousarray(batch)} for batch in batches)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(_with_rounded_kernels(exact.content))
        logging.root.addFilter(quiet := lambda record: "onnxruntime" not in record.pathname)
        try:
            quantization.quantize_static(
                source,
                target,
                SimpleNamespace(get_next=lambda: next(feed, None)),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_exclude=_last_pooling(exact),
                extra_options={"CalibMovingAverage": True},
            )
        finally:
            logging.root.removeFilter(quiet)
        graph = Graph(target.read_bytes(), full_range=True)
    probe = np.stack(images[:_IMAGES_CHECKED])
    rough, true = (v / np.linalg.norm(v, axis=1)[:, None] for v in (graph(probe), exact(probe)))
    cosine = (rough * true).sum(1).mean()
    if not cosine >= _LEAST_INT8_COSINE:
        raise ExportError(
            f"its int8 embeddings have a cosine of only {cosine:.2f} with the true ones"
        )
    return graph


def _with_rounded_kernels(content: bytes) -> bytes:
    """Round each convolution's weights to int8's steps, so that each kernel keeps its sum.

    Neighbouring pixels are alike, so the errors within a kernel then cancel out. Rounding each
    weight to its nearest step, as ONNX Runtime does, loses more than all else in int8 together.
    """
    import onnx

    model = onnx.load_from_string(content)
    names = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for stored in (tensor for tensor in model.graph.initializer if tensor.name in names):
        weights = onnx.numpy_helper.to_array(stored)
        kernels = weights.reshape(*weights.shape[:2], -1)
        step = np.abs(kernels).max((1, 2), keepdims=True).clip(min=1e-30) / _INT8_STEPS
        whole, rest = np.divmod(kernels / step, 1)
        whole += (-rest).argsort(2).argsort(2) < rest.sum(2, keepdims=True).round()
        rounded = (whole.clip(-_INT8_STEPS, _INT8_STEPS) * step).reshape(weights.shape)
        stored.CopyFrom(onnx.numpy_helper.from_array(rounded, stored.name))
    return bytes(model.SerializeToString())


def _last_pooling(graph: Graph) -> list[str]:
    """Return the names of the final pooling nodes, which have to stay in fp32.

    In int8 they would cut each embedding off at the largest value seen in calibration.
    """
    import onnx

    nodes = reversed(onnx.load_from_string(graph.content).graph.node)
    return [node.name for node in takewhile(lambda node: node.op_type in _POOLING, nodes)]


def _export(card: Card, given: Dense) -> Graph:
    import torch

    from tensorprep.tasks.models.loading import build_model

    model, images = build_model(card), to_tensor(given)
    # One more row than it is traced with, to catch a batch size that became a constant.
    probe = torch.cat([images[:2], images[:1].flip(-1)])
    with exporting():
        graph = Graph(traced(model, probe[:-1], "images", {0: "rows"}))
        require_agreement(graph(probe), model(probe))
    return graph
