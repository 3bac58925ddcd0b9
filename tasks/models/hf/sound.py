"""Speech and audio models of Hugging Face's transformers."""

from pathlib import Path

import torch
from torch import Tensor, nn

from tensorprep.tasks.models.hf.base import load_whole, quietly, transformers

_MOST_SECONDS = 30  # what Whisper hears at once; for the others, attention would outgrow memory
_LEAST_SECONDS = 0.025  # one step of wav2vec2


class SoundFeatures(nn.Module):
    """The mean of the last states over time. It gets sounds of one length, and so pads none."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        with quietly():
            self.extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        model = load_whole(folder, transformers.AutoModel, unused="masked_spec_embed")[0]
        self.model = model.encoder if model.config.is_encoder_decoder else model
        self._rate = self.extractor.sampling_rate
        # An extractor with a fixed length pads to that, whatever the batch.
        self._fixed = getattr(self.extractor, "n_samples", None)

    def forward(self, sounds: Tensor) -> Tensor:
        length = max(sounds.shape[1], round(_LEAST_SECONDS * self._rate))
        sounds = nn.functional.pad(sounds, (0, length - sounds.shape[1]))
        count = -(-length // (self._fixed or _MOST_SECONDS * self._rate))
        return torch.stack([self._mean(piece) for piece in sounds.tensor_split(count, 1)]).mean(0)

    def _mean(self, sounds: Tensor) -> Tensor:
        inputs = self.extractor(
            [*sounds.cpu().numpy()], sampling_rate=self._rate, return_tensors="pt"
        )
        states: Tensor = self.model(
            inputs[self.model.main_input_name].to(sounds.device)
        ).last_hidden_state
        heard = -(-states.shape[1] * sounds.shape[1] // (self._fixed or sounds.shape[1]))
        return states[:, :heard].float().mean(1)
