"""What a run may spend on its external steps, and what it has spent."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from tensorprep.errors import counted


@dataclass
class Tally:
    """One external step's calls in a run. A row that is tried again makes another call."""

    made: int = 0
    in_flight: int = 0
    retried: int = 0
    failed: int = 0  # the rows that it gave up on
    on_record: int = 0  # the rows that had an answer when the step's task began
    answered: int = 0  # rows, since then
    waits: bool = False  # for another run that asks the same questions

    def __str__(self) -> str:
        if self.waits:
            return "waiting for another run that asks the same questions"
        return (
            f"{counted(self.made, 'call')} made, {self.in_flight:,} in flight, "
            f"{self.retried:,} retried, {self.failed:,} failed"
        )


@dataclass
class Budget:
    """A run's options for its external steps. Those always run in its own process, and share it."""

    dataset: str = ""
    max_calls: int | None = None
    pays_again: bool = False
    keeps_answers: bool = False
    tallies: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))  # by step

    def calls_left(self, step: str, its_own_cap: int | None) -> float:
        spent = sum(tally.made for tally in [*self.tallies.values()]), self.tallies[step].made
        caps = zip((self.max_calls, its_own_cap), spent, strict=True)
        return min((cap - made for cap, made in caps if cap is not None), default=math.inf)
