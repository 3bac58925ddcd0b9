"""Prepare 100,000 conversations beside TRL, and pack them beside its `bfd`."""

import os
import shutil
import sys
import time
from argparse import Namespace
from collections import defaultdict
from pathlib import Path

from benchmarks.corpora import Writer, write_lines
from benchmarks.harness import PEERS, TENSORPREP, Cost, measure, median, print_table

ROWS, LENGTH = 100_000, 2048
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPELINE = f"""
source: chats.jsonl
split: {{train: 1}}
steps: {{load: {{}}, chat: {{model: {MODEL}}}}}
"""


def main(options: Namespace) -> None:
    writer = Writer(options.texts / "speeches")
    write_lines(Path("chats.jsonl"), ({"messages": writer.conversation()} for _ in range(ROWS)))
    Path("chats.yaml").write_text(PIPELINE)
    costs: dict[str, list[Cost]] = defaultdict(list)
    for _ in range(options.rounds):
        shutil.rmtree(".tensorprep", ignore_errors=True)
        costs["tensorprep, the whole process"].append(measure(*TENSORPREP, "run", "chats.yaml"))
        for processes in sorted({1, os.cpu_count() or 1}):
            shutil.rmtree("trl-cache", ignore_errors=True)
            cost = measure(
                sys.executable, PEERS / "trl_chat.py", "chats.jsonl", MODEL, LENGTH, processes
            )
            seconds, sequences = cost.output.split()[-2:]
            title = f"TRL with `dataset_num_proc={processes}`, without its start"
            costs[title].append(cost._replace(seconds=float(seconds)))
    rows = [(work, *median(runs)[:2]) for work, runs in costs.items()]
    print_table(f"{ROWS:,} conversations", ["work", "s", "peak MB"], rows)
    _packing(int(sequences))


def _packing(by_trl: int) -> None:
    import tensorprep as tp

    data, start = tp.open("chats"), time.perf_counter()
    loader = data.loader("train", pack=LENGTH, batch_size=1)
    next(iter(loader))
    seconds, tokens = time.perf_counter() - start, sum(map(len, data["chat.input_ids"]))
    counts = {"tensorprep": len(loader), "TRL's bfd": by_trl}
    rows = [(name, count, 100 - 100 * tokens / count / LENGTH) for name, count in counts.items()]
    print_table(
        f"{tokens:,} tokens in sequences of {LENGTH:,}", ["", "sequences", "% padding"], rows
    )
    print(f"\nThe first packed batch comes after {seconds:.2f} s.")
