"""`nearest` among a million rows of 512 values, beside a product of tensors in memory."""

import time
from argparse import Namespace

import numpy as np
import torch

import tensorprep as tp
from benchmarks.harness import interleaved, print_table, server

ROWS, WIDTH = 1_000_000, 512


def main(options: Namespace) -> None:
    vectors = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
    with server():
        tp.run(tp.Pipeline(source=vectors, steps={"load": {}}), quiet=True)
    data, matrix, start = tp.open("data"), torch.from_numpy(vectors), time.perf_counter()
    data.nearest(matrix[7])
    first = time.perf_counter() - start
    work = {
        "nearest, by a vector": lambda: data.nearest(matrix[7]),
        "nearest, by an id": lambda: data.nearest("7"),
        "a tensor in memory": lambda: (matrix @ matrix[7] / matrix.norm(dim=1)).topk(5),
    }
    seconds = {"the first query": first} | interleaved(work, options.rounds)
    print_table(f"{ROWS:,} x {WIDTH}", ["way", "s"], seconds.items())
