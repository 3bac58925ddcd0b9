"""Decoding and embedding on the best device here, beside the usual script, and how they agree."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from benchmarks.bare import (
    CORES,
    DEVICE,
    Embedding,
    by_script,
    resnet18,
    worst_cosine,
    write_photos,
)
from benchmarks.harness import interleaved, print_table


def main(options: Namespace) -> None:
    on_cpu, folder, made = DEVICE == "cpu", Path("photos"), {}
    files = write_photos(folder, 32 * CORES if on_cpu else 4096)
    ways = {"script": partial(by_script, resnet18(), folder, workers=CORES)}
    for precision in ["fp32"] if on_cpu else ["fp32", "bf16", "fp16"]:
        ways[precision] = partial(Embedding(resnet18(), precision=precision), files)

    def keep(name: str) -> None:
        made[name] = ways[name]()

    seconds = interleaved({name: partial(keep, name) for name in ways}, options.rounds)
    rows = [
        (
            name,
            len(files) / own,
            seconds["script"] / own,
            f"{worst_cosine(made[name], made['script']):.5f}",
        )
        for name, own in seconds.items()
    ]
    print_table(f"On {DEVICE}", ["tool", "images/s", "times the script", "worst cosine"], rows)
