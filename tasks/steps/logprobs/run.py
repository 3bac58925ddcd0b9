"""Score tokens with a causal language model, one row at a time, so that padding changes nothing."""

import inspect
import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tensorprep.errors import Reject, TensorprepError, UsageError
from tensorprep.storage.batch import Batch, Nested, Values
from tensorprep.storage.index.database import Index
from tensorprep.storage.ragged import Ragged
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.tokens import IGNORED, LABELS, TOKENS, not_tokens, sides_of
from tensorprep.tasks.models.files import folder_digest
from tensorprep.tasks.models.hf.base import load_whole, transformers
from tensorprep.tasks.models.hub import hub_files
from tensorprep.tasks.steps.backoff import is_out_of_memory
from tensorprep.tasks.steps.text.tokenizer import TokenizerCard

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PLACES_AT_ONCE = 256  # whose logits are widened to float32
_turn = threading.Lock()  # tasks share one model, which may change its caches as it runs


class Scorer:
    """Gives the sum of the log-probabilities of each row's labels, and each label's `top_k`."""

    def __init__(self, step: str, model: Any, top_k: int | None, device: Device) -> None:
        self._step, self._model, self._top_k, self._device = step, model, top_k, device
        self._context = getattr(self._model.config.get_text_config(), "max_position_embeddings", 0)
        self._vocabulary = self._model.get_input_embeddings().num_embeddings
        self._can_skip = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        if (top_k or 0) > self._vocabulary:
            raise UsageError(
                f"The model of '{step}' has {self._vocabulary:,} tokens. Lower `top_k`."
            )

    def __call__(self, batch: Batch, rows: RowInfo) -> Batch:
        sides, scored = self._sides(batch.values), dict[int, dict[str, Tensor]]()
        for row in range(len(batch)):
            try:
                scored[row] = {
                    name: value
                    for side, (tokens, labels) in sides.items()
                    for name, value in self._outputs(side, tokens[row], labels[row]).items()
                }
            except Reject as reason:
                rows.reject(row, str(reason))
            rows.stop_if_asked()
        if not scored:
            return Batch([])
        columns = {name: [row[name] for row in scored.values()] for name in scored[min(scored)]}
        values: dict[str, Values] = {
            name: Ragged.of(each) if each[0].ndim else torch.stack(each)
            for name, each in columns.items()
        }
        targets = None if batch.targets is None else batch.targets[[*scored]]
        return Batch(values["sum"] if [*values] == ["sum"] else values, targets)

    def _sides(self, values: Nested) -> dict[str, tuple[list[Tensor], list[Tensor]]]:
        """Return each row's tokens and labels, by their prefix. Plain tokens are all labelled."""
        named = values if isinstance(values, dict) else {TOKENS: values, LABELS: values}
        parts = {n: v.rows() if isinstance(v, Ragged) else [*v] for n, v in named.items()}
        sides: Any = {
            side: (parts[side + TOKENS], parts[side + LABELS]) for side in sides_of(parts)
        }
        firsts = [part[0] for side in sides.values() for part in side]
        if not (
            firsts
            and all(getattr(row, "dtype", None) == torch.int64 and row.ndim == 1 for row in firsts)
        ):
            raise not_tokens(self._step)
        return dict(sides)

    def _outputs(self, side: str, tokens: Tensor, labels: Tensor) -> dict[str, Tensor]:
        if self._context and len(tokens) > self._context:
            raise Reject(f"it has {len(tokens):,} tokens, and the model reads {self._context:,}")
        if not len(places := (labels[1:] != IGNORED).nonzero()[:, 0]):
            raise Reject("it has no label after its first token")
        if int(tokens.max()) >= self._vocabulary:
            raise Reject(f"it has the token {int(tokens.max())}, which the model lacks")
        try:
            total, top = self._scores(tokens, places, labels[1:][places])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise TensorprepError(
                f"The step '{self._step}' ran out of memory on {self._device} with {len(tokens):,} "
                "tokens. Lower `max_tokens` above it, or choose `precision: bf16`."
            ) from error
        return {side.rstrip("_") or "sum": total} | {side + name: top[name] for name in top}

    @torch.no_grad()
    def _scores(
        self, tokens: Tensor, places: Tensor, wanted: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Score the `wanted` tokens, each of which follows one of the `places`."""
        tokens, places, wanted = (part.to(self._device) for part in (tokens, places, wanted))
        only = {"logits_to_keep": places} if self._can_skip else {}
        with _turn:
            logits = self._model(input_ids=tokens[None], use_cache=False, **only).logits[0]
        logits, scores, tops = logits if only else logits[places], [], []
        for some, labels in zip(*(p.split(_PLACES_AT_ONCE) for p in (logits, wanted)), strict=True):
            logprobs = some.float().log_softmax(1)
            scores.append(logprobs.gather(1, labels[:, None]).cpu())
            tops += [logprobs.topk(self._top_k)] if self._top_k else []
        total = torch.cat(scores).double().sum().float()
        if not tops:
            return total, {}
        values, ids = (torch.cat(parts).cpu() for parts in zip(*tops, strict=True))
        return total, {"top_ids": ids, "top_logprobs": values}


def require_same_tokens(step: str, given: TokenizerCard, own: TokenizerCard) -> None:
    """Raise an error unless the numbers of the given tokens mean the same to the model."""
    if given.digest == own.digest:
        return
    theirs, ours = ({n: t for t, n in card.open().get_vocab().items()} for card in (given, own))
    if differing := [number for number in theirs if ours.get(number) != theirs[number]]:
        number = min(differing)
        raise UsageError(
            f"The step '{step}' gets the tokens of {given.name}, but {own.name} has others: "
            f"number {number} is {theirs[number]!r} to one and {ours.get(number)!r} to the other. "
            "Name models with one vocabulary in both steps."
        )


def language_model(card: Card, precision: str, device: Device) -> Any:
    """Load a causal language model onto a device."""
    name, commit, files = card.name, card.commit, card.files or []
    folder = hub_files(name, commit, files) if commit else Path(name)
    try:
        model, _ = load_whole(folder, transformers.AutoModelForCausalLM, dtype=_DTYPES[precision])
    except ValueError as error:
        raise UsageError(
            f"{name} is no causal language model ({str(error).splitlines()[0]}). Choose another."
        ) from error
    if not commit and folder_digest(folder, files, Index(None)) != card.digest:
        raise TensorprepError(f"The model in {folder} has changed. Run the pipeline again.")
    _require_causal(name, model := model.eval())
    return model.to(device)


@torch.no_grad()
def _require_causal(name: str, model: Any) -> None:
    """Refuse a model such as BERT, which would see each token that it is to predict."""
    one, other = (model(input_ids=torch.tensor([[1, 2, last]])).logits[0, 0] for last in (3, 4))
    if not torch.allclose(
        one.float(), other.float(), rtol=1e-2, atol=1e-2 * one.float().std().item()
    ):
        raise UsageError(f"{name} reads a text in both directions. Choose a causal language model.")
