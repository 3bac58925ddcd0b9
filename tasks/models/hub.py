"""Download a model from the Hugging Face Hub, or from a mirror that may serve no listings."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from huggingface_hub import errors, hf_hub_download, list_repo_files, try_to_load_from_cache
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from tensorprep.errors import TensorprepError, TransientError, UsageError
from tensorprep.tasks.models import files

_CONFIGS = ("config.json", "modules.json")
_NOT_SERVED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)

# What the libraries ask for by name. Only a listing could tell of any other file.
_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_MODULE = ("config.json", "router_config.json", "tokenizer.json")
_ENCODER = (
    "config_sentence_transformers.json", "sentence_bert_config.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt",
    "spiece.model", "sentencepiece.bpe.model", "spm.model", "tokenizer.model", "bpe.codes",
    "chat_template.jinja", "adapter_config.json",
)  # fmt: skip
_OLD_ENCODERS = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


class NoSuchModelError(UsageError):
    pass


def hub_folder(repository: str, revision: str | None, *, weights: bool = True) -> Path:
    """Download a model, and return its folder in the Hub's cache, which is named by its commit."""
    try:
        cached = _cached(repository, revision, weights)
        if cached and repository.startswith("timm/"):  # two files are all of it
            return cached
        try:
            listing = list_repo_files(repository, revision=revision)
        except Exception as error:  # the Hub client passes on its HTTP library's errors
            if cached and _status(error) not in _NOT_SERVED:
                return cached
            listing = None
        with _bars_only_in_a_terminal():
            return _Download(repository, revision, listing).model(weights)
    except TensorprepError:
        raise
    except Exception as error:
        raise _explained(repository, revision, error) from error


def hub_files(repository: str, commit: str, names: list[str]) -> Path:
    """Download some files of one commit, and return their folder. Cached ones need no network."""
    try:
        with _bars_only_in_a_terminal():
            paths = [hf_hub_download(repository, name, revision=commit) for name in names]
    except Exception as error:
        raise _explained(repository, commit, error) from error
    return Path(paths[0].removesuffix(names[0]))


class _Download:
    def __init__(self, repository: str, revision: str | None, listing: list[str] | None) -> None:
        self._repository, self._revision, self._listing = repository, revision, listing
        self._folder = Path()

    def model(self, weights: bool) -> Path:
        if not any(map(self._fetch, _CONFIGS)):
            if self._listing is None:
                raise _no_such_model(self._repository, self._revision)
            raise UsageError(
                f"{self._repository} has no config.json. Choose a model saved by timm, "
                "transformers or sentence-transformers."
            )
        is_timm = files.is_timm(files.read_config(self._folder))
        if not is_timm:
            self._fetch("modules.json")
        parts = []
        for part in files.parts(self._folder):  # a part's settings may name further parts
            parts.append(prefix := self._prefix(part))
            if not is_timm:
                self._settings(part, prefix)
        # The top's weights come last: a cached folder that has them is taken to be whole.
        for prefix in reversed(parts) if weights else ():
            self._weights(prefix)
        return self._folder

    def _settings(self, part: Path, prefix: str) -> None:
        if self._listing is not None:
            numbered = {f"{n.split('/')[0]}/" for n in self._listing if files.NUMBERED.match(n)}
            for folder in (prefix,) if prefix else (prefix, *numbered):
                self._fetch_listed(folder, *files.SETTINGS, *files.TOKENIZERS)
            return
        if not prefix:
            self._fetch_all(prefix, *_PROCESSOR)
        self._fetch_all(prefix, *_MODULE)
        if not prefix or "model_type" in files.read_json(part / "config.json"):
            self._fetch_all(prefix, *_ENCODER)
            if not (part / "sentence_bert_config.json").exists():
                self._fetch_all(prefix, *(f"sentence_{x}_config.json" for x in _OLD_ENCODERS))

    def _weights(self, prefix: str) -> None:
        self._fetch_listed(prefix, files.WEIGHTS[0])
        part = self._folder / prefix
        if any(self._fetch(prefix + name) for name in files.checkpoint_names(part)):
            self._fetch_all(prefix, *files.checkpoint(part))
        if (part / "adapter_config.json").exists():
            self._fetch_all(prefix, *files.ADAPTERS)

    def _prefix(self, part: Path) -> str:
        return "" if part == self._folder else f"{part.relative_to(self._folder).as_posix()}/"

    def _fetch_listed(self, prefix: str, *patterns: str) -> None:
        for path in map(PurePosixPath, self._listing or ()):
            if str(path) == prefix + path.name and any(fnmatchcase(path.name, p) for p in patterns):
                self._fetch(str(path))

    def _fetch_all(self, prefix: str, *names: str) -> None:
        for name in names:
            self._fetch(prefix + name)

    def _fetch(self, name: str) -> bool:
        """Download a file, and return whether it exists.

        Any doubt is an error, since without that file it would be another model.
        """
        if self._listing is not None and name not in self._listing:
            return False
        try:
            path = hf_hub_download(self._repository, name, revision=self._revision)
        except errors.EntryNotFoundError as error:
            if self._listing is None and _status(error) == HTTPStatus.NOT_FOUND:
                return False
            raise
        self._folder = Path(path.removesuffix(name))
        self._revision = self._folder.name  # a branch may move between two files
        return True


@contextmanager
def _bars_only_in_a_terminal() -> Iterator[None]:
    if is_hiding := not (sys.stderr.isatty() or are_progress_bars_disabled()):
        disable_progress_bars()
    try:
        yield
    finally:
        if is_hiding:
            enable_progress_bars()


def _cached(repository: str, revision: str | None, weights: bool) -> Path | None:
    for name in _CONFIGS:
        if isinstance(path := try_to_load_from_cache(repository, name, revision=revision), str):
            folder = Path(path).parent
            return folder if not weights or files.weight_files(folder) else None
    return None


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return getattr(response, "status_code", None)


def _explained(repository: str, revision: str | None, error: Exception) -> TensorprepError:
    if isinstance(error, errors.RevisionNotFoundError):
        return UsageError(f"{repository} has no revision '{revision}'. Check it.")
    # Once a file has come, the name is right, whatever happens to the next.
    is_known = _status(error) in _NOT_SERVED and _cached(repository, revision, False)
    is_closed = is_known and _status(error) != HTTPStatus.NOT_FOUND
    if is_closed or isinstance(error, errors.GatedRepoError):
        return UsageError(
            f"The files of {repository} are not open to you. Ask for access on its page at the "
            "Hugging Face Hub, and log in with `hf auth login`."
        )
    if isinstance(error, errors.HFValidationError) or (
        _status(error) in _NOT_SERVED and not is_known
    ):
        return _no_such_model(repository, revision)
    return TransientError(
        f"Cannot download {repository} from the Hugging Face Hub: {str(error).splitlines()[0]} "
        "Check the network, or give `model:` a folder that holds the model."
    )


def _no_such_model(name: str, revision: str | None) -> UsageError:
    at = f" at the revision '{revision}'" if revision else ""
    return NoSuchModelError(
        f"There is no model '{name}'{at}, on this machine or open to you on the Hugging Face Hub. "
        "Check the name (such as timm/resnet18.a1_in1k or torchvision/resnet50), or log in "
        "with `hf auth login`."
    )
