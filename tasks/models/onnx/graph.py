"""Export a model to ONNX once, check it against torch, cache it and run it."""

from __future__ import annotations

import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorprep.errors import TensorprepError
from tensorprep.storage.backend.files import atomic_write, cache_folder
from tensorprep.storage.backend.libraries import installed_version
from tensorprep.storage.keys import KEY_BYTES, Array, content_key, digest
from tensorprep.storage.tensors import Dense, to_array, to_tensor
from tensorprep.tasks.core.runtime.machine import cpu_flags
from tensorprep.tasks.core.runtime.numerics import generator_lock
from tensorprep.tasks.core.runtime.threads import cores_at_hand

if TYPE_CHECKING:
    from torch import Tensor, nn

_VNNI = {"avx512_vnni", "avx_vnni"}


class Graph:
    """An ONNX model with one input, whose first axis is the rows.

    With `full_range`, its int8 weights use all 8 bits.
    """

    def __init__(self, content: bytes, *, full_range: bool = False) -> None:
        self.content, self._full_range = content, full_range
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __call__(self, values: Dense) -> Array:
        session = self.session(cores_at_hand())
        inputs = {session.get_inputs()[0].name: np.ascontiguousarray(to_array(values))}
        return np.asarray(session.run(None, inputs)[0])

    def session(self, threads: int) -> Any:
        with self._lock:
            if threads not in self._sessions:
                options = runtime().SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, 3
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")
                # Without VNNI, an x86 would overflow. With it, this only halves the speed.
                if self._full_range and not cpu_flags() & _VNNI:
                    options.add_session_config_entry("session.x64quantprecision", "1")
                self._sessions[threads] = runtime().InferenceSession(
                    self.content, options, providers=["CPUExecutionProvider"]
                )
            return self._sessions[threads]


def is_installed() -> bool:
    return all(map(find_spec, ("onnx", "onnxruntime")))


def runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its official builds report by default
    import onnxruntime

    module: ModuleType = onnxruntime
    return module


_MAX_ERROR = 1e-3  # of an embedding's length
_GRAPHS_KEPT = 4
_exports: dict[Path, Graph | str] = {}  # or why there is none
_lock = threading.Lock()


class ExportError(TensorprepError):
    pass


def cached_export(
    what: list[Any], export: Callable[[], Graph], *, tries_again: bool = True
) -> Graph:
    """Return the cached export that `what` identifies, or call `export` and cache its result.

    A failure is remembered in this process, and without `tries_again` in later ones too.
    """
    with _lock:
        key = digest([*what, runtime().__version__, installed_version("torch")])
        path = cache_folder() / "onnx" / f"{key}.bin"
        if path not in _exports:
            if len(_exports) >= _GRAPHS_KEPT:
                del _exports[next(iter(_exports))]
            if (failed := path.with_suffix(".failed")).exists():
                raise ExportError("its export has failed before")
            try:
                _exports[path] = _read(path) or _saved(path, export())
            except ExportError as error:  # or each task would try again
                _exports[path] = str(error)
                if not tries_again:
                    with suppress(TensorprepError), atomic_write(failed) as file:
                        file.write(str(error).encode())
        if isinstance(found := _exports[path], str):
            raise ExportError(found)
        return found


@contextmanager
def exporting() -> Iterator[None]:
    import torch

    try:
        with generator_lock, warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    except ExportError:
        raise
    except Exception as failure:  # tracing fails in as many ways as there are models
        cause = str(failure).partition("\n")[0][:200]
        raise ExportError(f"it cannot be exported ({cause})") from failure


def traced(model: nn.Module, example: Tensor, name: str, axes: dict[int, str]) -> bytes:
    """Export a model as ONNX bytes. `axes` names the input's axes that may have any length."""
    import torch

    options: dict[str, Any] = {"input_names": [name], "dynamic_axes": {name: axes}}
    options["f"] = file = io.BytesIO()
    # The dynamo exporter takes about ten times as long, and its graphs run no faster.
    torch.onnx.export(model, (example.contiguous(),), dynamo=False, **options)
    return file.getvalue()


def require_agreement(given: Array, expected: Tensor) -> None:
    found = to_tensor(given)
    if not (error := ((found - expected).norm(dim=1) / expected.norm(dim=1)).max()) <= _MAX_ERROR:
        raise ExportError(f"its export differs from it by {error:.1e}")


def _read(path: Path) -> Graph | None:
    with suppress(OSError), path.open("rb") as file:
        key, content = file.read(KEY_BYTES), file.read()
        if content_key(content) == key:
            return Graph(content)
    return None


def _saved(path: Path, graph: Graph) -> Graph:
    with suppress(TensorprepError), atomic_write(path) as file:  # a cache may be read-only
        file.writelines([content_key(graph.content), graph.content])
    return graph
