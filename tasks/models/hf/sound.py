"""Speech and audio models of Hugging Face's transformers."""

from bisect import bisect_left
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tensorprep.tasks.models.hf.base import load_whole, quietly, transformers

_MOST_SECONDS = 30  # what Whisper hears at once; for the others, attention would outgrow memory
_LEAST_SECONDS = 0.025  # one step of wav2vec2
_TAIL_SECONDS = 0.25  # more than an extractor drops in rounding to whole frames


def samples_heard(folder: Path) -> int | None:
    """Return the length at which the model's extractor cuts sound off, or None if it does not."""
    extractor = _extractor(folder)
    rate, most = extractor.sampling_rate, _usual_piece(extractor)
    noise = np.random.default_rng(0).uniform(-1, 1, most).astype(np.float32)

    def features(length: int) -> Tensor:
        made = extractor([noise[:length]], sampling_rate=rate, return_tensors="pt")
        values: Tensor = made[extractor.model_input_names[0]]
        return values

    whole, tail = features(most), round(_TAIL_SECONDS * rate)

    def is_all(length: int) -> bool:
        return torch.equal(features(length), whole)

    if most <= 2 * tail or not is_all(most - tail):
        return None
    return bisect_left(range(most - tail), True, lo=tail, key=is_all)


def _extractor(folder: Path) -> Any:
    with quietly():
        return transformers.AutoFeatureExtractor.from_pretrained(folder)


def _usual_piece(extractor: Any) -> int:
    return int(getattr(extractor, "n_samples", None) or _MOST_SECONDS * extractor.sampling_rate)


class _PrivateDraws(TorchFunctionMode):
    """Keeps LayerDrop's draws, which happen even in eval mode, off the global generator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.rand and args == ([],) and not kwargs:
            return torch.rand([], generator=torch.Generator())
        return func(*args, **kwargs or {})


class SoundFeatures(nn.Module):
    """Embeds sounds as the mean of the last states over time. A batch's sounds have one length."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.extractor = _extractor(folder)
        model = load_whole(folder, transformers.AutoModel, unused="masked_spec_embed")[0]
        self.model = model.encoder if model.config.is_encoder_decoder else model
        self._rate = self.extractor.sampling_rate
        # An extractor with a fixed length pads to that, whatever the batch.
        self._fixed = getattr(self.extractor, "n_samples", None)

    def forward(self, sounds: Tensor, piece_samples: int | None = None) -> Tensor:
        length = max(sounds.shape[1], round(_LEAST_SECONDS * self._rate))
        sounds = nn.functional.pad(sounds, (0, length - sounds.shape[1]))
        count = -(-length // (piece_samples or _usual_piece(self.extractor)))
        return torch.stack([self._mean(piece) for piece in sounds.tensor_split(count, 1)]).mean(0)

    def _mean(self, sounds: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # Whisper's extractor computes in torch
            inputs = self.extractor(
                [*sounds.cpu().numpy()], sampling_rate=self._rate, return_tensors="pt"
            )
        features = inputs[self.model.main_input_name].to(sounds.device)
        with _PrivateDraws():
            states: Tensor = self.model(features).last_hidden_state
        heard = -(-states.shape[1] * sounds.shape[1] // (self._fixed or sounds.shape[1]))
        return states[:, :heard].float().mean(1)
