"""Find a model's chat templates, and the special tokens that they may name."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from tensorprep.storage.backend.libraries import installed_version
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import file_digest
from tensorprep.storage.keys import digest
from tensorprep.tasks.steps.text.tokenizer import TokenizerCard

DEFAULT, FOR_TOOLS = "default", "tool_use"  # transformers' names of templates
_SPACE = "chat templates"


class ChatCard(NamedTuple):
    """What a tokenizer gives to `apply_chat_template`, known without loading it again."""

    templates: dict[str, str]
    special_tokens: dict[str, Any]
    escapes_control_tokens: bool  # in the text of messages

    @classmethod
    def of(cls, tokenizer: TokenizerCard, index: Index) -> Self:
        folder = Path(tokenizer.name)
        paths = (
            []
            if tokenizer.commit
            else [*folder.glob("*.jinja"), *folder.glob("*_chat_templates/*")]
        )
        hashes = {path.name: file_digest(index, path) for path in paths}
        library = installed_version("transformers")  # its classes have special tokens of their own
        request = digest([tokenizer.digest, tokenizer.commit, hashes, library])
        if known := index.get(_SPACE, request):
            return cls(*known)
        if tokenizer.commit:
            from tensorprep.tasks.models.hub import hub_folder

            hub_folder(tokenizer.name, tokenizer.commit, weights=False)  # with its templates
        loaded = tokenizer.load()
        found = loaded.chat_template or {}
        templates = found if isinstance(found, dict) else {DEFAULT: found}
        card = cls(
            {name: templates[name] for name in (DEFAULT, FOR_TOOLS) if name in templates},
            dict(loaded.special_tokens_map),
            bool(getattr(loaded, "sanitize_control_tokens", False)),
        )
        index.put(_SPACE, {request: tuple(card)})
        return card
