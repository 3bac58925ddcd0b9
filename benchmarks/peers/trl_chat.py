"""Prepare conversations as SFTTrainer does, and print its seconds and what its packing pads."""

import sys
import time

import datasets
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer, pack_dataset

file, model, length, processes = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model)
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
network = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
args = SFTConfig(
    "out",
    assistant_only_loss=True,
    max_length=None,
    bf16=False,
    dataset_num_proc=int(processes) if processes != "1" else None,
)
start = time.perf_counter()
rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir="trl-cache")
prepared = SFTTrainer(network, args, train_dataset=rows, processing_class=tokenizer).train_dataset
seconds = time.perf_counter() - start
tokens = prepared.select_columns("input_ids")
print(seconds, len(pack_dataset(tokens, int(length), "bfd")))
