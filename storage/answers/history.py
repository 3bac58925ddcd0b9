"""Which answers a dataset's step has used, and which of them its user has given up."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Self

from tensorprep.errors import DamageError
from tensorprep.storage.format.records import read_json, write_json
from tensorprep.storage.store import Store


@dataclass
class History:
    """The past of one external step in one dataset."""

    ledgers: list[str] = field(default_factory=list)  # the keys of its answers
    # By step key: the time of the newest answer that the user has agreed to replace, in a run that
    # has not got to all.
    waived: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, store: Store, dataset: str, step: str) -> Self:
        noted = None
        with suppress(DamageError):
            noted = read_json(store.run_path(dataset, f"{step}.answers"))
        history = cls(**noted or {})
        with suppress(DamageError):  # a copy, or a run that found all rows stored, leaves no note
            if (ref := store.ref(dataset)) and (old := store.run(dataset, ref.run).steps.get(step)):
                history.add(old.details.get("answers"))
        return history

    def add(self, ledger: str | None) -> None:
        if ledger and ledger not in self.ledgers:
            self.ledgers.append(ledger)

    def write(self, store: Store, dataset: str, step: str) -> None:
        write_json(store.run_path(dataset, f"{step}.answers"), asdict(self))
