"""Tokenise text files, pack them into sequences of 1,024, and train distilgpt2 for a few steps.

Usage: python examples/language_model.py FOLDER_OF_TEXT_FILES
"""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from transformers import AutoModelForCausalLM

import tensorprep as tp


def pipeline(folder: str) -> tp.Pipeline:
    return tp.Pipeline(
        source=folder,
        steps={"load": {}, "tokens": {"use": "tokenise", "model": "openai-community/gpt2"}},
        loaders={"pack": 1024, "batch_size": 1},
    )


def losses(batches: Iterable[tuple[tp.Packed, torch.Tensor]]) -> Iterator[float]:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for packed, targets in batches:
        loss = model(**packed.kwargs, labels=targets).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    for loss in losses(islice(tp.run(pipeline(sys.argv[1])).loader("train"), 5)):
        print(f"loss {loss:.2f}")
