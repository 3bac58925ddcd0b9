"""Key the rows of the user's steps by the files that they read, as those are now."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tensorprep.errors import TensorprepError
from tensorprep.flows.plan.plan import StepPlan
from tensorprep.flows.spec.job import Job
from tensorprep.storage.index.memo import FileMemo, hash_file
from tensorprep.storage.index.traces import (
    LINK,
    UNCHANGED,
    Trace,
    as_text,
    from_text,
    linked_key,
    stored_traces,
    traced_key,
)
from tensorprep.storage.joins import contains
from tensorprep.storage.keys import Keys, as_keys
from tensorprep.tasks.core.node import Node

_MOST_TRIES = 3


class Traced(NamedTuple):
    keys: Keys  # for each row of the table
    texts: list[str]  # each row's trace
    stored: Keys  # of the traces that the store has among those


def traced_rows(job: Job, node: Node, inputs: Keys) -> Traced | None:
    """Key a step's rows by the files that they read. Return None if none of them has read any."""
    if not node.step.own_code or not (known := stored_traces(job.store.catalog, *node.address)):
        return None
    if not len(positions := np.flatnonzero(contains(as_keys(known), inputs))):
        return None
    keys, texts, stored = inputs.tolist(), [""] * len(inputs), []
    with FileMemo(job.store.index, "hashes", f"{job.name}/{node.name}", hash_file) as hash_of:
        files = _Files(known, partial(node.step.own_code.surroundings.state_of, hash_of=hash_of))
        expected = cache(files.expected)
        for position in positions.tolist():
            texts[position] = text = expected(frozenset(old := known[keys[position]]))
            keys[position] = traced_key(keys[position], text)
            stored += [keys[position]] * (text in old)
    return Traced(as_keys(keys), texts, as_keys(dict.fromkeys([*stored, *files.links_in_use])))


class _Files:
    """The present state of whatever a step's stored traces name."""

    def __init__(self, known: dict[bytes, set[str]], state_of: Callable[[str], str]) -> None:
        self._known, self._state_of = known, cache(state_of)
        self._links: dict[str, str] = {}  # the state of each
        self.links_in_use: list[bytes] = []

    def expected(self, texts: frozenset[str]) -> str:
        """Return the trace that a row is expected to have now, given those that are stored for it.

        A trace that still holds tells what the row reads. Otherwise it probably reads the same
        files as before.
        """
        traces = [*map(from_text, texts)]
        likely = [*filter(self._holds, traces)] or [min(traces, key=lambda t: (len(t), sorted(t)))]
        return as_text({entry: self._state(entry) for trace in likely for entry in trace})

    def _holds(self, trace: Trace) -> bool:
        return all(self._state(entry) == state for entry, state in trace.items())

    def _state(self, entry: str) -> str:
        if not entry.startswith(LINK):
            return self._state_of(entry)
        chain = [entry]  # it may be long, so it is followed without recursion
        for link in chain:
            if link not in self._links:
                chain += (e for e in from_text(self._text_of(link)) if e.startswith(LINK))
        for link in (link for link in reversed(chain) if link not in self._links):
            holds = (text := self._text_of(link)) and self._holds(from_text(text))
            self._links[link] = UNCHANGED if holds else "changed"
            self.links_in_use += [traced_key(linked_key(text), text)] * bool(holds)
        return self._links[entry]

    def _text_of(self, link: str) -> str:
        return min(self._known.get(bytes.fromhex(link.removeprefix(LINK)), [""]))


def require_files_at_rest(steps: list[StepPlan], tries: Counter[tuple[str, str]]) -> None:
    """Count the plans that ask for each row of a traced step, and stop if there are too many."""
    traced = [step for step in steps if step.node.is_traced]
    for step in traced:
        tries.update(rows := dict.fromkeys(((step.node.key, row) for row in step.missing.ids()), 1))
        for _, row in (each for each in rows if tries[each] > _MOST_TRIES + len(traced)):
            raise TensorprepError(
                f"The files that the step '{step.node.name}' reads for the row {row} keep "
                "changing, or are others on a worker than here. Run again once they are at rest, "
                "and the same on every machine. Finished work is kept."
            )
