"""A task's work, packed for another process: its own rows, and where to find the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata

import numpy as np

from tensorprep.errors import UsageError
from tensorprep.storage.backend.files import Place, stamp_of
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Positions
from tensorprep.storage.store import Store
from tensorprep.tasks.devices import choose_device
from tensorprep.tasks.ledger import Ledger, Receipt
from tensorprep.tasks.machine import usable_cores
from tensorprep.tasks.sources.base.scan import Samples, Scan
from tensorprep.tasks.sources.images.reader import FileBytes
from tensorprep.tasks.work import Context, Work


@dataclass(frozen=True)
class Parcel:
    function: Callable[[Context, Work], None]
    work: Work
    scan: Scan
    store: str
    lease: Place
    device: str
    threads: int | None
    sharing: int  # tasks that may run on one machine at once
    flow_run_id: str | None

    def __call__(self) -> Receipt:
        require_same_store(self.lease)
        ledger, threads = Ledger(Index(None)), self.threads or usable_cores() // self.sharing
        device = choose_device(self.device if self.work.node.wants_accelerator else "cpu")
        store, threads = Store(self.store), max(threads, 1)
        context = Context(store, self.scan, ledger, [], device, threads, self.flow_run_id)
        self.function(context, self.work)
        return ledger.receipt()


def own_part(scan: Scan, work: Work) -> tuple[Scan, Work]:
    """Image files go by name. Rows of a table or an array go along, if they are needed."""
    rows, positions = np.unique(work.rows, return_inverse=True)
    reads_source = not any(n.stores_rows for n in work.node.lineage() if n is not work.node)
    read: Callable[[Positions], Samples] = partial(_pick, [])
    if reads_source and (work.node.fit or not work.node.view):
        files = scan.read
        read = files.of(rows) if isinstance(files, FileBytes) else partial(_pick, files(rows))
    words = scan.words if work.node.fit else {}
    own = Scan(scan.modality, [], scan.keys[:0], read, schema=scan.schema, words=words)
    return own, replace(work, source=work.source.take(rows), rows=positions)


def require_same_store(lease: Place) -> None:
    """The run's lease shows that it is the same store, and not just the same path."""
    if not stamp_of(lease):
        raise UsageError(
            f"A worker cannot see the store {lease.parent.parent}. Use a URL, or a folder that "
            "every machine has under the same path."
        )


def require_same_release(version: str) -> None:
    if version != (own := metadata.version("tensorprep")):
        raise UsageError(f"A worker has tensorprep {own}. Install {version} there.")


def _pick(samples: Samples, rows: Positions) -> Samples:
    if isinstance(samples, np.ndarray):
        return samples[rows]
    return [samples[row] for row in rows]
