"""What a reader has to say of a source, besides its rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Rejection: TypeAlias = tuple[str, str]  # a row's id, and the reason
# Evidence that several readings fit, and the settings that choose each, by what it means.
Doubt: TypeAlias = tuple[str, dict[str, dict[str, Any]]]

HIDDEN = "hidden or special"
UNRELATED = "unrelated"


@dataclass(kw_only=True)
class Remarks:
    labels_from: str = ""  # in words
    splits_from: str = ""
    rejected: list[Rejection] = field(default_factory=list)
    passed_over: dict[str, list[str]] = field(default_factory=dict)  # files, by what they are
    doubts: list[Doubt] = field(default_factory=list)  # these stop the run
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def pass_over(self, kind: str, names: Iterable[str]) -> None:
        if names := list(names):
            self.passed_over.setdefault(kind, []).extend(names)

    def absorb(self, other: "Remarks") -> None:
        self.labels_from = other.labels_from or self.labels_from
        self.splits_from = other.splits_from or self.splits_from
        self.rejected += other.rejected
        self.doubts += other.doubts
        self.warnings += other.warnings
        self.notes += other.notes
        for kind, names in other.passed_over.items():
            self.pass_over(kind, names)
