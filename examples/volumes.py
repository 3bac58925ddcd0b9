"""Train a small 3-D network to segment volumes, on patches that favour the foreground.

Usage: python examples/volumes.py FOLDER    (with imagesTr/ and labelsTr/, as in the Decathlon)
"""

import sys
from collections.abc import Iterator

import torch
from torch import nn

import tensorprep as tp


def pipeline(folder: str) -> tp.Pipeline:
    return tp.Pipeline(
        source=folder,
        steps={
            "scan": {"use": "load", "spacing": [1, 1, 1]},
            "normalise": {"stats": "row"},
            "mask": {"use": "load"},
        },
        loaders={
            "column": "normalise",
            "target": "mask",
            "patch": [32, 32, 32],
            "foreground": 0.5,
            "batch_size": 4,
        },
    )


def losses(data, epochs: int = 3) -> Iterator[float]:
    """Yield the mean loss of each epoch."""
    channels = data["normalise"].shape[1]
    classes = 1 + max(int(mask.max()) for mask in data["mask"])
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv3d(channels, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, classes, 3, padding=1)
    )
    optimiser, loader = torch.optim.Adam(model.parameters(), lr=1e-2), data.loader("train")
    for _ in range(epochs):
        total = 0.0
        for patches, masks in loader:
            optimiser.zero_grad()
            (loss := nn.functional.cross_entropy(model(patches), masks)).backward()
            optimiser.step()
            total += loss.item()
        yield total / len(loader)


if __name__ == "__main__":
    print(*losses(tp.run(pipeline(sys.argv[1]))))
