"""Take a dataset out of a store. Its rows are left to gc, since others may share them."""

import re
from contextlib import suppress
from pathlib import Path

from tensorprep.errors import UsageError, suggest
from tensorprep.storage.backend.files import Place, listing, remove
from tensorprep.storage.store import Store

_OWN_FILE = re.compile(r".+\.(json|npy|html)", re.DOTALL)


def files_of(store: Store, name: str) -> list[Place]:
    """List a dataset's files, refs first, so that removal never leaves a ref without its record."""
    store.require_present()
    paths = (
        store.ref_path(name, "any"),
        store.run_path(name, "any"),
        store.report_path(name, "", ""),
    )
    files = [path.parent / file for path in paths for file in listing(path.parent, _OWN_FILE)]
    if not files:
        raise UsageError(f"No dataset '{name}' in {store.root}. {suggest(name, store.names())}")
    return files


def remove_dataset(store: Store, name: str) -> None:
    with store.lock():
        for path in (files := files_of(store, name)):
            remove(path)
        for folder in {path.parent for path in files if isinstance(path, Path)}:
            with suppress(OSError):  # it has files that are not ours
                folder.rmdir()
