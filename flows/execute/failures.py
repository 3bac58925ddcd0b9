"""Note a failed run in the store, where `ls` and `show` find it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorprep.errors import CancelledError, TensorprepError
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.spec.job import default_name
from tensorprep.flows.spec.options import Options
from tensorprep.hiding import without_known_secrets
from tensorprep.storage.store import Store


@contextmanager
def failure_noted(run: RunState, *, is_unattended: bool = False) -> Iterator[None]:
    """Note the block's error in the store, and raise it again.

    A mistyped command should make no dataset, so a first run's error is noted only if the run
    `is_unattended`.
    """
    try:
        yield
    except Exception as error:
        job = run.job
        with suppress(TensorprepError):  # the store itself may be what failed
            is_due = not (job.options.limit or isinstance(error, CancelledError))
            if is_due and (is_unattended or job.previous):
                _note(job.store, job.name, error, run.flow_run_id)
        raise


def note_unreadable(target: str, options: Options, error: Exception, flow_run_id: str) -> None:
    """Note that a pipeline file cannot be read, under the dataset that it last made."""
    with suppress(TensorprepError):
        (store := Store(options.store)).require_present()
        file = str(Path(target).expanduser().resolve())
        made = (n for n in store.names() if store.find_run(n).summary.get("pipeline") == file)
        _note(store, options.name or next(made, default_name(Path(target))), error, flow_run_id)


def _note(store: Store, name: str, error: Exception, flow_run_id: str | None) -> None:
    store.create()
    store.note_failure(name, told(error), flow_run_id)


def told(error: BaseException) -> str:
    """Return the error's text for the store and for events, without any secret that it quotes."""
    text = str(error) if isinstance(error, TensorprepError) else repr(error)
    return without_known_secrets(re.sub(r"://[^\s/]*@", "://", text))
