"""The store's JSON files: a record of each run, and each dataset's refs."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

from tensorprep.errors import DamageError, explained
from tensorprep.storage.backend.files import Place, atomic_write, require_whole
from tensorprep.storage.format.table import ROOT
from tensorprep.storage.keys import content_key, digest

Summary: TypeAlias = dict[str, Any]  # the account of a run, as `--json` prints it

_STORED_AS = {"settings": "params", "details": "extras", "keyed_by": "mixes"}


@dataclass(frozen=True)
class StepRecord:
    """A step as a run recorded it, from which it can be made again."""

    kind: str
    input: str | None
    key: str
    settings: dict[str, Any]  # all that decides its values
    details: dict[str, Any]  # the rest, such as the batch size
    view: bool
    fit: str | None  # the hash of the training rows that it is fitted on
    keyed_by: list[str]
    inputs: list[str] = field(default_factory=list)  # unless `input` says it all
    outputs: list[str] = field(default_factory=list)

    @property
    def references(self) -> list[str]:
        """Each input, as `step` or `step.output`."""
        return self.inputs or ([self.input] if self.input else [])

    def to_json(self) -> dict[str, Any]:
        return _renamed(vars(self), _STORED_AS)

    @property
    def model(self) -> dict[str, Any]:
        """The card of the model that the step runs, or an empty dict."""
        return dict(self.details.get("card", {}))

    @property
    def is_frozen(self) -> bool:
        return bool(self.details.get("freeze"))


@dataclass(frozen=True)
class RunRecord:
    """What a run gave: its version, its steps, its loaders' settings and its summary."""

    id: str  # sorts by the time of the scan
    version: str
    source: str
    steps: dict[str, StepRecord]
    loaders: dict[str, Any]
    summary: Summary
    ids_are_positions: bool
    attached: dict[str, str] = field(default_factory=dict)  # the names of files that runs share
    meta: str | None = None  # the hash of the rows' metadata; None from a release that kept none

    @property
    def is_preview(self) -> bool:
        return "preview_of" in self.summary

    def has_other_meta(self, meta: str | None) -> bool:
        """Return whether its metadata is known to differ from that with this hash."""
        return None not in (self.meta, meta) and self.meta != meta

    def fields_of(self, step: str) -> frozenset[str]:
        """Return the fields of the source that a step depends on. Its key does not tell them."""
        reached, waiting = set(), [step]
        for name in waiting:
            above = {text.partition(".")[0] for text in self.steps[name].references}
            waiting += above.difference(waiting)
            if not above:
                reached.add(self.steps[name].details.get("field", ROOT))
        return frozenset(reached)

    def to_json(self) -> dict[str, Any]:
        steps = {name: step.to_json() for name, step in self.steps.items()}
        stored = vars(self) | {"steps": steps}
        stored["summary"] = self.summary | {"attached": stored.pop("attached")}
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        names = {old: new for new, old in _STORED_AS.items()}
        steps = {n: StepRecord(**_renamed(step, names)) for n, step in stored["steps"].items()}
        attached = stored["summary"].pop("attached", {})
        return replace(cls(**stored), steps=steps, attached=attached)


@dataclass(frozen=True)
class Ref:
    """The version and the run that "latest" or a tag points to."""

    version: str
    run: str


def attachment_name(content: bytes, suffix: str) -> str:
    return f"{content_key(content).hex()}.{suffix}"


def read_attachment(path: Place) -> bytes:
    with explained(f"read {path}"), suppress(FileNotFoundError):
        if content_key(content := path.read_bytes()).hex() == path.stem:
            return content
        require_whole(path, content)
    raise DamageError(f"{path} is damaged or missing. Run the dataset's pipeline again.")


def write_json(path: Place, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content | {"checksum": digest(content)}, indent=1).encode())


def read_json(path: Place) -> dict[str, Any] | None:
    """Read and check a file that `write_json` wrote. Return None if there is no such file."""
    with explained(f"read {path}"):
        try:
            text = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        with suppress(ValueError, KeyError, AttributeError, TypeError):
            content: dict[str, Any] = json.loads(text)
            if content.pop("checksum") == digest(content):
                return content
        require_whole(path, text)
    raise DamageError(f"{path} is damaged. Run the pipeline, or set the tag, again.")


def _renamed(content: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in content.items()}
