"""One vector for each row of a table that has a photo, a text and some numbers.

Usage: python examples/mixed_table.py TABLE    (with the columns file_name, caption and label)
"""

import sys

import torch
from torch import Tensor

import tensorprep as tp


@tp.step
def join(photo: Tensor, note: Tensor, numbers: Tensor) -> Tensor:
    return torch.cat([photo, note, numbers], dim=1)


def pipeline(table: str) -> tp.Pipeline:
    fields = {"photo": "file_name", "note": "caption", "numbers": {"as": "features"}}
    steps = {
        "photo": {"use": "load"},
        "pixels": {"use": "normalise"},
        "looks": {"use": "embed"},
        "note": {"use": "load"},
        "meaning": {"use": "embed"},
        "numbers": {"use": "load"},
        "scaled": {"use": "normalise"},
        "joined": {"use": join, "input": ["looks", "meaning", "scaled"]},
    }
    return tp.Pipeline(source={"path": table, "fields": fields}, steps=steps)


if __name__ == "__main__":
    print(tp.run(pipeline(sys.argv[1]))["joined"].shape)
