"""Run image models on the CPU in ONNX Runtime, in fp32 or quantised to int8."""

import io
import logging
import os
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tensorprep.errors import TensorprepError
from tensorprep.storage.backend.files import atomic_write, cache_folder
from tensorprep.storage.keys import KEY_BYTES, content_key, digest
from tensorprep.tasks.models.card import Card
from tensorprep.tasks.models.loading import build_model
from tensorprep.tasks.numerics import generator_lock

_MAX_ERROR = 1e-3  # of an embedding's length
_LEAST_INT8_COSINE = 0.9
_GRAPHS_KEPT = 4
_exports: dict[Path, "Graph | str"] = {}  # or why there is none
_lock = threading.Lock()


class ExportError(TensorprepError):
    pass


class Graph:
    """An ONNX model, with a session for each number of threads that it is asked to use."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __call__(self, images: Tensor) -> Tensor:
        threads = torch.get_num_threads()  # 1 in a thread of our pool
        with self._lock:
            if threads not in self._sessions:
                options = _runtime().SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, 3
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")
                self._sessions[threads] = _runtime().InferenceSession(
                    self.content, options, providers=["CPUExecutionProvider"]
                )
        inputs = {"images": images.contiguous().numpy()}
        return torch.from_numpy(self._sessions[threads].run(None, inputs)[0])


def is_installed() -> bool:
    return all(map(find_spec, ("onnx", "onnxruntime")))


def exported(card: Card, images: Tensor) -> Graph:
    """The model for images of this shape. It is checked on them when it is first exported."""
    with _lock:
        key = digest([card.digest, images.shape[1:], _runtime().__version__, torch.__version__])
        path = cache_folder() / "onnx" / f"{key}.bin"
        if path not in _exports:
            if len(_exports) >= _GRAPHS_KEPT:
                del _exports[next(iter(_exports))]
            try:
                _exports[path] = _cached(path) or _saved(path, _export(card, images))
            except ExportError as error:  # or each task would try again
                _exports[path] = str(error)
        if isinstance(found := _exports[path], str):
            raise ExportError(found)
        return found


def quantised(card: Card, batches: list[Tensor]) -> bytes:
    """With each layer's range measured on `batches`."""
    exact = exported(card, batches[0])
    from onnxruntime import quantization

    feed: Iterator[Any] = ({"images": batch.contiguous().numpy()} for batch in batches)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(exact.content)
        logging.root.addFilter(quiet := lambda record: "onnxruntime" not in record.pathname)
        try:
            quantization.quantize_static(
                source,
                target,
                SimpleNamespace(get_next=lambda: next(feed, None)),
                per_channel=True,
                reduce_range=True,  # without it, sums overflow on processors that lack VNNI
                activation_type=quantization.QuantType.QUInt8,
            )
        finally:
            logging.root.removeFilter(quiet)
        graph = Graph(target.read_bytes())
    cosine = torch.cosine_similarity(graph(batches[0]), exact(batches[0])).mean()
    if not cosine >= _LEAST_INT8_COSINE:
        raise ExportError(
            f"its int8 embeddings have a cosine of only {cosine:.2f} with the true ones"
        )
    return graph.content


def _cached(path: Path) -> Graph | None:
    with suppress(OSError):
        content = path.read_bytes()
        if content_key(content[KEY_BYTES:]) == content[:KEY_BYTES]:
            return Graph(content[KEY_BYTES:])
    return None


def _saved(path: Path, graph: Graph) -> Graph:
    with suppress(TensorprepError), atomic_write(path) as file:  # a cache may be read-only
        file.write(content_key(graph.content) + graph.content)
    return graph


def _export(card: Card, images: Tensor) -> Graph:
    model, file = build_model(card), io.BytesIO()
    # One more row than it is traced with, to catch a batch size that became a constant.
    probe = torch.cat([images[:2], images[:1].flip(-1)])
    try:
        with generator_lock, warnings.catch_warnings(action="ignore"), torch.no_grad():
            axes = {"images": {0: "rows"}}
            # The newer exporter takes ten times as long, which a short run never wins back.
            options: dict[str, Any] = {"input_names": ["images"], "dynamic_axes": axes, "f": file}
            torch.onnx.export(model, (probe[:-1].contiguous(),), dynamo=False, **options)
            expected, found = model(probe), (graph := Graph(file.getvalue()))(probe)
            error = ((found - expected).norm(dim=1) / expected.norm(dim=1)).max()
    except Exception as failure:  # tracing fails in as many ways as there are models
        raise ExportError(
            f"it cannot be exported ({str(failure).splitlines()[0][:200]})"
        ) from failure
    if not error <= _MAX_ERROR:
        raise ExportError(f"its export differs from it by {error:.1e}")
    return graph


def _runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its official builds report by default
    import onnxruntime

    module: ModuleType = onnxruntime
    return module
