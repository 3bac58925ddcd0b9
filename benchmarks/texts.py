"""Tokenising for gpt2, and loaders of tokens. Speeches are long rows, and banking77 short ones."""

import json
import shutil
import statistics
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, DataCollatorWithPadding

import tensorprep as tp
from benchmarks.harness import TENSORPREP, interleaved, measure, print_table, server

MODEL, LENGTH, BATCH = "openai-community/gpt2", 1024, 64
STEPS = {"load": {}, "tokens": {"use": "tokenise", "model": MODEL}}
EPOCH = "import tensorprep as tp\nfor _ in tp.open('many').loader('train', pack=1024): pass"


def main(options: Namespace) -> None:
    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    tokenizer.model_max_length = 2**31
    speeches = [path.read_text().strip() for path in sorted(options.texts.glob("speeches/*.txt"))]
    dialect = pyarrow.csv.ParseOptions(newlines_in_values=True)
    table = pyarrow.csv.read_csv(options.texts / "banking77/train.csv", parse_options=dialect)
    questions = [text.strip() for text in table["text"].to_pylist()]
    with server():
        sets = {"long": _copies(speeches, 2), "short": _copies(questions, 20)}
        rows = [_tokenising(name, own, tokenizer, options.rounds) for name, own in sets.items()]
        headings = ["rows", "tensorprep", "tokenizers", "transformers", "datasets.map", "share"]
        print_table("Tokenising, tokens/s", headings, rows)
        _loaders(questions, tokenizer, options.rounds)
        _memory(speeches)


def _copies(texts: list[str], count: int) -> list[str]:
    """Each differs, since tensorprep would tokenise equal texts once."""
    return [f"{text} {number}" for number in range(count) for text in texts]


def _pipeline(name: str, texts: list[str]) -> str:
    pyarrow.parquet.write_table(pa.table({"text": texts}), f"{name}.parquet")
    source = {"path": f"{name}.parquet", "text": "text"}
    (path := Path(f"{name}.yaml")).write_text(
        json.dumps({"source": source, "steps": STEPS, "split": {"train": 1}})
    )
    return path.name


def _tokenising(name: str, texts: list[str], tokenizer: Any, rounds: int) -> list[Any]:
    """Each tool in batches of 1,000. Ours and `datasets` also read and write their files."""
    pipeline, batches = (
        _pipeline(name, texts),
        [texts[n : n + 1000] for n in range(0, len(texts), 1000)],
    )
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(f"hf-{name}")
    own_seconds = []

    def ours() -> None:
        shutil.rmtree(f"store-{name}", ignore_errors=True)
        summary = tp.run(pipeline, store=f"store-{name}", quiet=True).summary
        own_seconds.append(summary["steps"]["tokens"]["seconds"])

    def bare() -> None:
        for batch in batches:
            [each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(batch)]

    seconds = interleaved(
        {
            "ours": ours,
            "bare": bare,
            "transformers": lambda: deque(map(tokenizer, batches), 0),
            "datasets": lambda: _tokenised(datasets.load_from_disk(f"hf-{name}"), tokenizer),
        },
        rounds,
    ) | {"ours": statistics.median(own_seconds[1:])}
    tokens = sum(map(len, tp.open(name, store=f"store-{name}")["tokens"]))
    rates = [tokens / each for each in seconds.values()]
    return [f"{len(texts):,} {name}", *rates, f"{rates[0] / rates[1]:.0%}"]


def _tokenised(texts: Any, tokenizer: Any) -> Any:
    def tokenise(batch: dict[str, list[str]]) -> Any:
        return tokenizer(batch["text"], return_attention_mask=False)

    return texts.map(tokenise, batched=True, remove_columns="text", load_from_cache_file=False)


def _loaders(questions: list[str], tokenizer: Any, rounds: int) -> None:
    short, long = (
        tp.run(_pipeline("plain", questions), quiet=True),
        tp.open("long", store="store-long"),
    )
    theirs = _tokenised(datasets.Dataset.from_dict({"text": questions}), tokenizer)
    stream = [token for row in long["tokens"] for token in [*row.tolist(), tokenizer.eos_token_id]]
    blocks = [stream[at : at + LENGTH] for at in range(0, len(stream) - LENGTH, LENGTH)]
    packed = datasets.Dataset.from_dict({"input_ids": blocks})
    shuffled: Callable[..., Iterable[Any]] = partial(DataLoader, shuffle=True)
    pairs = {
        "padded": (
            short.loader("train", pad=0, batch_size=BATCH),
            shuffled(theirs, BATCH, collate_fn=DataCollatorWithPadding(tokenizer)),
        ),
        "bucketed": (short.loader("train", pad=0, bucket=True, batch_size=BATCH), None),
        "packed": (
            long.loader("train", pack=LENGTH, batch_size=8),
            shuffled(packed, 8, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False)),
        ),
    }
    rows = []
    for way, (ours, peer) in pairs.items():
        epochs = {"ours": ours, "peer": peer or pairs["padded"][1]}
        seconds = interleaved(
            {tool: partial(deque, own, 0) for tool, own in epochs.items()}, rounds
        )
        tokens = len(stream) if way == "packed" else sum(map(len, short["tokens"]))
        padding = 1 - tokens / sum(inputs.values.numel() for inputs, _ in ours)
        rates = [tokens / each for each in seconds.values()]
        rows.append([way, *rates, rates[0] / rates[1], f"{padding:.2%}"])
    print_table("Loaders, tokens/s", ["way", "tensorprep", "datasets", "lead", "padding"], rows)


def _memory(speeches: list[str]) -> None:
    rows = []
    for copies in (3, 30):
        Path("many").mkdir(exist_ok=True)
        for number, text in enumerate(_copies(speeches, copies)):
            Path(f"many/{number}.txt").write_text(text)
        Path("many.yaml").write_text(json.dumps({"source": "many", "steps": STEPS}))
        shutil.rmtree(".tensorprep", ignore_errors=True)
        run, epoch = measure(*TENSORPREP, "run", "many.yaml"), measure(sys.executable, "-c", EPOCH)
        rows.append([copies * len(speeches), run.seconds, run.megabytes, epoch.megabytes])
    print_table("Memory", ["speeches", "first run, s", "its peak MB", "an epoch's peak MB"], rows)
