"""A source behind a URL. Objects are known by ETag and size, and read only if those are new."""

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tensorprep.errors import UsageError, explained
from tensorprep.storage.backend.files import cache_folder, locked, stamp_of
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, RemotePath, Stamp, is_url
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import content_key, digest
from tensorprep.storage.store import MARKER
from tensorprep.tasks.sources.archives.opening import open_file
from tensorprep.tasks.sources.base.remarks import HIDDEN
from tensorprep.tasks.sources.base.walk import File, Listing, distinct_texts, is_hidden
from tensorprep.tasks.sources.pictures.traits import Examined


def list_objects(url: str) -> Listing:
    with explained(f"read {url}"):
        found = RemotePath(url).descendants()
    if not found:
        raise UsageError(f"There is nothing at {url}. Check the URL.")
    stores = tuple(name.removesuffix(MARKER) for name in found if name.endswith(f"/{MARKER}"))
    listing, hidden = Listing(), set()
    for name, text in distinct_texts(
        [name for name in found if not name.startswith(stores)]
    ).items():
        parts = name.split("/")
        depth = next((at for at, part in enumerate(parts) if name and is_hidden(part)), None)
        if depth is None:
            size, _, _, tag = found[name]
            status: Any = SimpleNamespace(st_size=size, tag=tag)
            path = f"{url}/{name}" if name else url
            listing.files.append(File(text or RemotePath(url).name, path, status))
        else:
            hidden.add("/".join(parts[: depth + 1]))  # a folder counts once, as on a disk
    listing.files.sort()
    listing.pass_over(HIDDEN, hidden)
    return listing


def examine_images(url: str, files: list[File], index: Index) -> dict[str, Examined]:
    """The key and the header of each object that is still there, or None if it is no image."""
    old = index.get("remote image headers", url) or {}
    known = {f.path: old[f.path] for f in files if old.get(f.path, [None])[0] == _identity(f)}

    def examine(file: File) -> None:
        from tensorprep.tasks.sources.pictures.headers import read_header

        with explained(f"read {file.path}"):
            try:
                # Its start tells if an object of another name is worth downloading.
                if file.status.st_size > 2**20 and not starts_like_an_image(file.path):
                    known[file.path] = _identity(file), None
                    return
                content = RemotePath(file.path).read_bytes()
            except FileNotFoundError:
                return
        header = read_header(io.BytesIO(content), file.path)
        known[file.path] = _identity(file), header and (content_key(content), *header)

    pool = ThreadPoolExecutor(TRANSFERS_AT_ONCE)
    try:
        list(pool.map(examine, [file for file in files if file.path not in known]))
    finally:
        pool.shutdown(cancel_futures=True)
        if known != old:
            index.put("remote image headers", {url: known})
    return {path: examined for path, (_, examined) in known.items()}


def mirror(url: str, files: list[File], index: Index) -> Path:
    """A local copy, for the kinds of source whose readers need real files."""
    root = cache_folder() / "sources" / digest(url)
    with locked(root.with_suffix(".lock")), explained(f"copy {url} to {root}"):
        known: dict[str, Any] = index.get("mirrors", url) or {}
        for stale in {path for path in root.rglob("*") if path.is_file()} - {
            root / f.id for f in files
        }:
            stale.unlink()

        def update(file: File) -> tuple[Any, Stamp | None]:
            path = root / file.id
            if known.get(file.id) != (_identity(file), stamp_of(path)):
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = path.with_name(f".{path.name}.part")
                RemotePath(file.path).download(partial)
                partial.replace(path)
            return _identity(file), stamp_of(path)

        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            copied = dict(zip((file.id for file in files), pool.map(update, files), strict=True))
        index.put("mirrors", {url: copied})
    return root / files[0].id if files[0].path == url else root


def _identity(file: File) -> tuple[int, int]:
    status: Any = file.status
    return status.st_size, status.tag


def starts_like_an_image(path: str) -> bool:
    from tensorprep.tasks.sources.pictures.formats import sniff

    with RemotePath(path).open() if is_url(path) else open_file(path) as file:
        return sniff(file.read(64)) is not None
