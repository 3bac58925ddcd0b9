"""Embed texts in ONNX Runtime."""

import numpy as np
import torch

from tensorprep.storage.batch import Batch
from tensorprep.tasks.core.operation import Operation, RowInfo, as_texts
from tensorprep.tasks.models.onnx.texts import TextGraph
from tensorprep.tasks.models.pieces import Pieces
from tensorprep.tasks.steps.embed.run import require_finite, wrong_input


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
        embeddings = torch.cat(parts)[np.concatenate(order).argsort()]
        require_finite(name, embeddings, "fp32")
        return Batch(pieces.averaged(embeddings), batch.targets)

    return Operation(embed, rows_wanted)
