from pathlib import Path

import own_helpers
import torch

import tensorprep as tp


def darken(row):
    return row // torch.randint(1, 5, ()).item()


@tp.step(files="gain.txt")
def scaled(batch, amount):
    gain = int(Path(__file__).with_name("gain.txt").read_text())
    return own_helpers.shift(batch.flatten(1).float()) * gain * amount


@tp.step(version=2)
def drawn(batch, labels, seeds):
    return batch[:, :2] + seeds[:, None] % 1000, labels * 10 + seeds % 7
