"""Make the function that applies a step to a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tensorprep.errors import UsageError
from tensorprep.storage.reader import read_params
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import Batch, Values
from tensorprep.tasks.steps.augment import Augmenter
from tensorprep.tasks.steps.custom import OwnStep
from tensorprep.tasks.steps.embed import Embedder
from tensorprep.tasks.steps.facts import Facts
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.normalise import Normaliser, given_params
from tensorprep.tasks.steps.tabular import normalise_table, note_unseen

_FLOAT16_MAX = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Operation:
    apply: Callable[[Batch, Facts], Batch]
    batch_size: int | None = None
    threadsafe: bool = True


def operation(node: Node, store: Store, device: torch.device) -> Operation:
    if node.kind == "normalise":
        return _normalise(node, normalise_params(node, store), device)
    if node.kind == "custom":
        return Operation(OwnStep(node, device), node.extras["batch_size"], threadsafe=False)
    if node.kind == "augment":
        return _augment(node)
    embedder = Embedder(node, store, device)

    def embed(batch: Batch, facts: Facts) -> Batch:
        return Batch(embedder(batch.values, facts), batch.targets)

    return Operation(embed, embedder.rows_wanted, embedder.is_threadsafe)


def normalise_params(node: Node, store: Store) -> dict[str, Tensor]:
    if node.fit:
        return read_params(store, node.kind, node.key)[0]
    # A view's are applied as they are stored, so they must have the right axes already.
    return given_params(
        **node.params["stats"], images=not node.view or len(node.root.extras["shape"]) >= 3
    )


def tensor_input(node: Node, values: Values) -> Tensor:
    if not isinstance(values, Tensor):
        raise UsageError(
            f"The step '{node.name}' takes tensors, but its input is text. Embed it first."
        )
    return values


def _augment(node: Node) -> Operation:
    augmenter = Augmenter(node)

    def apply(batch: Batch, facts: Facts) -> Batch:
        return Batch(augmenter(tensor_input(node, batch.values), facts), batch.targets)

    # Threads would share the global generators.
    return Operation(apply, augmenter.batch_size, threadsafe=False)


def _normalise(node: Node, params: dict[str, Tensor], device: torch.device) -> Operation:
    normalise = (
        partial(normalise_table, params=params)
        if node.reads_table
        else Normaliser(node, params, device)
    )

    def apply(batch: Batch, facts: Facts) -> Batch:
        if node.reads_table:
            note_unseen(node, tensor_input(node, batch.values), params, facts.notice)
        values = normalise(tensor_input(node, batch.values))
        if "float16" in node.params:
            values = values.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half()
        return Batch(values, batch.targets)

    return Operation(apply)
