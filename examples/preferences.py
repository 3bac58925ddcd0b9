"""Train SmolLM2 with DPO on preference pairs. The reference model's scores come from the store.

Usage: python examples/preferences.py PAIRS.json
"""

import sys

from trl import DPOConfig, DPOTrainer

import tensorprep as tp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pipeline(file: str) -> tp.Pipeline:
    steps = {"load": {}, "chat": {"model": MODEL}, "logprobs": {"model": MODEL}}
    return tp.Pipeline(source=file, steps=steps)


def trainer(data, steps: int = 10) -> DPOTrainer:
    args = DPOConfig(
        "dpo-model", max_steps=steps, per_device_train_batch_size=1, logging_steps=1, bf16=False
    )
    return DPOTrainer(MODEL, args=args, **data.for_trainer())


if __name__ == "__main__":
    trainer(tp.run(pipeline(sys.argv[1]))).train()
