"""Load a model of transformers whole and quietly. Importing this asks for the extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorprep.errors import UsageError, missing_extra, some

try:
    import transformers as transformers
except ImportError:
    raise missing_extra("A Hugging Face model", "transformers", "hf") from None


def load_whole(
    folder: Path, loader: Any, part: str = "", unused: str = "pooler", dtype: str = "float32"
) -> tuple[Any, bool]:
    """Load a model or a `part` of it, and return it with whether its pooler is trained.

    Missing weights are an error, unless their names contain `unused`.
    """
    with quietly():
        model, report = loader.from_pretrained(
            folder, output_loading_info=True, trust_remote_code=False, dtype=dtype
        )
    # transformers fills what a checkpoint lacks with random values.
    missing = [
        key
        for key in report["missing_keys"]
        if key.startswith(part) and not key.endswith("num_batches_tracked")
    ]
    if needed := sorted(key for key in missing if unused not in key):
        raise UsageError(f"{folder} lacks weights for {some(needed)}. Choose another model.")
    return model.get_submodule(part), not missing


@contextmanager
def quietly() -> Iterator[None]:
    """Load without progress bars, and without reports of the dropped classifier."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
