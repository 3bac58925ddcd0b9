"""Embed texts in ONNX Runtime."""

import numpy as np
import torch

from tensorprep.storage.batch import Batch
from tensorprep.tasks.core.operation import Operation, RowInfo, as_texts
from tensorprep.tasks.models.onnx.texts import TextGraph
from tensorprep.tasks.steps.embed.run import cut_notice, require_finite, wrong_input

_TEXTS_SORTED = 256  # enough for many to have the same length


def text_operation(name: str, graph: TextGraph, batch_size: int | None) -> Operation:
    def embed(batch: Batch, rows: RowInfo) -> Batch:
        if not isinstance(batch.values, list | dict | tuple):
            raise wrong_input(name, "text")
        tokens, cut = graph.tokenise(as_texts(name, batch.values))
        rows.notice(cut_notice(name, graph.max_tokens), cut)
        order, parts = [], []
        for positions, part in graph.embed(tokens, batch_size):
            order.append(positions)
            parts.append(part)
            rows.stop_if_asked()
        embeddings = torch.cat(parts)[np.concatenate(order).argsort()]
        require_finite(name, embeddings, "fp32")
        return Batch(embeddings, batch.targets)

    return Operation(embed, _TEXTS_SORTED)
