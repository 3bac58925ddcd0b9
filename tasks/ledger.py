"""What a run has done so far. Its tasks write here from their threads."""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass

from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Keys, as_keys

# Raise the number whenever `load` learns to read what it used to reject.
_REJECTED = "rejected 2"


@dataclass(frozen=True)
class Receipt:
    computed: dict[str, bytes]
    rejected: dict[str, dict[bytes, str]]
    seconds: dict[str, float]
    notices: dict[str, int]


class Ledger:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._lock = threading.Lock()
        self._computed: dict[str, list[bytes]] = defaultdict(list)
        self._rejected: dict[str, dict[bytes, str]] = defaultdict(dict)
        self.progress: Counter[str] = Counter()  # rows handled, by step name
        self.seconds: dict[str, float] = defaultdict(float)
        self.notices: Counter[str] = Counter()  # how many rows each remark is about
        self.stop = threading.Event()

    def add(self, step: str, keys: Keys) -> None:
        with self._lock:
            self._computed[step].append(keys.tobytes())
            self.progress[step] += len(keys)

    def computed(self, step: str) -> Keys:
        return as_keys(self._computed[step])

    def notice(self, remark: str, rows: int) -> None:
        with self._lock:
            self.notices[remark] += rows

    def reject(self, step_key: str, row_key: bytes, reason: str) -> None:
        with self._lock:
            self._rejected[step_key][row_key] = reason

    def rejected(self, step_key: str) -> dict[bytes, str]:
        """The reason for each row key that a step has rejected, in this run or an earlier one."""
        with self._lock:
            return (self._index.get(_REJECTED, step_key) or {}) | self._rejected[step_key]

    def receipt(self) -> Receipt:
        """What a task in another process has done, for the run's own ledger."""
        computed = {step: b"".join(parts) for step, parts in self._computed.items()}
        return Receipt(computed, dict(self._rejected), dict(self.seconds), dict(self.notices))

    def absorb(self, receipt: Receipt) -> None:
        for step, keys in receipt.computed.items():
            self.add(step, as_keys([keys]))
        for step, seconds in receipt.seconds.items():
            self.seconds[step] += seconds
        for step_key, reasons in receipt.rejected.items():
            self._rejected[step_key] |= reasons
        self.notices.update(receipt.notices)
        self.remember_rejections()

    def remember_rejections(self) -> None:
        steps = [step_key for step_key, rows in list(self._rejected.items()) if rows]
        self._index.put(_REJECTED, {step_key: self.rejected(step_key) for step_key in steps})
