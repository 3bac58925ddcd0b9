"""The embed step: run a model on a batch, in smaller pieces if memory runs out."""

import copy
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import TensorprepError, UsageError
from tensorprep.storage.keys import Positions
from tensorprep.storage.tensors import Batch, Values, standardise
from tensorprep.tasks.models.card import Card
from tensorprep.tasks.models.loading import load_model
from tensorprep.tasks.steps.independence import require_independent
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.normalise import given_params
from tensorprep.tasks.steps.resize import Resize

_BATCHES_SORTED = 8
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Embedder:
    def __init__(self, node: Node, device: torch.device) -> None:
        self._name, self._device = node.name, device
        self._card = Card(**node.extras["card"])
        self._precision = node.params["precision"]
        self._node, self._is_checked = node, not node.code
        # A copy, since the user's module has to stay on its device and in its mode.
        own = node.code and copy.deepcopy(node.code.target).eval().to(device)
        self._model = own if node.code else load_model(self._card, device)
        self._resize = Resize.of(self._card.inputs) if node.params.get("resize") else None
        self._is_text = self._card.library == "sentence-transformers"
        # Small batches stay in a CPU's cache; an accelerator wants large ones, one at a time.
        on_cpu = device.type == "cpu"
        self.batch_size: int = node.extras["batch_size"] or (
            128 if not on_cpu else 32 if self._is_text else 8
        )
        self._turn: AbstractContextManager[Any] = nullcontext() if on_cpu else threading.Lock()
        self.rows_wanted = self.batch_size * (_BATCHES_SORTED if self._is_text else 1)
        self.is_threadsafe = not self._is_text and not node.code  # tokenizers are not

    def __call__(self, values: Values, notice: Callable[[str, int], None]) -> Tensor:
        if isinstance(values, Tensor) == self._is_text:
            wanted = "text" if self._is_text else "tensors"
            raise UsageError(f"The model of '{self._name}' takes {wanted}. Check its `input:`.")
        if isinstance(values, Tensor):
            return self._checked(values) if self._node.code else self._in_pieces(values)
        model: Any = self._model
        remark = f"'{self._name}' cut {{}} of this run to the model's {model.max_tokens} tokens."
        notice(remark, model.count_cut(values))
        # Texts of like length share a batch, which then needs little padding.
        order = sorted(range(len(values)), key=lambda row: -len(values[row]))
        return self._in_pieces([values[row] for row in order])[torch.tensor(order).argsort()]

    def _checked(self, values: Tensor) -> Tensor:
        def apply(rows: Positions) -> Batch:
            return Batch(self._in_pieces(values[rows]))

        with self._node.running():
            result = apply(np.arange(len(values)))
            if not self._is_checked:
                exact = self._device.type == "cpu" and self._precision == "fp32"
                require_independent(self._name, values, result, apply, exact=exact)
                self._is_checked = len(values) > 1
        return cast(Tensor, result.values)

    def _in_pieces(self, values: Values) -> Tensor:
        outputs, done = [], 0
        while done < len(values):
            piece = values[done : done + self.batch_size]
            try:
                with self._turn:
                    outputs.append(self._embed(piece))
                done += len(piece)
            except TensorprepError:
                raise
            except Exception as error:
                if not _is_out_of_memory(error):
                    raise self._misfit(piece, error) from error
                if len(piece) == 1:
                    raise TensorprepError(
                        f"The step '{self._name}' ran out of memory on {self._device} with a "
                        "single row. Choose a smaller model or size, or another --device."
                    ) from error
                self.batch_size = len(piece) // 2
        embeddings = torch.cat(outputs)
        if not embeddings.isfinite().all():
            raise TensorprepError(
                f"The step '{self._name}' gave NaN or infinity at precision {self._precision}. "
                "Check its weights and its input, or use `precision: fp32`."
            )
        return embeddings

    def _embed(self, values: Values) -> Tensor:
        with torch.no_grad(), self._autocast():
            inputs = self._prepare(values) if isinstance(values, Tensor) else values
            output = self._model(inputs)
        if not isinstance(output, Tensor) or output.shape[:1] != (len(values),):
            raise UsageError(
                f"The model of '{self._name}' must return one tensor, a row for each input."
            )
        return output.float().cpu()

    def _prepare(self, values: Tensor) -> Tensor:
        values = values.to(self._device)
        if values.ndim == 4 and values.shape[1] == 1 and "size" in self._card.inputs:
            values = values.expand(-1, 3, -1, -1)
        if values.dtype == torch.uint8:  # no normalise step stands above
            stats = self._card.inputs.get("stats", {"mean": [0], "std": [1]})
            values = standardise(values, **given_params(**stats, images=values.ndim == 4))
        if self._node.code:  # it may take integers, doubles, or views that need the usual layout
            values = self._resize.batch(values) if self._resize else values
            dtype = next((p.dtype for p in self._model.parameters()), torch.float32)
            return (values.to(dtype) if values.is_floating_point() else values).contiguous()
        if values.ndim != 4:
            return values.float()
        values = self._resize.batch(values) if self._resize else values.float()
        return values.contiguous(memory_format=torch.channels_last)

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self._precision)
        # Entered even for fp32, to shut out an autocast block of the caller's.
        context = torch.autocast(self._device.type, dtype, enabled=dtype is not None)
        if dtype and not context._enabled:
            raise UsageError(
                f"{self._device} cannot compute in {self._precision}. Use `precision: fp32`."
            )
        return context

    def _misfit(self, values: Values, error: Exception) -> TensorprepError:
        given = f"rows of shape {list(values.shape[1:])}" if isinstance(values, Tensor) else "text"
        return TensorprepError(
            f"The model of the step '{self._name}', {self._card.name}, failed on {given}: "
            f"{str(error).rstrip('.')}. Check the `size` and the steps above it."
        )


def _is_out_of_memory(error: Exception) -> bool:
    # Only CUDA and XPU have an exception of their own for it.
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in str(error) for words in ("out of memory", "can't allocate memory")
    )
