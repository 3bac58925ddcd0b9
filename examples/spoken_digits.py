"""Classify spoken words by their spectrograms, and test on a speaker whom the model has not heard.

Usage: python examples/spoken_digits.py FOLDER    (of files named DIGIT_SPEAKER_TAKE.wav)
"""

import sys

import torch
from torch import nn

import tensorprep as tp

MELS = 40


def pipeline(folder: str) -> tp.Pipeline:
    return tp.Pipeline(
        source={"path": folder, "pattern": "{label}_{group}_*.wav"},
        split={"train": 0.75, "test": 0.25},
        steps={
            "load": {"rate": 8000, "seconds": 1},
            "spectrogram": {"mels": MELS},
            "normalise": {},
        },
    )


def accuracy(data, epochs: int = 8) -> float:
    model = nn.Sequential(
        *(nn.Conv1d(MELS, 64, 5, 2), nn.BatchNorm1d(64), nn.ReLU()),
        *(nn.Conv1d(64, 64, 5, 2), nn.BatchNorm1d(64), nn.ReLU()),
        *(nn.Conv1d(64, 64, 5), nn.AdaptiveMaxPool1d(1), nn.Flatten()),
        nn.Linear(64, len(data.classes)),
    )
    optimiser, loaders = torch.optim.Adam(model.parameters()), data.loaders()
    for _ in range(epochs):
        for spectrograms, digits in loaders["train"]:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(spectrograms), digits).backward()
            optimiser.step()
    hits = [model.eval()(own).argmax(1) == digits for own, digits in loaders["test"]]
    return torch.cat(hits).float().mean().item()


if __name__ == "__main__":
    print(f"Accuracy on other speakers: {accuracy(tp.run(pipeline(sys.argv[1]))):.2f}")
