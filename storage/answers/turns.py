"""Let one run at a time ask a step's questions, so that two never pay for the same."""

import fcntl
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tensorprep.errors import explained
from tensorprep.storage.backend.notices import CLAIM, Notice, posted
from tensorprep.storage.backend.remote import RemotePath
from tensorprep.storage.store import Store

_SECONDS_BETWEEN_TRIES = 0.5


@contextmanager
def turn_to_ask(store: Store, key: str, on_wait: Callable[[], None]) -> Iterator[None]:
    """Hold the turn for the answers under a key. `on_wait` is called while another run has it."""
    place = store.root / "leases" / f"{key}.asking"
    while True:
        with ExitStack() as held:
            if _lock(place, held) if isinstance(place, Path) else _post(place, held):
                yield
                return
        on_wait()
        time.sleep(random.SystemRandom().uniform(0, _SECONDS_BETWEEN_TRIES))


def _lock(path: Path, held: ExitStack) -> bool:
    with explained(f"write {path}"):
        path.parent.mkdir(exist_ok=True)
        file = held.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough if a fork shares it
    return True


def _post(folder: RemotePath, held: ExitStack) -> bool:
    """Post a notice, and look for others. Of two that do so at once, at least one sees both."""
    (notice := held.enter_context(Notice(folder, CLAIM))).post()
    return sum(posted(folder, notice).values()) == 1
