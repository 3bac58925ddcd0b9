"""What a reader has to say of a source besides its rows, and its doubts, which stop a run."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorprep.errors import UsageError

Rejection: TypeAlias = tuple[str, str]  # a row's id, and the reason
# Evidence that several readings fit, and the settings that choose each, by what it means.
Doubt: TypeAlias = tuple[str, dict[str, dict[str, Any]]]

HIDDEN = "hidden or special"
UNRELATED = "unrelated"

# The reading for whatever only looks like splits.
DRAWN = {"That means no splits: draw them, from all rows.": {"resplit": True}}


@dataclass(kw_only=True)
class Remarks:
    """How a source was read, and what became of each input that gave no row."""

    labels_from: str = ""  # in words
    splits_from: str = ""
    rejected: list[Rejection] = field(default_factory=list)
    passed_over: dict[str, list[str]] = field(default_factory=dict)  # files, by what they are
    used: set[str] = field(default_factory=set)  # files beyond those that were claimed
    skipped: dict[str, int] = field(default_factory=dict)  # lines and annotations, by what they are
    filtered: int = 0  # rows that a condition or a gap in time has left out, as the notes say
    doubts: list[Doubt] = field(default_factory=list)  # these stop the run
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def pass_over(self, kind: str, names: Iterable[str]) -> None:
        """Count files as ignored, for a reason such as "hidden or special"."""
        if names := list(names):
            self.passed_over.setdefault(kind, []).extend(names)

    def skip(self, kind: str, count: int) -> None:
        """Count lines or annotations that give nothing, such as "lines of totals"."""
        if count:
            self.skipped[kind] = self.skipped.get(kind, 0) + count

    def absorb(self, other: "Remarks") -> None:
        """Add the other's remarks to these."""
        self.used |= other.used
        self.filtered += other.filtered
        for kind, count in other.skipped.items():
            self.skip(kind, count)
        self.labels_from = other.labels_from or self.labels_from
        self.splits_from = other.splits_from or self.splits_from
        self.rejected += other.rejected
        self.doubts += other.doubts
        self.warnings += other.warnings
        self.notes += other.notes
        for kind, names in other.passed_over.items():
            self.pass_over(kind, names)


class UnclearError(UsageError):
    """A doubt that stops a reader at once. One that can go on adds to its scan's `doubts`."""

    def __init__(self, doubt: Doubt) -> None:
        super().__init__(doubt)
        self.doubt = doubt

    def __str__(self) -> str:
        return question(self.doubt, {})


def question(doubt: Doubt, given: dict[str, Any], holder: str = "`source:`") -> str:
    """Return the message for a doubt. Its lines keep what the `given` settings list already."""
    evidence, readings = doubt
    request = "Put one of these" if len(readings) > 1 else "Or put this"
    lines = [f"{evidence} {request} under {holder} in the pipeline, beside its `path:`."]
    for meaning, settings in readings.items():
        lines.append(f"  # {meaning}")
        for name, value in settings.items():
            if isinstance(value, list):
                value = [*given.get(name, ()), *value]
            elif isinstance(value, dict):
                value = given.get(name, {}) | value
            lines.append(f"  {name}: {json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines)
