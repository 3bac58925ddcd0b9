"""Run a model on a batch, in smaller pieces if memory runs out."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import TensorprepError, UsageError
from tensorprep.storage.batch import Batch
from tensorprep.storage.keys import Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.tasks.core.operation import RowInfo, as_texts, one_output
from tensorprep.tasks.steps.embed.engines import Engine
from tensorprep.tasks.steps.independence import require_independent
from tensorprep.tasks.steps.own import CodeStep

_BATCHES_SORTED = 8


class Embedder:
    def __init__(self, step: CodeStep, engine: Engine, batch_size: int | None, pixels: int) -> None:
        self._step, self._name, self._is_checked = step, step.name, not step.own_code
        self._engine, self._card, self._device = engine, engine.card, engine.device
        self._precision = engine.precision
        self._is_text = self._card.library == "sentence-transformers"
        # Small batches stay in a CPU's cache; an accelerator wants large ones, one at a time.
        on_cpu = self._device.type == "cpu"
        self.batch_size: int = batch_size or (
            128 if not on_cpu else 32 if self._is_text else _cpu_batch(pixels, engine.precision)
        )
        self._turn: AbstractContextManager[Any] = nullcontext() if on_cpu else threading.Lock()
        if "rate" in self._card.inputs and not batch_size:  # one row may be an hour
            self.batch_size = 1 if on_cpu else 8
        self.rows_wanted = self.batch_size * (_BATCHES_SORTED if self._is_text else 1)
        self.is_threadsafe = not self._is_text and not step.own_code  # tokenizers are not

    def __call__(self, batch: Batch, rows: RowInfo) -> Batch:
        if not isinstance(values := one_output(self._name, batch.values), Ragged):
            values = as_texts(self._name, values) if isinstance(values, list) else values
            return Batch(self._embeddings(values, rows), batch.targets)
        self._engine.expect_any_shape()
        made = values.map(lambda alike, _: self._embeddings(alike, rows))
        are_vectors = made.shapes.shape[1] < 2
        if are_vectors and (made.shapes != made.shapes[0]).any():
            raise UsageError(f"The model of '{self._name}' must give vectors of one length.")
        return Batch(made.stacked() if are_vectors else made, batch.targets)

    def _embeddings(self, values: Tensor | list[str], rows: RowInfo) -> Tensor:
        self._is_checked |= rows.is_spot_check
        if isinstance(values, Tensor) == self._is_text:
            raise wrong_input(self._name, "text" if self._is_text else "tensors")
        if isinstance(values, Tensor):
            embeddings = self._checked(values) if self._step.own_code else self._in_pieces(values)
            if reason := self._engine.fallback:
                reason = reason.replace("{", "{{").replace("}", "}}")
                rows.notice(
                    f"torch, not ONNX Runtime, embedded {{}} in '{self._name}': {reason}.",
                    len(values),
                )
            return embeddings
        model = self._engine.model
        rows.notice(cut_notice(self._name, model.max_tokens), model.count_cut(values))
        # Texts of like length share a batch, which then needs little padding.
        order = sorted(range(len(values)), key=lambda row: -len(values[row]))
        return self._in_pieces([values[row] for row in order])[torch.tensor(order).argsort()]

    def _checked(self, values: Tensor) -> Tensor:
        def apply(rows: Positions) -> Batch:
            return Batch(self._in_pieces(values[rows]))

        with self._step.running():
            result = apply(np.arange(len(values)))
            if not self._is_checked:
                exact = self._device.type == "cpu" and self._precision == "fp32"
                require_independent(self._name, Batch(values), result, apply, exact=exact)
                self._is_checked = len(values) > 1
        return cast(Tensor, result.values)

    def _in_pieces(self, values: Tensor | list[str]) -> Tensor:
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
        require_finite(self._name, embeddings, self._precision)
        return embeddings

    def _embed(self, values: Tensor | list[str]) -> Tensor:
        output = self._engine(values)
        if not isinstance(output, Tensor) or output.shape[:1] != (len(values),):
            raise UsageError(
                f"The model of '{self._name}' must return one tensor, a row for each input."
            )
        return output.float().cpu()

    def _misfit(self, values: Tensor | list[str], error: Exception) -> TensorprepError:
        given = f"rows of shape {list(values.shape[1:])}" if isinstance(values, Tensor) else "text"
        return TensorprepError(
            f"The model of the step '{self._name}', {self._card.name}, failed on {given}: "
            f"{str(error).rstrip('.')}. Check the `size` and the steps above it."
        )


def wrong_input(step: str, wanted: str) -> UsageError:
    return UsageError(f"The model of '{step}' takes {wanted}. Check its `input:`.")


def cut_notice(step: str, tokens: int) -> str:
    return f"'{step}' cut {{}} of this run to the model's {tokens} tokens."


def require_finite(step: str, embeddings: Tensor, precision: str) -> None:
    if not embeddings.isfinite().all():
        raise TensorprepError(
            f"The step '{step}' gave NaN or infinity at precision {precision}. "
            "Check its weights and its input, or use `precision: fp32`."
        )


def _cpu_batch(pixels: int, precision: str) -> int:
    """As many rows as have the pixels of four usual images, or of eight in 16 bits."""
    images = 8 if precision.endswith("16") else 4
    return min(max(images * 224**2 // max(pixels, 1), 1), 64)


def _is_out_of_memory(error: Exception) -> bool:
    # Only CUDA and XPU have an exception of their own for it.
    return isinstance(error, torch.OutOfMemoryError) or any(
        words in str(error)
        for words in ("out of memory", "can't allocate memory", "Failed to allocate")
    )
