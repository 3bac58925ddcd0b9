"""Choose what runs an embed step's model, and give it its input in the form that it takes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from importlib.metadata import PackageNotFoundError
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.keys import Array
from tensorprep.storage.tensors import Dense, given_statistics, standardise, to_numbers, to_tensor
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.core.geometry.resize import Resize
from tensorprep.tasks.core.runtime.devices import CPU, Device, upload
from tensorprep.tasks.models.card import TEXT_LIBRARY
from tensorprep.tasks.models.onnx import images as onnx_images
from tensorprep.tasks.models.onnx import texts as onnx_texts
from tensorprep.tasks.models.onnx.graph import ExportError, Graph, is_installed
from tensorprep.tasks.models.pieces import Pieces

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from tensorprep.tasks.models.sharing import SharedModel

_AUTOCAST = {"bf16": "bfloat16", "fp16": "float16"}
_int8_graph = lru_cache(maxsize=2)(Graph)  # or each task would start a session of its own


class UserNetwork(NamedTuple):
    module: torch.nn.Module
    step: str
    run: str  # the tasks that have the same share one copy of the module


class Engine:
    """Runs an embed step's model, in torch or in ONNX Runtime.

    A `state` holds the int8 model. A named model is called with the `arguments`.
    """

    def __init__(
        self,
        card: Card,
        network: UserNetwork | None,
        precision: str,
        runtime: str,
        resize: bool,
        device: Device,
        state: State | None,
        arguments: dict[str, Any] | None = None,
        *,
        fp32_stem: bool = False,
    ) -> None:
        self._arguments, self._fp32_stem = arguments or {}, fp32_stem
        self.card, self.precision, self._network = card, precision, network
        needs_cpu = precision == "int8" or (device.type == "mps" and _has_float64(network))
        self.device = CPU if needs_cpu else device
        self.fallback: str | None = None  # why torch runs a model that ONNX Runtime was to run
        self._resize = Resize.of(card.inputs) if resize else None
        self._graph: Graph | None = None
        if state:
            content = state.arrays["onnx"].tobytes()
            self._graph = _int8_graph(content, full_range=state.metadata.get("full_range", False))
        self._wants_onnx = (
            (device.type, precision, runtime) == ("cpu", "fp32", "auto")
            and network is None
            and is_installed()
        )

    @property
    def needs_torch(self) -> bool:
        return not (self._graph or self._wants_onnx)

    def __call__(self, values: Dense | list[str]) -> Any:
        if self._is_prepared(values) and (graph := self._graph_for(values)):
            return graph(values)
        import torch

        with torch.no_grad(), self._autocast():
            if isinstance(values, list):
                return self._run(values)
            values = self.prepare(values)
            if graph := self._graph_for(values):
                return graph(values)
            if values.ndim == 4 and self._network is None:  # the user's may view the usual layout
                return self._run(values.contiguous(memory_format=torch.channels_last))
            return self._run(values.contiguous())

    @cached_property
    def model(self) -> SharedModel:
        from tensorprep.tasks.models.loading import copied_module, load_model

        if network := self._network:
            return copied_module(network.module, self.device, network.step, network.run)
        return load_model(self.card, self.device, self._autocast_dtype, fp32_stem=self._fp32_stem)

    @cached_property
    def text_graph(self) -> onnx_texts.TextGraph | None:
        """The text model's ONNX export, or None. Many cannot be exported, so none is no warning."""
        if self._wants_onnx and self.card.library == TEXT_LIBRARY:
            with suppress(ExportError, PackageNotFoundError):
                return onnx_texts.exported(self.card, self._arguments, self._export_text_model)
        return None

    def pieces(self, texts: list[str]) -> Pieces:
        with self.model.borrowed() as model:
            return Pieces(texts, model.window(**self._arguments))

    def is_any_long(self, texts: list[str]) -> bool:
        """Whether one of the texts has more tokens than the model reads at once."""
        if graph := self.text_graph:
            return graph.window.cuts_any(texts)
        with self.model.borrowed() as model:
            return bool((window := model.window(**self._arguments)) and window.cuts_any(texts))

    def warm_up(self, shape: list[int] | None) -> None:
        """Load or export the model ahead of time. `shape` is that of its images, if known."""
        if self._wants_onnx and shape:
            noise = np.random.default_rng(0).random((2, *shape), np.float32)
            if graph := self._graph_for(noise if self._is_prepared(noise) else self.prepare(noise)):
                graph.session(1)
        elif not self.text_graph:
            _ = self.model

    def expect_any_shape(self) -> None:
        """Give up ONNX Runtime unless images are resized, since an export holds for one shape."""
        self._wants_onnx &= self._resize is not None

    def prepare(self, given: Dense) -> Tensor:
        import torch

        values = upload(to_tensor(given), self.device)
        if values.ndim == 4 and values.shape[1] == 1 and "size" in self.card.inputs:
            values = values.expand(-1, 3, -1, -1)
        if values.dtype == torch.uint8:  # no normalise step stands above
            stats = self.card.inputs.get("stats", {"mean": [0], "std": [1]})
            values = standardise(values, **given_statistics(**stats, images=values.ndim == 4))
        if self._resize and values.ndim == 4:
            values = self._resize.batch(values)
        if values.ndim == 4 and (channels := self.card.inputs.get("channels")):
            values = values.flip(1) if channels == "bgr" else _grey(values)
        if self._network is None:
            return values.float()
        parameters = self._network.module.parameters()
        dtype = next((weights.dtype for weights in parameters), torch.float32)
        return values.to(dtype) if values.is_floating_point() else values

    def _is_prepared(self, values: object) -> TypeGuard[Array]:
        """Whether the values are an array of images that `prepare` would leave as they are."""
        if not isinstance(values, np.ndarray) or self._resize or "channels" in self.card.inputs:
            return False
        return values.dtype == np.float32 and values.ndim == 4 and values.shape[1] > 1

    def _export_text_model(self) -> Graph:
        from tensorprep.tasks.models.onnx.text_export import export

        return export(self.card, self._arguments)

    def _run(self, values: Tensor | list[str]) -> Any:
        with self.model.borrowed() as model:
            return model(values, **self._arguments)

    def _graph_for(self, images: Dense) -> Graph | None:
        if self._graph is None and self._wants_onnx and images.ndim == 4:
            try:
                self._graph = onnx_images.exported(self.card, images)
            except ExportError as error:
                self.fallback, self._wants_onnx = str(error), False
        return self._graph

    @property
    def _autocast_dtype(self) -> torch.dtype | None:
        import torch

        return getattr(torch, name) if (name := _AUTOCAST.get(self.precision)) else None

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        import torch

        dtype = self._autocast_dtype
        # Entered even for fp32, to shut out an autocast block of the caller's.
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            if dtype and not torch.is_autocast_enabled(self.device.type):
                raise UsageError(
                    f"{self.device} cannot compute in {self.precision}. Use `precision: fp32`."
                )
            yield


def _has_float64(network: UserNetwork | None) -> bool:
    tensors = () if network is None else network.module.state_dict().values()
    return any(str(getattr(tensor, "dtype", "")) == "torch.float64" for tensor in tensors)


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.chunk(3, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue  # as Pillow weighs them


class Calibration:
    """Fits an int8 model. The whole model is stored, so that all later rows meet the same one."""

    def __init__(self, name: str, engine: Engine) -> None:
        self._name, self._engine = name, engine
        self._images: list[Array] = []

    def add(self, values: Dense) -> None:
        self._images += [*to_numbers(self._engine.prepare(values))]

    def state(self) -> State:
        try:
            content = onnx_images.quantised(self._engine.card, self._images).content
        except ExportError as error:
            raise UsageError(
                f"The model of '{self._name}' cannot run in int8: {error}. Use `precision: fp32`."
            ) from error
        return State({"onnx": np.frombuffer(content, np.uint8)}, {"full_range": True})
