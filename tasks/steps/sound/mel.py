"""Log-mel spectrograms with librosa's conventions."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from tensorprep.storage.keys import Array

if TYPE_CHECKING:
    from torch import Tensor

# Slaney's scale is linear up to a knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_E = 1000, 15, 27 / np.log(6.4)
_SILENCE = 1e-10
_VALUES_AT_ONCE = 2**20


def log_mel(sound: Tensor, rate: int, window: int, hop: int, mels: int) -> Tensor:
    """[mels, columns]. Each column is centred on its time, with zeros beyond the ends."""
    import torch

    filters, taper = torch.from_numpy(mel_filters(rate, window, mels)), torch.hann_window(window)
    margins = window // 2, max(window // 2, window - window // 2 - len(sound))
    columns = torch.nn.functional.pad(sound, margins).unfold(0, window, hop)
    spectra = (torch.fft.rfft(own * taper) for own in columns.split(_VALUES_AT_ONCE // window + 1))
    powers = [filters @ (own.real.square() + own.imag.square()).T for own in spectra]
    return torch.cat(powers, dim=1).clamp_(min=_SILENCE).log10_().mul_(10)


@lru_cache(8)
def mel_filters(rate: int, window: int, mels: int) -> Array:
    """A triangle of unit area for each band, over the frequencies of a window."""
    top = rate / 2 / _KNEE_HERTZ
    steps = np.linspace(0, min(top, 1) * _KNEE_MELS + np.log(max(top, 1)) * _MELS_PER_E, mels + 2)
    growth = np.exp((steps - _KNEE_MELS).clip(min=0) / _MELS_PER_E)
    edges = _KNEE_HERTZ * (steps / _KNEE_MELS).clip(max=1) * growth
    hertz = np.fft.rfftfreq(window, 1 / rate)
    corners = (edges[band : band + 3] for band in range(mels))
    triangles = [np.interp(hertz, own, [0, 2 / (own[2] - own[0]), 0]) for own in corners]
    return np.array(triangles, np.float32)
