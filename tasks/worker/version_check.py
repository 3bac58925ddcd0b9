"""Make sure that a version's steps still give what it stored, before they serve new samples."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from tensorprep.errors import StaleError, TensorprepError
from tensorprep.storage.format.artifact import traces_key
from tensorprep.storage.format.table import NO_EPOCH, TRAIN
from tensorprep.storage.format.version import Version
from tensorprep.storage.index.probes import Libraries, library_versions
from tensorprep.storage.index.traces import Trace, from_text
from tensorprep.storage.reader import StoredRows
from tensorprep.storage.store import Store
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.operation import as_texts
from tensorprep.tasks.core.task import Rows, Stop, Task
from tensorprep.tasks.worker.probing import matches
from tensorprep.tasks.worker.spot_check import check_rows

_ROWS = 4
_UNSEEN = "A library, a program or a file that it uses has changed"
_REMEDY = "Put back what it had, or make a new version, if need be with another `salt` on the step."


class VersionCheck:
    """Compares each step with its stored values once, and later only the files that it reads."""

    def __init__(self, store: Store, version: Version) -> None:
        self.store, self.version = store, version
        self._sound: set[str] = set()  # step keys
        self._files: dict[str, Trace] = {}  # by step key

    def require_same_values(self, node: Node, device: str) -> None:
        if node.key in self._sound:
            return
        probe, libraries = self.store.probes.get(node.key), self._libraries
        if node.runs_own_code or not (
            probe and probe.agreeing == [libraries] and not probe.differing
        ):
            is_same = not probe or (
                libraries not in probe.differing and matches(self.store, node, probe, device)
            )
            if not (is_same and self._rows_agree(node, device)):
                upgrades = probe and not node.runs_own_code and probe.changes(libraries)
                raise StaleError(
                    f"The step '{node.name}' now gives other values than this version holds. "
                    f"{f'Libraries have changed: {upgrades}' if upgrades else _UNSEEN}. {_REMEDY}"
                )
        self._sound.add(node.key)

    def require_same_files(self, node: Node, trace: Trace) -> None:
        """Raise an error if a file in `trace`, just read, has changed since the version."""
        # A listed folder may have gained the new samples' own files.
        for entry, state in (item for item in trace.items() if not item[0].startswith("folder:")):
            if self._files_of(node).get(entry, state) != state:
                raise StaleError(
                    f"The step '{node.name}' reads {entry.partition(':')[2]}, which has changed "
                    f"since this version. {_REMEDY}"
                )

    @cached_property
    def _libraries(self) -> Libraries:
        return library_versions()

    def _rows_agree(self, node: Node, device: str) -> bool:
        """Whether a few rows come out as stored, or none can be computed from the store."""
        table, inside = self.version.table(node.work.table), node.task_nodes
        bases = {node.work.basis, node.input_basis, *(b for each in inside for b in each.bases)}
        # A version holds neither the source's samples nor its rows' seeds.
        is_repeatable = not any(n.needs.samples or n.needs.seeded or n.needs.epochs for n in inside)
        is_repeatable &= not node.needs.external
        is_repeatable &= not any(n.step.own_code and n.step.own_code.is_unchecked for n in inside)
        if not (is_repeatable and node.stores_rows and bases <= table.bases.keys()):
            return True
        eligible = np.flatnonzero(table.splits != TRAIN) if node.epochs else np.arange(len(table))
        count = min(_ROWS, len(eligible)) * (node.needs.rows != "pool")
        positions = eligible[np.linspace(0, len(eligible) - 1, count).astype(np.int64)]
        rows = Rows(node, table, positions, np.full(count, NO_EPOCH))
        with suppress(TensorprepError):  # a server need not have the files of the training rows
            try:
                check_rows(Task("check", rows, {}, self.store, device, 1, Stop(), self._libraries))
            except StaleError:
                return False
        return True

    def _files_of(self, node: Node) -> Trace:
        """Return all files that the step read for the version's rows, with their hashes."""
        if node.key not in self._files:
            files: Trace = {}
            for spare in self.version.spare:
                if spare.step_key == traces_key(node.key):
                    stored = StoredRows(self.store, node.step.kind, *spare[1:], "files")
                    for text in {*as_texts(node.name, stored.take(np.arange(len(stored))).values)}:
                        files |= from_text(text)
            self._files[node.key] = files
        return self._files[node.key]
