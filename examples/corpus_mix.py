"""Clean two corpora of near copies and of a benchmark's texts, and train on a mix of them.

Usage: python examples/corpus_mix.py FOLDER_OF_SPEECHES BANKING77_TRAIN.csv BENCHMARK.jsonl
"""

import sys

from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import tensorprep as tp

MODEL = "distilbert/distilgpt2"


def pipeline(speeches: str, queries: str, benchmark: str) -> tp.Pipeline:
    parts = {"speeches": speeches, "queries": {"path": queries, "text": "text"}}
    return tp.Pipeline(
        name="corpus",
        source={"parts": parts, "label": "none"},
        steps={
            "load": {},
            "dedupe": {"jaccard": 0.8},
            "decontaminate": {"against": benchmark},
            "tokenise": {"model": MODEL},
        },
        loaders={"pack": 512, "whole": True, "mix": {"speeches": 0.7, "queries": 0.3}},
    )


def trainer(data, steps: int = 10) -> Trainer:
    args = TrainingArguments(
        "corpus-model", max_steps=steps, per_device_train_batch_size=1, logging_steps=1
    )
    return Trainer(AutoModelForCausalLM.from_pretrained(MODEL), args, **data.for_trainer())


if __name__ == "__main__":
    trainer(tp.run(pipeline(*sys.argv[1:]))).train()
