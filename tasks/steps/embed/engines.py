"""Choose what runs an embed step's model, and give it its input in the form that it takes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from importlib.metadata import PackageNotFoundError
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.format.state import State
from tensorprep.storage.tensors import given_statistics, standardise
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.core.resize import Resize
from tensorprep.tasks.core.runtime.devices import upload
from tensorprep.tasks.models.card import TEXT_LIBRARY
from tensorprep.tasks.models.loading import copied_module, load_model
from tensorprep.tasks.models.onnx import images as onnx_images
from tensorprep.tasks.models.onnx import texts as onnx_texts
from tensorprep.tasks.models.onnx.graph import ExportError, Graph, is_installed
from tensorprep.tasks.models.pieces import Pieces
from tensorprep.tasks.models.sharing import SharedModel

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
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
        device: torch.device,
        state: State | None,
        arguments: dict[str, Any] | None = None,
    ) -> None:
        self._arguments = arguments or {}
        self.card, self.precision, self._network = card, precision, network
        needs_cpu = precision == "int8" or (device.type == "mps" and _has_float64(network))
        self.device = torch.device("cpu") if needs_cpu else device
        self.fallback: str | None = None  # why torch runs a model that ONNX Runtime was to run
        self._resize = Resize.of(card.inputs) if resize else None
        self._graph: Graph | None = None
        if state:
            content = state.tensors["onnx"].numpy().tobytes()
            self._graph = _int8_graph(content, full_range=state.metadata.get("full_range", False))
        self._wants_onnx = (
            (device.type, precision, runtime) == ("cpu", "fp32", "auto")
            and network is None
            and is_installed()
        )

    def __call__(self, values: Tensor | list[str]) -> Any:
        with torch.no_grad(), self._autocast():
            if not isinstance(values, Tensor):
                return self._run(values)
            values = self.prepare(values)
            if graph := self._graph_for(values):
                return graph(values)
            if values.ndim == 4 and self._network is None:  # the user's may view the usual layout
                return self._run(values.contiguous(memory_format=torch.channels_last))
            return self._run(values.contiguous())

    @cached_property
    def model(self) -> SharedModel:
        if network := self._network:
            return copied_module(network.module, self.device, network.step, network.run)
        return load_model(self.card, self.device, AUTOCAST.get(self.precision))

    @cached_property
    def text_graph(self) -> onnx_texts.TextGraph | None:
        """The text model's ONNX export, or None. Many cannot be exported, so none is no warning."""
        if self._wants_onnx and self.card.library == TEXT_LIBRARY:
            with suppress(ExportError, PackageNotFoundError):
                return onnx_texts.exported(self.card, self._arguments)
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
            noise = torch.rand(2, *shape, generator=torch.Generator())
            if graph := self._graph_for(self.prepare(noise)):
                graph.session(1)
        elif not self.text_graph:
            _ = self.model

    def expect_any_shape(self) -> None:
        """Give up ONNX Runtime unless images are resized, since an export holds for one shape."""
        self._wants_onnx &= self._resize is not None

    def prepare(self, values: Tensor) -> Tensor:
        values = upload(values, self.device)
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

    def _run(self, values: Tensor | list[str]) -> Any:
        with self.model.borrowed() as model:
            return model(values, **self._arguments)

    def _graph_for(self, images: Tensor) -> Graph | None:
        if self._graph is None and self._wants_onnx and images.ndim == 4:
            try:
                self._graph = onnx_images.exported(self.card, images)
            except ExportError as error:
                self.fallback, self._wants_onnx = str(error), False
        return self._graph

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        dtype = AUTOCAST.get(self.precision)
        # Entered even for fp32, to shut out an autocast block of the caller's.
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            if dtype and not torch.is_autocast_enabled(self.device.type):
                raise UsageError(
                    f"{self.device} cannot compute in {self.precision}. Use `precision: fp32`."
                )
            yield


def _has_float64(network: UserNetwork | None) -> bool:
    tensors = () if network is None else network.module.state_dict().values()
    return any(getattr(tensor, "dtype", None) == torch.float64 for tensor in tensors)


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.chunk(3, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue  # as Pillow weighs them


class Calibration:
    """Fits an int8 model. The whole model is stored, so that all later rows meet the same one."""

    def __init__(self, name: str, engine: Engine) -> None:
        self._name, self._engine = name, engine
        self._images: list[Tensor] = []

    def add(self, values: Tensor) -> None:
        self._images += self._engine.prepare(values).unbind()

    def state(self) -> State:
        try:
            content = onnx_images.quantised(self._engine.card, self._images).content
        except ExportError as error:
            raise UsageError(
                f"The model of '{self._name}' cannot run in int8: {error}. Use `precision: fp32`."
            ) from error
        model = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        return State({"onnx": model}, {"full_range": True})
