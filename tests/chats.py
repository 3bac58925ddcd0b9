"""Conversations, and a small language model with SmolLM2's tokenizer and template."""

import json
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import torch

import tensorprep as tp
from tests.helpers import write_lines

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOCK = Path(find_spec("trl").origin).with_name("chat_templates")
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells the weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where."}},
            "required": ["city"],
        },
    },
}
CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Oslo"}},
}


def turns(*texts, system=None):
    """The user and the assistant take turns."""
    roles = ("user", "assistant")
    first = [{"role": "system", "content": system}] if system else []
    return first + [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def conversation(number):
    """Each number gives another, of one or two rounds, and of its own length."""
    texts = [f"What is {number}?", f"It is {number}." + " Yes." * (number * 7 % 23)]
    return {"messages": turns(*texts, *["Sure?", "Quite."] * (number % 2), system="Be brief.")}


def pair(number):
    return {
        "prompt": f"Name {number}.",
        "chosen": f"It is {number}.",
        "rejected": "No " * number + "idea.",
    }


def write_rows(rows, path="chats.jsonl"):
    return write_lines(path, map(json.dumps, rows))


def chatting(rows, *, below=None, pipeline=None, **settings):
    """A pipeline with a chat step that has these settings. All its rows are for training."""
    steps = {"load": {}, "chat": {"model": SMOL} | settings} | (below or {})
    options = {"split": {"train": 1}, "max_rejected": 1, "max_removed": 1} | (pipeline or {})
    return tp.Pipeline(source=write_rows(rows), steps=steps, **options)


@cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


def learnt(labels):
    """The text of each stretch of labels."""
    runs = groupby(labels.tolist(), lambda label: label != -100)
    return [tokenizer().decode(list(run)) for is_learnt, run in runs if is_learnt]


def rejections(data):
    return [row["reason"] for row in data.summary["rejected"]]


def small_model(folder="model", seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer()),
        num_hidden_layers=1,
        max_position_embeddings=256,
        initializer_range=0.5,
        tie_word_embeddings=True,
        **sizes,
    )
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(Path(folder).absolute())
