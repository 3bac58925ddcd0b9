"""Make the function that applies a step to a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from tensorprep.storage.keys import Array, Keys, Positions
from tensorprep.storage.reader import read_params
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import Batch
from tensorprep.tasks.steps.embed import Embedder
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.normalise import Normaliser, given_params


@dataclass(frozen=True)
class Facts:
    """What a step may know of the rows in a batch, besides their values."""

    ids: Callable[[], list[str]]
    keys: Callable[[], Keys]
    labels: Array
    epochs: Positions
    notice: Callable[[str, int], None]


@dataclass(frozen=True)
class Operation:
    apply: Callable[[Batch, Facts], Batch]
    batch_size: int | None = None
    threadsafe: bool = True


def operation(node: Node, store: Store, device: torch.device) -> Operation:
    if node.kind == "normalise":
        normaliser = Normaliser(node, normalise_params(node, store), device)
        return Operation(lambda b, _: Batch(normaliser(cast(Tensor, b.values)), b.targets))
    embedder = Embedder(node, device)
    return Operation(lambda b, _: Batch(embedder(b.values), b.targets), embedder.batch_size)


def normalise_params(node: Node, store: Store) -> dict[str, Tensor]:
    if node.fit:
        return read_params(store, node.kind, node.key)[0]
    return given_params(**node.params["stats"], images=True)
