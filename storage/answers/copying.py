"""Hand the answers behind a version's rows to another store."""

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.answers.ledger import AnswerWriter, Ledger, in_parts
from tensorprep.storage.answers.turns import turn_to_ask
from tensorprep.storage.format.records import StepRecord
from tensorprep.storage.index.locating import Entry
from tensorprep.storage.joins import contains, find
from tensorprep.storage.keys import Keys
from tensorprep.storage.store import Store


def copy_answers(
    name: str, step: StepRecord, rows: Keys, source: Store, target: Store
) -> list[Entry]:
    """Copy the answers that those rows have asked for. Refuse if the target was told otherwise."""
    key = step.details["answers"]
    with turn_to_ask(target, key, lambda: None):
        ours, theirs = Ledger(source, key), Ledger(target, key)
        at = find(ours.keys, theirs.keys)
        for part in in_parts(np.flatnonzero(at >= 0), ours.rows_at_once):
            pairs = zip(ours.read(part), theirs.read(at[part]), strict=True)
            if any(one.content != other.content for one, other in pairs):
                raise UsageError(
                    f"{target.root} has recorded other answers of '{name}' for the same rows. "
                    "Copy to a new store."
                )
        writer = AnswerWriter(target, key, name, step.settings)
        new = np.flatnonzero((at < 0) & contains(rows, ours.rows))
        parts = in_parts(new, ours.rows_at_once)
        return [entry for part in parts for entry in writer.write(ours.read(part))]
