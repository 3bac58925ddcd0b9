"""What the models below a step expect of it."""

from dataclasses import dataclass
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.tasks.models.card import Card


@dataclass(frozen=True)
class Wishes:
    step: str
    models: dict[str, Card]  # by the step that runs each
    is_expanded: bool = False  # a step below cuts its rows into children
    is_followed: bool = False  # by a mask or objects
    leader: Any = None  # the settled step whose images it follows

    def of(self, setting: str) -> dict[str, Any]:
        return {
            n: card.inputs[setting] for n, card in self.models.items() if setting in card.inputs
        }

    def agreed(self, setting: str, default: Any) -> Any:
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
