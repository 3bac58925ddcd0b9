"""One shuffled epoch in batches of 256, in this process."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import tensorprep as tp
from benchmarks.harness import TENSORPREP, interleaved, measure, print_table, server

BATCH = 256


def main(options: Namespace) -> None:
    generator = np.random.default_rng(0)
    sets = {
        "floats": generator.random((100_000, 512), np.float32),
        "images": generator.integers(0, 256, (50_000, 3, 32, 32), np.uint8),
    }
    for name, inputs in sets.items():
        targets = np.arange(len(inputs)) % 10
        np.savez(f"{name}.npz", inputs=inputs, targets=targets)
        # A step of one's own leaves a file for each partition, as `embed` does.
        Path("steps.py").write_text("def same(batch):\n    return batch\n")
        steps = (
            "{load: {keep: false}, same: {use: 'steps:same'}}"
            if name == "floats"
            else "{load: {}, normalise: {}}"
        )
        Path(f"{name}.yaml").write_text(f"source: {name}.npz\nsplit: {{train: 1}}\nsteps: {steps}")
        with server():
            measure(*TENSORPREP, "run", f"{name}.yaml")
        data, stock = tp.open(name), TensorDataset(torch.tensor(inputs), torch.tensor(targets))
        loaders: dict[str, Iterable[Any]] = {
            "tensorprep": data.loader("train", data.columns[0], batch_size=BATCH),
            "tensorprep mapped": _mapped(data.loader("train", data.columns[0], batch_size=BATCH)),
            "TensorDataset": DataLoader(stock, BATCH, shuffle=True),
            "datasets": _datasets(name, inputs, targets),
            "LitData": _litdata(name, inputs, targets),
        }
        if name == "images":
            mean, std = (value.float().view(3, 1, 1) for value in data.stats().values())
            loaders["tensorprep, normalised"] = data.loader("train", batch_size=BATCH)
            collate = partial(_normalised, mean=mean, std=std)
            loaders["TensorDataset, normalised"] = DataLoader(
                stock, BATCH, True, collate_fn=collate
            )
        epochs = {tool: partial(deque, loader, 0) for tool, loader in loaders.items()}
        seconds = interleaved(epochs, options.rounds)
        rows = [
            (
                tool,
                len(inputs) / s,
                s / seconds["tensorprep, normalised" if "," in tool else "tensorprep"],
            )
            for tool, s in seconds.items()
        ]
        print_table(
            f"{inputs.dtype}{list(inputs.shape)}", ["tool", "rows/s", "tensorprep's lead"], rows
        )


def _mapped(loader: Iterable[Any]) -> Iterable[Any]:
    """As if the column were over the size up to which a loader keeps it in memory."""
    with patch("tensorprep.tasks.loaders.dataset.JOINED_BYTES", 0):
        deque(loader, 0)
    return loader


def _normalised(samples: list[Any], mean: torch.Tensor, std: torch.Tensor) -> Any:
    inputs, targets = torch.utils.data.default_collate(samples)
    return (inputs / 255 - mean) / std, targets


def _datasets(name: str, inputs: np.ndarray, targets: np.ndarray) -> Iterable[Any]:
    import datasets
    import pyarrow as pa

    datasets.disable_progress_bars()
    flat = pa.FixedSizeListArray.from_arrays(inputs.reshape(-1), inputs[0].size)  # its fastest form
    datasets.Dataset(pa.table({"inputs": flat, "targets": targets})).save_to_disk(f"hf-{name}")
    stored = datasets.load_from_disk(f"hf-{name}").with_format("torch")
    order = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(stored), BATCH, False)
    return DataLoader(stored, None, sampler=order)


def _litdata(name: str, inputs: np.ndarray, targets: np.ndarray) -> Iterable[Any]:
    import litdata
    from litdata.streaming import Cache

    cache = Cache(f"lit-{name}", chunk_bytes="64MB")
    for row, (values, target) in enumerate(zip(inputs, targets.tolist(), strict=True)):
        cache[row] = torch.from_numpy(values), target
    cache.done()
    cache.merge()
    stored = litdata.StreamingDataset(f"lit-{name}", shuffle=True)
    return litdata.StreamingDataLoader(stored, batch_size=BATCH)
