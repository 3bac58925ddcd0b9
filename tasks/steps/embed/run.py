"""Run a model on a batch, in smaller pieces if memory runs out."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np

from tensorprep.errors import TensorprepError, UsageError
from tensorprep.storage.batch import Batch
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.tensors import Dense, is_dense, to_numbers, to_tensor
from tensorprep.tasks.core.operation import Operation, RowInfo, as_texts, one_output
from tensorprep.tasks.models.onnx.texts import TextGraph
from tensorprep.tasks.models.pieces import Pieces
from tensorprep.tasks.steps.backoff import Backoff, is_out_of_memory
from tensorprep.tasks.steps.embed.engines import Engine

if TYPE_CHECKING:
    from tensorprep.tasks.steps.own import CodeStep

_BATCHES_SORTED = 8


class Embedder:
    def __init__(
        self,
        step: CodeStep,
        engine: Engine,
        batch_size: int | None,
        pixels: int,
        *,
        in_pieces: bool,
    ) -> None:
        self._in_pieces = in_pieces
        self._step, self._name, self._is_checked = step, step.name, not step.own_code
        self._engine, self._card, self._device = engine, engine.card, engine.device
        self._precision = engine.precision
        self._is_text = self._card.library == "sentence-transformers"
        # Small batches stay in a CPU's cache; an accelerator wants large ones.
        on_cpu = self._device.type == "cpu"
        self.batch_size: int = batch_size or (
            128 if not on_cpu else 32 if self._is_text else _cpu_batch(pixels, engine.precision)
        )
        self._backoff = Backoff(step.name, (self._card.digest, self._precision), self._device)
        if "rate" in self._card.inputs and not batch_size:  # one row may be an hour
            self.batch_size = 1 if on_cpu else 8
        self.rows_wanted = self.batch_size * (_BATCHES_SORTED if self._is_text else 1)
        self.is_threadsafe = not self._is_text and not step.own_code  # those take turns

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

    def _embeddings(self, values: Dense | list[str], rows: RowInfo) -> Dense:
        self._is_checked |= rows.is_spot_check
        if isinstance(values, list) != self._is_text:
            raise wrong_input(self._name, "text" if self._is_text else "tensors")
        if not isinstance(values, list):
            embeddings = (
                self._checked(values, rows)
                if self._step.own_code
                else self._in_batches(values, rows)
            )
            if reason := self._engine.fallback:
                reason = reason.replace("{", "{{").replace("}", "}}")
                rows.notice(
                    f"torch, not ONNX Runtime, embedded {{}} in '{self._name}': {reason}.",
                    len(values),
                )
            return embeddings
        pieces = self._engine.pieces(values) if self._in_pieces else Pieces(values, None)
        # Texts of like length share a batch, which then needs little padding.
        order = sorted(range(len(pieces.texts)), key=lambda at: -len(pieces.texts[at]))
        embeddings = self._in_batches([pieces.texts[at] for at in order], rows)
        return pieces.averaged(embeddings[np.argsort(order)])

    def _checked(self, given: Dense, rows: RowInfo) -> Dense:
        from tensorprep.tasks.steps.independence import require_independent

        values = to_tensor(given)

        def apply(chosen: Positions) -> Batch:
            return Batch(to_tensor(self._in_batches(values[chosen], rows)))

        with self._step.running():
            result = apply(np.arange(len(values)))
            if not self._is_checked:
                exact = self._device.type == "cpu" and self._precision == "fp32"
                require_independent(self._name, Batch(values), result, apply, exact=exact)
                self._is_checked = len(values) > 1
        return cast(Dense, result.values)

    def _in_batches(self, values: Dense | list[str], rows: RowInfo) -> Array:
        outputs: list[Dense] = []
        for output in self._backoff.map(self._embed, values, self.batch_size):
            outputs.append(output)
            if isinstance(values, list):  # long texts may have thousands of pieces
                rows.stop_if_asked()
        embeddings = np.concatenate(outputs)
        require_finite(self._name, embeddings, self._precision)
        return embeddings

    def _embed(self, values: Dense | list[str]) -> Array:
        try:
            output = self._engine(values)
        except Exception as error:
            if isinstance(error, TensorprepError) or is_out_of_memory(error):
                raise
            raise self._misfit(values, error) from error
        if not is_dense(output) or output.shape[:1] != (len(values),):
            raise UsageError(
                f"The model of '{self._name}' must return one tensor, a row for each input."
            )
        return to_numbers(output).astype(np.float32, copy=False)

    def _misfit(self, values: Dense | list[str], error: Exception) -> TensorprepError:
        given = "text" if isinstance(values, list) else f"rows of shape {list(values.shape[1:])}"
        return TensorprepError(
            f"The model of the step '{self._name}', {self._card.name}, failed on {given}: "
            f"{str(error).rstrip('.')}. Check the `size` and the steps above it."
        )


def wrong_input(step: str, wanted: str) -> UsageError:
    return UsageError(f"The model of '{step}' takes {wanted}. Check its `input:`.")


def require_finite(step: str, embeddings: Array, precision: str) -> None:
    if not np.isfinite(embeddings).all():
        raise TensorprepError(
            f"The step '{step}' gave NaN or infinity at precision {precision}. "
            "Check its weights and its input, or use `precision: fp32`."
        )


def _cpu_batch(pixels: int, precision: str) -> int:
    """Return a CPU's batch size: the pixels of four usual images, or of eight in 16 bits."""
    images = 8 if precision.endswith("16") else 4
    return min(max(images * 224**2 // max(pixels, 1), 1), 64)


def text_operation(
    name: str, graph: TextGraph, batch_size: int | None, rows_wanted: int, *, in_pieces: bool
) -> Operation:
    window = graph.window if in_pieces else None

    def embed(batch: Batch, rows: RowInfo) -> Batch:
        if not isinstance(batch.values, list | dict | tuple):
            raise wrong_input(name, "text")
        pieces = Pieces(as_texts(name, batch.values), window)
        order, parts = [], []
        for positions, part in graph.embed(graph.tokenise(pieces.texts), batch_size):
            order.append(positions)
            parts.append(part)
            rows.stop_if_asked()
        embeddings = np.concatenate(parts)[np.concatenate(order).argsort()]
        require_finite(name, embeddings, "fp32")
        return Batch(pieces.averaged(embeddings), batch.targets)

    return Operation(embed, rows_wanted)
