"""Find and hash the files that loading a model reads."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorprep.errors import UsageError, explained
from tensorprep.storage.format import ptfile
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo, hash_file
from tensorprep.storage.keys import digest

SETTINGS = ("*.json", "*.txt", "*.model")
TOKENIZERS = ("*.jinja", "*.codes", "*.spm", "*.tokenizer")
WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors", "*.pth", "*.pt", "*.bin")
NUMBERED = re.compile(r"\d+_")  # as the folder 1_Pooling
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
AVERAGED = ("state_dict_ema", "model_ema")  # the parts of a training checkpoint that timm prefers

# Each library loads the first of these that it finds.
_CHECKPOINTS = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)  # fmt: skip
_TIMM_CHECKPOINTS = (
    "model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth",
    "open_clip_model.safetensors", "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin", "open_clip_pytorch_model.pth",
)  # fmt: skip
_TIMM_LAST_RESORTS = ("*.safetensors", "*.pth", "*.pth.tar", "*.bin")


def require_named_folder(name: str, path: Path) -> None:
    """Raise an error if a model's name is written as a path, and no folder is there."""
    if name.startswith((".", "/", "~")) and not path.is_dir():
        raise UsageError(f"The model folder {path} does not exist. Check the path.")


def read_json(path: Path) -> Any:
    """Parse a JSON file, or return {} if there is no such file."""
    try:
        with explained(f"read {path}"), suppress(FileNotFoundError):
            return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON. Save or download it again.") from error
    return {}


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    # An adapter alone stands on a model elsewhere, which no key would cover.
    has_modules = read_json(folder / "modules.json") and not read_json(
        folder / "adapter_config.json"
    )
    if isinstance(config, dict) and (config or has_modules):
        return config
    raise UsageError(
        f"{folder} has no readable config.json. Give `model:` a folder saved by timm, "
        "transformers or sentence-transformers."
    )


def is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config


def parts(folder: Path) -> Iterator[Path]:
    """Yield a model's folder, and those of its sentence-transformers modules.

    Each folder is read only after it is yielded, so the caller may download it first.
    """
    yield folder
    named = [module["path"] for module in read_json(folder / "modules.json")]
    numbered = [p.name for p in folder.iterdir() if NUMBERED.match(p.name) and p.is_dir()]
    yield from _routes(folder)
    for name in sorted({*named, *numbered} - {"", "."}):
        yield (part := _inside(folder, name))
        yield from _routes(part)


def _routes(router: Path) -> Iterator[Path]:
    config = read_json(router / "router_config.json") or read_json(router / "config.json")
    for name in config.get("types", ()) if "structure" in config else ():
        yield (part := _inside(router, name))
        yield from _routes(part)


def _inside(folder: Path, name: str) -> Path:
    path = Path(name)
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise UsageError(f"The model in {folder} names '{name}', outside it. Save it again.")
    return folder / path


def checkpoint_names(part: Path) -> tuple[str, ...]:
    config = read_json(part / "config.json")
    if chosen := config.get("transformers_weights"):
        return (str(chosen),)
    return _TIMM_CHECKPOINTS if is_timm(config) else _CHECKPOINTS


def checkpoint(part: Path) -> list[str]:
    """Return the names of the files from which the library takes a part's weights."""
    found = [name for name in checkpoint_names(part) if (part / name).exists()]
    if is_timm(read_json(part / "config.json")):
        found += [p.name for pattern in _TIMM_LAST_RESORTS for p in sorted(part.glob(pattern))]
    if found and found[0].endswith(".index.json"):
        return sorted(set(read_json(part / found[0])["weight_map"].values()))
    return found[:1]


def weight_files(folder: Path) -> list[Path]:
    found = []
    for part in parts(folder):
        # Keys have always covered the first kind that is there, whether it is loaded or not.
        found += next(filter(None, (list(part.glob(pattern)) for pattern in WEIGHTS)), [])
        found += [part / name for name in checkpoint(part)]
        found += [part / name for name in ADAPTERS if (part / name).exists()]
    return found


def model_files(folder: Path, *, weights: bool, text: bool) -> list[str]:
    """Return the names of the files that a model's key covers, besides config.json's content."""
    patterns: tuple[str, ...] = SETTINGS + TOKENIZERS if text else SETTINGS
    patterns = () if is_timm(read_config(folder)) else patterns  # timm reads config.json alone
    found = [path for part in parts(folder) for pattern in patterns for path in part.glob(pattern)]
    if weights:
        if not (held := weight_files(folder)):
            raise UsageError(f"{folder} holds no weights. Add its model.safetensors.")
        found += held
    return sorted({str(path.relative_to(folder)) for path in found})


def folder_digest(folder: Path, names: list[str], index: Index) -> str:
    hashes = {name: weights_digest(folder / name, index) for name in names}
    return digest([read_config(folder), hashes])


def weights_digest(path: Path, index: Index) -> str:
    with explained(f"read {path}"), FileMemo(index, "weights", path, _hash_values) as memo:
        return memo(str(path))


def has_averaged_weights(path: Path, index: Index) -> bool:
    with explained(f"read {path}"), FileMemo(index, "averaged", path, _has_averaged) as memo:
        return memo(str(path))


def _has_averaged(path: str) -> bool:
    with open(path, "rb") as file, suppress(ptfile.NotATorchFileError):
        tree = ptfile.outline(file).tree
        return isinstance(tree, dict) and any(isinstance(tree.get(k), dict) for k in AVERAGED)
    return False


def _hash_values(path: str) -> str:
    """Hash a file's tensors by value, since `torch.save` may give them other bytes each time."""
    with open(path, "rb") as file, suppress(ptfile.NotATorchFileError):
        tensors = {
            name: digest(leaf.dtype, leaf.read(file))
            for name, leaf in ptfile.leaves(ptfile.outline(file).tree)
            if isinstance(leaf, ptfile.TensorInfo)
        }
        if tensors:
            return digest(tensors)
    return hash_file(path).hex()
