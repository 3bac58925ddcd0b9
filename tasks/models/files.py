"""Find, download and hash the files of a model."""

import json
import re
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from tensorprep.errors import TransientError, UsageError, explained
from tensorprep.storage import ptfile
from tensorprep.storage.index import Index
from tensorprep.storage.keys import digest
from tensorprep.storage.memo import FileMemo, hash_file

_SETTINGS = ("*.json", "*.txt", "*.model")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors", "*.pth", "*.pt", "*.bin")


def hub_folder(repository: str, revision: str | None, *, weights: bool = True) -> Path:
    """A model's folder in the Hugging Face cache, which is named after its commit."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        if repository.startswith("timm/"):  # two files are all of it, so no need to ask the Hub
            names = ["config.json", "model.safetensors"][: 1 + weights]
            cached = [try_to_load_from_cache(repository, n, revision=revision) for n in names]
            if all(isinstance(path, str) for path in cached):
                return Path(str(cached[0])).parent
        return _download(repository, revision, weights)
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise _no_such_model(repository) from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"{repository} has no revision '{revision}'. Check it.") from error
    except Exception as error:  # the Hub client passes on its HTTP library's errors
        response = getattr(error.__cause__ or error, "response", getattr(error, "response", None))
        if getattr(response, "status_code", None) in (401, 403, 404):
            raise _no_such_model(repository) from error
        raise TransientError(
            f"Cannot download {repository} from the Hugging Face Hub: {str(error).splitlines()[0]} "
            "Check the network, or give `model:` a folder that holds the model."
        ) from error


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    with explained(f"read {path}"), suppress(FileNotFoundError, ValueError):
        if isinstance(config := json.loads(path.read_bytes()), dict):
            return config
    raise UsageError(
        f"{folder} has no readable config.json. Give `model:` a folder saved by timm, "
        "transformers or sentence-transformers."
    )


def folder_digest(folder: Path, index: Index, *, weights: bool = True) -> str:
    """Covers each file that loading the model reads."""
    config = read_config(folder)
    modules = [path for path in folder.iterdir() if re.match(r"\d+_", path.name) and path.is_dir()]
    files = []
    for part in (folder, *modules):
        if "architecture" not in config:  # timm reads config.json alone
            files += [path for pattern in _SETTINGS for path in part.glob(pattern)]
        if weights:
            files += _weight_files(part)
    if weights and not _weight_files(folder):
        raise UsageError(f"{folder} holds no weights. Add its model.safetensors.")
    hashes = {str(path.relative_to(folder)): weights_digest(path, index) for path in files}
    return digest([config, hashes])


def weights_digest(path: Path, index: Index) -> str:
    with explained(f"read {path}"), FileMemo(index, "weights", path, _hash_values) as memo:
        return memo(str(path))


def _weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (list(folder.glob(pattern)) for pattern in _WEIGHTS)), [])


def _hash_values(path: str) -> str:
    """The same tensors saved twice by `torch.save` need not give the same bytes."""
    with open(path, "rb") as file, suppress(ptfile.NotATorchFileError):
        tensors = {
            name: digest(leaf.dtype, leaf.read(file))
            for name, leaf in ptfile.leaves(ptfile.outline(file).tree)
            if isinstance(leaf, ptfile.TensorInfo)
        }
        if tensors:
            return digest(tensors)
    return hash_file(path).hex()


def _download(repository: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    def fetch(*patterns: str) -> Path:
        wanted = [*patterns, *(f"[0-9]*_*/{pattern}" for pattern in patterns)]
        ignored = ["onnx/*", "openvino/*", "coreml/*"]
        # A commit is asked for to load what a plan has already downloaded.
        is_quiet = not sys.stderr.isatty() or re.fullmatch("[0-9a-f]{40}", revision or "")
        with disable_progress_bars() if is_quiet else nullcontext():
            return Path(
                snapshot_download(
                    repository, revision=revision, allow_patterns=wanted, ignore_patterns=ignored
                )
            )

    folder = fetch(*_SETTINGS, *_WEIGHTS[:weights])
    return fetch(*_SETTINGS, _WEIGHTS[1]) if weights and not _weight_files(folder) else folder


def _no_such_model(name: str) -> UsageError:
    return UsageError(
        f"There is no model '{name}', on this machine or open to you on the Hugging Face Hub. "
        "Check the name (such as timm/resnet18.a1_in1k or torchvision/resnet50), or log in "
        "with `hf auth login`."
    )
