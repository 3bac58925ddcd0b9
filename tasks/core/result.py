"""What a task has done so far. A run's own result is the sum of its tasks'."""

import threading
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from tensorprep.storage.backend.scratch import Pile
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.keys import Keys, as_keys

_lock = threading.Lock()  # a task's threads share its result, and a lock cannot travel with it


@dataclass
class Result:
    """The keys that a task computed or rejected, its time and its warnings, but no values.

    Each field is by step name, unless its comment says otherwise.
    """

    counts: Counter[str] = field(default_factory=Counter)
    keys: dict[str, Pile] = field(default_factory=lambda: defaultdict(Pile))
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    rejected: dict[str, dict[bytes, str]] = field(default_factory=dict)  # by step key and row key
    # By step key: the planned keys of the rows that read other files than the plan expected.
    rekeyed: dict[str, set[bytes]] = field(default_factory=dict)
    rejected_by_files: set[str] = field(default_factory=set)  # step keys; a file may let them in
    notices: Counter[str] = field(default_factory=Counter)  # how many rows each warning is about
    # These two are for whoever gave the task, and join no sum.
    written: list[Entry] = field(default_factory=list)
    found: Any = None  # a part of a listing or of a fit, or what new files hold

    def add(self, step: str, keys: Keys) -> None:
        self.keys[step].add(keys)
        self.counts[step] += len(keys)

    def computed(self, step: str) -> Keys:
        return self.keys[step].array() if self.keys[step] else as_keys([])

    def notice(self, warning: str, rows: int) -> None:
        with _lock:
            self.notices[warning] += rows

    def reject(self, step_key: str, reasons: dict[bytes, str]) -> None:
        with _lock:
            self.rejected.setdefault(step_key, {}).update(reasons)

    def rekey(self, step_key: str, planned: Collection[bytes]) -> None:
        if planned:
            self.rekeyed.setdefault(step_key, set()).update(planned)

    def merge(self, other: "Result") -> None:
        for step in other.keys:
            self.keys[step].add(other.computed(step))
        for step, seconds in other.seconds.items():
            self.seconds[step] += seconds
        for step_key, reasons in other.rejected.items():
            self.reject(step_key, reasons)
        for step_key, rows in other.rekeyed.items():
            self.rekey(step_key, rows)
        self.rejected_by_files |= other.rejected_by_files
        self.counts.update(other.counts)
        self.notices.update(other.notices)
