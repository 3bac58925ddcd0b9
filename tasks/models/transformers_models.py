"""Vision models of Hugging Face's transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from tensorprep.errors import UsageError, missing_extra, some
from tensorprep.tasks.models.inputs import crop_share, image_inputs

try:
    import transformers
except ImportError:
    raise missing_extra("A Hugging Face vision model", "transformers", "hf") from None

_CONVNEXT_SQUASHES_FROM = 384


def inputs(folder: Path) -> dict[str, Any]:
    with quietly(folder):
        config = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    side, height, width = (config.size.get(key) for key in ("shortest_edge", "height", "width"))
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
    stats = (config.image_mean, config.image_std) if config.do_normalize else ([0] * 3, [1] * 3)
    resample = Image.Resampling(config.resample).name.lower()
    return image_inputs(size, crop, resample, *stats, squash=squash, floor=True)


class Features(nn.Module):
    """The pooled output where the checkpoint has a trained one, else the first token."""

    def __init__(self, model: Any, pooled: bool) -> None:
        super().__init__()
        self.model, self.pooled = model, pooled

    def forward(self, pixels: Tensor) -> Tensor:
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=pixels)
        pooled = output if isinstance(output, Tensor) else output.get("pooler_output")
        if self.pooled and pooled is not None:
            return pooled.flatten(1)
        states: Tensor = output.last_hidden_state
        return states.mean((2, 3)) if states.ndim == 4 else states[:, 0]


def build(folder: Path) -> nn.Module:
    return Features(*load_whole(folder))


def load_whole(folder: Path) -> tuple[Any, bool]:
    """The model, and whether its pooler is trained."""
    with quietly(folder):
        model, report = transformers.AutoModel.from_pretrained(
            folder, output_loading_info=True, trust_remote_code=False, dtype="float32"
        )
    # transformers fills what a checkpoint lacks with random values.
    missing = [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]
    if needed := sorted(key for key in missing if "pooler" not in key):
        raise UsageError(f"{folder} lacks weights for {some(needed)}. Choose another model.")
    return model, not missing


@contextmanager
def quietly(folder: Path) -> Iterator[None]:
    """Load without reports of the dropped classifier, and explain a model that cannot be used."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (ValueError, OSError, KeyError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"Cannot load the model in {folder}: {cause} Choose another.") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
