"""Vision models of Hugging Face's transformers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tensorprep.errors import UsageError
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.models.files import read_config, read_json
from tensorprep.tasks.models.hf.base import load_whole, quietly, transformers
from tensorprep.tasks.models.inputs import crop_share, image_inputs
from tensorprep.tasks.models.pieces import Pieces, Window

_CONVNEXT_SQUASHES_FROM = 384
_CLASS_TOKEN = re.compile(r"(cls|class)_?(token|emb)")
# Where AutoModel has no part that takes images: the class to load, and that part of it.
_ENCODERS = {
    "perceiver": ("AutoModelForImageClassification", "perceiver"),
    "vision-encoder-decoder": ("VisionEncoderDecoderModel", "encoder"),
}


def inputs(folder: Path) -> dict[str, Any]:
    """Read the size, crop and statistics from a processor's config, as most processors use it.

    `checks.fitting_inputs` finds out whether this one does.
    """
    config = _saved_processor(folder)
    sizes = getattr(config, "size", None) or {}
    side, height, width = (sizes.get(key) for key in ("shortest_edge", "height", "width"))
    if height and width:
        size, crop, squash = [height, width], 1.0, True
    elif side and getattr(config, "crop_pct", None):
        squash = side >= _CONVNEXT_SQUASHES_FROM
        size, crop = [side, side], 1.0 if squash else config.crop_pct
    else:
        size, crop, squash = [side or 224] * 2, 1.0, False
    if getattr(config, "do_center_crop", False):
        cropped = [config.crop_size["height"], config.crop_size["width"]]
        size, crop = cropped, crop_share(cropped[0], max(size[0], cropped[0]))
    mean, std = (getattr(config, part, None) for part in ("image_mean", "image_std"))
    if not getattr(config, "do_normalize", False) or mean is None or std is None:
        mean, std = [0] * 3, [1] * 3
    resample = getattr(config, "resample", None)
    filter = "bilinear" if resample is None else Image.Resampling(resample).name.lower()
    mean, std = np.broadcast_arrays(np.atleast_1d(mean), std)
    return image_inputs(size, min(crop, 1), filter, [*mean], [*std], squash=squash, floor=True)


def recipe(folder: Path) -> dict[str, Any]:
    saved = read_json(folder / "processor_config.json").get("image_processor")
    settings = {
        "class": type(_saved_processor(folder)).__name__,
        "config": saved or read_json(folder / "preprocessor_config.json"),
    }
    channels = read_config(folder).get("num_channels", 3)
    return {"library": "transformers", "settings": settings, "channels": channels}


def image_processor(settings: dict[str, Any]) -> Any:
    with quietly():
        return getattr(transformers, settings["class"]).from_dict(settings["config"])


def _saved_processor(folder: Path) -> Any:
    try:
        with quietly():
            return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError, KeyError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"Cannot load the model in {folder}: {cause} Choose another.") from error


class Features(nn.Module):
    """Embeds images as the trained pooled output, else the class token, else the mean state."""

    def __init__(self, folder: Path, packed: dict[str, Any] | None) -> None:
        super().__init__()
        self._kind, self.packed = read_config(folder).get("model_type", ""), packed
        loader, part = _ENCODERS.get(self._kind, ("AutoModel", ""))
        self.model, self._is_pooled = load_whole(folder, getattr(transformers, loader), part)
        self._has_class_token = any(map(_CLASS_TOKEN.search, self.model.state_dict()))
        self.corrections: dict[str, Any] = {}  # complete once it has run
        if self._kind == "vit_mae":  # it hides random patches, even in eval mode
            self.model.config.mask_ratio = self.corrections["mask_ratio"] = 0.0

    def forward(self, rows: Tensor) -> Tensor:
        output = getattr(self.model, "get_image_features", self.model)(**self._arguments(rows))
        pooled = output if isinstance(output, Tensor) else output.get("pooler_output")
        if self._is_pooled and pooled is not None:
            return pooled.flatten(1)
        states: Tensor = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        if self._has_class_token:
            return states[:, 0]
        self.corrections["pooling"] = "mean"
        return states.mean(1)

    def _arguments(self, rows: Tensor) -> dict[str, Tensor]:
        if self.packed:
            return _unpack(rows, self.packed)
        if self._kind == "vit_mae":  # rising noise keeps the patches in their order
            patches = torch.arange(self.model.embeddings.patch_embeddings.num_patches).to(rows)
            return {"pixel_values": rows, "noise": patches.expand(rows.shape[0], -1)}
        return {"inputs" if self._kind == "perceiver" else "pixel_values": rows}


def _unpack(rows: Tensor, forms: Mapping[str, Any]) -> dict[str, Tensor]:
    """Split rows that `processors.pack` made back into the processor's named outputs."""
    names = sorted(forms)
    pieces = rows.split([torch.Size(forms[name]["shape"]).numel() for name in names], dim=1)
    return {
        name: piece.reshape(-1, *forms[name]["shape"]).to(getattr(torch, forms[name]["dtype"]))
        for name, piece in zip(names, pieces, strict=True)
    }


def described(model: torch.nn.Module, card: Card, text: str) -> Tensor | None:
    """Embed a text with the text side of a model such as CLIP. Return None if it has none."""
    if not hasattr(whole := getattr(model, "model", None), "get_text_features") or whole is None:
        return None
    try:
        with quietly():
            tokenizer = transformers.AutoTokenizer.from_pretrained(card.name, revision=card.commit)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise UsageError(f"Cannot load the tokenizer of {card.name}: {cause}.") from None
    # transformers makes an empty tokenizer for a folder that has none.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{card.name} has no tokenizer. Save it there with save_pretrained().")
    # SigLIP was trained on padded texts, and CLIP does not look past a text's end.
    length = whole.config.text_config.max_position_embeddings
    pieces = Pieces(
        [text], Window(length, lambda texts: [*map(len, tokenizer(texts, verbose=False).input_ids)])
    )
    tokens = tokenizer(
        pieces.texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    with torch.no_grad():
        output = whole.get_text_features(**tokens)
    vectors: Tensor = output if isinstance(output, Tensor) else output.pooler_output
    return torch.as_tensor(pieces.averaged(vectors.float())[0])
