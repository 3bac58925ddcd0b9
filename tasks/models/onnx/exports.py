"""Export a model once, check it against torch, and keep it in the cache."""

import io
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tensorprep.errors import TensorprepError
from tensorprep.storage.backend.files import atomic_write, cache_folder
from tensorprep.storage.keys import KEY_BYTES, content_key, digest
from tensorprep.tasks.core.runtime.numerics import generator_lock
from tensorprep.tasks.models.onnx.graph import Graph, runtime

_MAX_ERROR = 1e-3  # of an embedding's length
_GRAPHS_KEPT = 4
_exports: dict[Path, Graph | str] = {}  # or why there is none
_lock = threading.Lock()


class ExportError(TensorprepError):
    pass


def cached_export(
    what: list[Any], export: Callable[[], Graph], *, tries_again: bool = True
) -> Graph:
    """Unless it `tries_again`, a failure holds for later processes too."""
    with _lock:
        key = digest([*what, runtime().__version__, torch.__version__])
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
    try:
        with generator_lock, warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    except ExportError:
        raise
    except Exception as failure:  # tracing fails in as many ways as there are models
        cause = str(failure).partition("\n")[0][:200]
        raise ExportError(f"it cannot be exported ({cause})") from failure


def traced(model: nn.Module, example: Tensor, name: str, axes: dict[int, str]) -> bytes:
    """`axes` of the input are those that may have any length."""
    options: dict[str, Any] = {"input_names": [name], "dynamic_axes": {name: axes}}
    options["f"] = file = io.BytesIO()
    # The newer exporter takes ten times as long, which a short run never wins back.
    torch.onnx.export(model, (example.contiguous(),), dynamo=False, **options)
    return file.getvalue()


def require_agreement(found: Tensor, expected: Tensor) -> None:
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
