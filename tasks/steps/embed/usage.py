"""How a model has to be called, where that is unlike most: its prompts, or how much it hears."""

from pathlib import Path
from typing import Any

from tensorprep.storage.index.database import Index
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.models.card import TEXT_LIBRARY
from tensorprep.tasks.models.files import read_json

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


def usage_of(card: Card, index: Index) -> dict[str, Any]:
    """Return the step's `document`, `query` and `piece_samples`, where the model needs them."""
    if card.library != TEXT_LIBRARY and "rate" not in card.inputs:
        return {}
    if (usage := index.get("usages", card.digest)) is None:
        folder = _settings_folder(card)
        usage = _roles(folder) if card.library == TEXT_LIBRARY else _hearing(folder)
        index.put("usages", {card.digest: usage})
    return dict(usage)


def _settings_folder(card: Card) -> Path:
    if not card.commit:
        return Path(card.name)
    from tensorprep.tasks.models.hub import hub_files

    return hub_files(card.name, card.commit, [n for n in card.files or () if n.endswith(".json")])


def _roles(folder: Path) -> dict[str, Any]:
    """Return the arguments of `encode` for rows, and those for a query if they differ."""
    config = read_json(folder / "config_sentence_transformers.json")
    prompts = {name: text for name, text in (config.get("prompts") or {}).items() if text}
    default = prompts.get(config.get("default_prompt_name", ""), "")
    document: dict[str, str] = {}
    query: dict[str, str] = {}
    if prompts.keys() & {"query", *_DOCUMENT_PROMPTS}:
        wanted = next(filter(None, map(prompts.get, _DOCUMENT_PROMPTS)), "")
        for role, prompt in ((document, wanted), (query, prompts.get("query", ""))):
            role |= {"prompt": prompt} if prompt != default else {}
    routes, default_route = _routes(folder)
    for role, route in ((document, "document"), (query, "query")):
        role |= {"task": route} if route in routes and route != default_route else {}
    return {"document": document or None, "query": None if query == document else query}


def _routes(folder: Path) -> tuple[list[str], str | None]:
    """Return the names of a model's separate encoders, and the one that it takes by default."""
    for module in read_json(folder / "modules.json"):
        part = folder / module["path"]
        config = read_json(part / "router_config.json") or read_json(part / "config.json")
        if routes := [*config.get("structure", ())]:
            return routes, config.get("parameters", {}).get("default_route") or routes[0]
    return [], None


def _hearing(folder: Path) -> dict[str, Any]:
    from tensorprep.tasks.models.hf.sound import samples_heard

    return {"piece_samples": samples_heard(folder)}
