"""Find a model's tokenizer, key it by its files, and open it without importing transformers."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from tensorprep.errors import TensorprepError, UsageError, missing_extra, suggest
from tensorprep.storage.backend.files import atomic_write, cache_folder
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import file_digest
from tensorprep.storage.keys import digest
from tensorprep.tasks.core.settings import StepSpec
from tensorprep.tasks.core.step import Scope
from tensorprep.tasks.models.files import require_named_folder

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# No more than loading one reads, since others may come to a Hub folder at any time.
_PATTERNS = (
    "config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*",
    "merges.txt", "tekken.json", "*.model", "*.codes", "*.spm", "*.tokenizer",
)  # fmt: skip
_MULTILINGUAL_END = 50257  # the end token of Whisper's English-only models is one below


class TokenizerSpec(StepSpec):
    model: str | Path | None = Field(None, description="A name on the Hub, or a folder.")
    revision: str | None = Field(None, description="A commit, tag or branch on the Hub.")


@dataclass(frozen=True)
class TokenizerCard:
    """What identifies a tokenizer, known without loading it."""

    name: str  # of a folder, or of a Hub repository
    commit: str | None
    files: list[str]
    digest: str
    end_token: int | None = None
    splits_special_tokens: bool = False
    prompt: dict[str, str] | None = None  # Whisper's language and task, which start each text

    @classmethod
    def of(cls, model: str | Path, revision: str | None, folder: Path, index: Index) -> Self:
        """Find a tokenizer in a folder or on the Hub, where it stays at the first commit seen."""
        name, path = os.fspath(model), folder / Path(model).expanduser()
        require_named_folder(name, path)
        if path.is_dir():
            request = (card := cls._in(str(path.resolve()), None, path, index)).digest
            if known := index.get("tokenizers", request):
                return cls(**known | {"name": card.name})
        elif known := index.get("tokenizers", request := digest([name, revision])):
            return cls(**known)
        else:
            from tensorprep.tasks.models.hub import hub_folder

            path = hub_folder(name, revision, weights=False)
            card = cls._in(name, path.name, path, index)
        loaded = card.load()
        end = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
        card = replace(card, end_token=end, splits_special_tokens=loaded.split_special_tokens)
        index.put("tokenizers", {request: asdict(card)})
        return card

    @classmethod
    def named_by(cls, step: str, spec: TokenizerSpec, scope: Scope, example: str) -> Self:
        """Return the card of the `model` that a step needs."""
        if not spec.model:
            raise UsageError(f"The step '{step}' needs a `model:`, such as {example}.")
        return cls.of(spec.model, spec.revision, scope.folder, scope.index)

    def prompted(self, language: str | None, task: str | None, index: Index) -> Self:
        """Return the card of a Whisper tokenizer that starts texts with a language and a task."""
        request = digest([self.digest, language, task])
        if not (prompt := index.get("prompts", request)):
            prompt = _whisper_prompt(self.name, self.load(), language, task)
            index.put("prompts", {request: prompt})
        return replace(self, prompt=prompt)

    def open(self) -> Tokenizer:
        """Return the tokenizer, set to neither truncate nor pad."""
        _require_library()
        return _opened(self._converted(), self.splits_special_tokens)

    @classmethod
    def _in(cls, name: str, commit: str | None, folder: Path, index: Index) -> Self:
        names = sorted({path.name for pattern in _PATTERNS for path in folder.glob(pattern)})
        return cls(name, commit, names, _digest(folder, names, index))

    def _converted(self) -> Path:
        """Return the tokenizer's file as transformers sets it up, which may differ from its own."""
        path = self._conversion
        if not path.exists():
            self.load()
        return path

    @property
    def _conversion(self) -> Path:
        name = digest([self.digest, metadata.version("transformers"), *filter(None, [self.prompt])])
        return cache_folder() / "tokenizers" / f"{name}.json"

    def load(self) -> Any:
        """Return the tokenizer as transformers has it."""
        _require_library()
        from transformers import AutoTokenizer

        from tensorprep.tasks.models.hub import hub_files

        folder = hub_files(self.name, self.commit, self.files) if self.commit else Path(self.name)
        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if self.prompt:
                loaded.set_prefix_tokens(**self.prompt)
            content = loaded.backend_tokenizer.to_str().encode()
        except Exception as error:  # each kind of tokenizer fails in its own way
            raise UsageError(
                f"{self.name} has no tokenizer that the tokenizers library can run "
                f"({str(error).strip().splitlines()[0]}). Choose another `model:`."
            ) from error
        if len(loaded) <= len(loaded.all_special_ids):  # transformers makes one up from a config
            raise UsageError(f"{self.name} has no tokenizer's files. Save them into it.")
        if _digest(folder, self.files, Index(None)) != self.digest:
            raise TensorprepError(f"The tokenizer in {folder} has changed. Run the pipeline again.")
        with atomic_write(self._conversion) as file:
            file.write(content)
        return loaded


def _whisper_prompt(
    name: str, loaded: Any, language: str | None, task: str | None
) -> dict[str, str]:
    """Return a language's code and a task, or raise an error if the tokenizer has no such."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    if not hasattr(loaded, "set_prefix_tokens") or loaded.eos_token_id < _MULTILINGUAL_END:
        raise UsageError(
            f"`language` and `task` are for a multilingual Whisper, not for {name}. Remove them."
        )
    if not language:
        raise UsageError("Whisper's `task` needs the `language` that is spoken, such as en.")
    code = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
    if code not in LANGUAGES or f"<|{code}|>" not in loaded.get_vocab():
        others = suggest(code, TO_LANGUAGE_CODE)
        raise UsageError(f"{name} has no language '{language}'. {others}")
    return {"language": code, "task": task or "transcribe"}


def _digest(folder: Path, names: list[str], index: Index) -> str:
    return digest({name: file_digest(index, folder / name) for name in names})


def _require_library() -> None:
    if not find_spec("transformers"):
        raise missing_extra("Tokenising", "transformers", "hf")


@lru_cache(maxsize=4)
def _opened(path: Path, splits_special_tokens: bool) -> Tokenizer:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = splits_special_tokens
    return tokenizer
