"""Fine-tune SmolLM2 on conversations, packed whole, with the loss on the assistant's turns alone.

Usage: python examples/chat.py CONVERSATIONS.json
"""

import sys

from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import tensorprep as tp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pipeline(file: str) -> tp.Pipeline:
    """The file may have messages, ShareGPT's or Alpaca's layout, or prompts and completions."""
    steps = {"load": {}, "chat": {"model": MODEL, "max_tokens": 512}}
    return tp.Pipeline(source=file, steps=steps, loaders={"pack": 512})


def trainer(data, steps: int = 10) -> Trainer:
    args = TrainingArguments(
        "chat-model", max_steps=steps, per_device_train_batch_size=1, logging_steps=1
    )
    return Trainer(AutoModelForCausalLM.from_pretrained(MODEL), args, **data.for_trainer())


if __name__ == "__main__":
    trainer(tp.run(pipeline(sys.argv[1]))).train()
