"""Utterances with transcripts, in batches of like lengths, and wav2vec2's word error rate on them.

Usage: python examples/speech.py AN4_FOLDER
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import AutoModelForCTC, AutoProcessor

import tensorprep as tp

MODEL = "facebook/wav2vec2-base-960h"


def pipeline(folder: str) -> tp.Pipeline:
    """A CSV file with these two columns would do as well."""
    lines = Path(folder, "etc/an4_test.transcription").read_text().splitlines()
    parts = [line.rstrip(")").split(" (") for line in lines]
    rows = [{"audio": f"{name}.wav", "text": text} for text, name in parts]
    return tp.Pipeline(
        name="an4",
        source={"data": rows, "fields": ["audio", "text"], "root": folder},
        steps={"audio": {"use": "load"}, "text": {"use": "load"}},
        loaders={"column": "audio", "target": "text", "pad": 0, "bucket": True, "budget": 480_000},
    )


def utterances(data) -> Iterable[tuple[torch.Tensor, str]]:
    """This model was trained without padding, and so gets each alone."""
    for (sounds, lengths), texts in data.loader():
        yield from ((own[:n], text) for own, n, text in zip(sounds, lengths, texts, strict=True))


@torch.no_grad()
def word_error_rate(pairs: Iterable[tuple[torch.Tensor, str]]) -> float:
    processor, model = AutoProcessor.from_pretrained(MODEL), AutoModelForCTC.from_pretrained(MODEL)
    errors = words = 0
    for sound, text in pairs:
        logits = model(**processor(sound.numpy(), sampling_rate=16_000, return_tensors="pt")).logits
        errors += edit_distance(processor.decode(logits[0].argmax(1)).split(), text.split())
        words += len(text.split())
    return errors / words


def edit_distance(heard: list[str], said: list[str]) -> int:
    costs = list(range(len(said) + 1))
    for row, word in enumerate(heard, 1):
        above, costs = costs, [row]
        for at, other in enumerate(said):
            costs.append(min(above[at] + (word != other), above[at + 1] + 1, costs[at] + 1))
    return costs[-1]


if __name__ == "__main__":
    print(f"Word error rate: {word_error_rate(utterances(tp.run(pipeline(sys.argv[1])))):.1%}")
