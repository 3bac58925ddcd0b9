"""What is known of a model before it is loaded, and what it expects of the steps above it."""

from dataclasses import dataclass, field
from typing import Any

from tensorprep.errors import UsageError


@dataclass(frozen=True)
class Card:
    """What identifies a model, and what it expects of its input, known without loading it."""

    name: str  # of a folder, a Hub repository, or a model in timm or torchvision
    library: str
    digest: str
    inputs: dict[str, Any] = field(default_factory=dict)  # see inputs.py
    commit: str | None = None  # on the Hub
    weights: str | None = None  # a file whose weights replace the model's own
    width: int = 0  # of an embedding, if its config says
    files: list[str] | None = None  # those of that commit that the digest covers
    corrections: dict[str, Any] = field(default_factory=dict)  # where it is unlike most models
    is_checked: bool = False  # else it is checked as it is loaded


@dataclass(frozen=True)
class Wishes:
    """What the steps below a step want of it, such as the image size of their models."""

    step: str
    models: dict[str, Card]  # by the step that runs each
    is_expanded: bool = False  # a step below cuts its rows into children
    is_followed: bool = False  # by a mask or objects
    leader: Any = None  # the settled step whose images it follows

    def of(self, setting: str) -> dict[str, Any]:
        """Return the value that each model below wants for a setting, by that model's step."""
        return {
            n: card.inputs[setting] for n, card in self.models.items() if setting in card.inputs
        }

    def agreed(self, setting: str, default: Any) -> Any:
        """Return the value that all models below want for a setting, or `default` if none cares."""
        if not (wishes := self.of(setting)):
            return default
        (first, wanted), *others = wishes.items()
        for other, wish in others:
            if wish != wanted:
                raise UsageError(
                    f"The steps '{first}' and '{other}' share '{self.step}', but their models want "
                    f"{setting} {wanted} and {wish}. Set `{setting}:` on '{self.step}', or "
                    "branch:\n"
                    f"  {other}_load: {{use: load}}\n"
                    f"  {other}_normalise: {{use: normalise}}\n"
                    f"  {other}: {{use: embed, model: {self.models[other].name}}}"
                )
        return wanted
