"""A source behind a URL. Objects are known by a tag of their content, and read only if it is new.

A file without such a tag is hashed on every scan: its size and time could both survive an edit.
"""

import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tensorprep.errors import UsageError, explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import locked, stamp_of
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, UNTAGGED, RemotePath, Stamp, is_url
from tensorprep.storage.backend.remote_cache import private_cache
from tensorprep.storage.format.ids import Ids, Texts, encoded
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Array, digest
from tensorprep.storage.store import MARKER
from tensorprep.tasks.core.files.listing import Collected, File, as_stamps
from tensorprep.tasks.core.files.opening import open_file
from tensorprep.tasks.core.files.walk import Listing, distinct_texts, is_hidden
from tensorprep.tasks.core.remarks import HIDDEN


class Objects(NamedTuple):
    """A part of a listing, with names from the source's URL on."""

    names: Ids
    stamps: Array
    prefixes: list[str]  # that are yet to be listed


def list_prefixes(url: str, prefixes: list[str], *, deep: bool) -> Objects:
    """All below them, or else one level. Each ends with a slash, or is empty."""

    def listed(prefix: str) -> tuple[dict[str, Stamp], list[str]]:
        place = RemotePath(f"{url}/{prefix}".removesuffix("/"))
        with explained(f"read {place}"):
            found, below = (place.descendants(), []) if deep else place.level()
        objects = {prefix + name: seen for name, seen in found.items() if name or not prefix}
        return objects, [f"{prefix}{name}/" for name in below]

    names, stamps, left = scratch.Pile(), scratch.Pile(), list[str]()
    with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
        for found, below in pool.map(listed, prefixes):
            untagged = [name for name, seen in found.items() if seen[3] == UNTAGGED]
            tags = pool.map(partial(_content_tag, url), untagged)
            found |= {n: (found[n][0], 0, 0, tag) for n, tag in zip(untagged, tags, strict=True)}
            names.add(encoded([*found]))
            # Without the time, since a copy of the same content keeps its ETag.
            stamps.add(as_stamps([(size, 0, 0, tag) for size, _, _, tag in found.values()]))
            left += below
    return Objects(Texts(names.array()), stamps.array(), left)


def _content_tag(url: str, name: str) -> int:
    if name and any(map(is_hidden, name.split("/"))):  # it will be passed over
        return UNTAGGED
    try:
        return RemotePath(f"{url}/{name}".removesuffix("/")).content_tag()
    except OSError:  # it then counts as new, and a reader that needs it reports the trouble
        return secrets.randbits(64)


def list_objects(url: str, parts: list[Objects] | None = None) -> Listing:
    """In any order. `parts` are what tasks have listed."""
    parts = parts or [list_prefixes(url, [""], deep=True)]
    if not any(len(part.names) for part in parts):
        raise UsageError(f"There is nothing at {url}. Check the URL.")
    unusual = [n for p in parts for n in p.names if not n.isascii() or n.endswith(f"/{MARKER}")]
    stores = tuple(name.removesuffix(MARKER) for name in unusual if name.endswith(f"/{MARKER}"))
    texts, found, hidden = distinct_texts(unusual), Collected(url), set()
    for part in parts:
        stamps = (
            seen for rows in scratch.spans(len(part.stamps)) for seen in part.stamps[rows].tolist()
        )
        for name, seen in zip(part.names, stamps, strict=True):
            if name.startswith(stores):
                continue
            if not name:
                found.add(RemotePath(url).name, seen, url)
            elif any(map(is_hidden, steps := name.split("/"))):  # a folder counts once
                hidden.add("/".join(steps[: [*map(is_hidden, steps)].index(True) + 1]))
            else:
                text = texts.get(name, name)
                found.add(text, seen, f"{url}/{name}" if text != name else "")
    (listing := Listing(found.files())).pass_over(HIDDEN, sorted(hidden))
    return listing


def mirror(url: str, files: Sequence[File], index: Index) -> Path:
    """A local copy, for the kinds of source whose readers need real files."""
    root = private_cache("sources") / digest(url)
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
                unfinished = path.with_name(f".{path.name}.part")
                RemotePath(file.path).download(unfinished)
                unfinished.replace(path)
            return _identity(file), stamp_of(path)

        with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
            copied = dict(zip((file.id for file in files), pool.map(update, files), strict=True))
        index.put("mirrors", {url: copied})
    return root / files[0].id if files[0].path == url else root


def _identity(file: File) -> tuple[int, int]:
    return file.status.st_size, file.status.st_ino


def starts_like_an_image(path: str) -> bool:
    from tensorprep.tasks.codecs.images.formats import sniff

    with RemotePath(path).open() if is_url(path) else open_file(path) as file:
        return sniff(file.read(64)) is not None
