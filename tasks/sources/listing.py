"""List a source's files: below a folder or a URL, and inside its archives.

Objects are known by a tag of their content. A file without one is hashed on every scan, since its
size and time could both survive an edit.
"""

import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from tensorprep.errors import UsageError, explained
from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.remote import TRANSFERS_AT_ONCE, UNTAGGED, RemotePath, Stamp
from tensorprep.storage.format.ids import Ids, Texts, encoded
from tensorprep.storage.keys import Array
from tensorprep.storage.store import MARKER
from tensorprep.tasks.core.files.listing import ARCHIVE, Collected, File, as_stamps, named
from tensorprep.tasks.core.files.opening import archive_at, member_status
from tensorprep.tasks.core.files.walk import Listing, distinct_texts, hidden_part, text_of
from tensorprep.tasks.core.remarks import HIDDEN, Remarks
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.names import ignore_pattern
from tensorprep.tasks.sources.base.spec import SourceSpec


class Objects(NamedTuple):
    """A part of a listing, with names from the source's URL on."""

    names: Ids
    stamps: Array
    prefixes: list[str]  # that are yet to be listed


def list_prefixes(url: str, prefixes: list[str], *, deep: bool) -> Objects:
    """List all below the prefixes, or else one level. Each ends with a slash, or is empty."""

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
    if name and hidden_part(name) is not None:  # it will be passed over
        return UNTAGGED
    try:
        return RemotePath(f"{url}/{name}".removesuffix("/")).content_tag()
    except OSError:  # it then counts as new, and a reader that needs it reports the trouble
        return secrets.randbits(64)


def list_objects(url: str, parts: list[Objects] | None = None) -> Listing:
    """Return the objects below a URL, in any order. `parts` are what tasks have listed."""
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
                found.add([RemotePath(url).name], [seen], {RemotePath(url).name: url})
            elif (top := hidden_part(name)) is not None:
                hidden.add(top)
            else:
                text = texts.get(name, name)
                found.add([text], [seen], {text: f"{url}/{name}"} if text != name else {})
    files = found.files()
    is_folder = len(files) != 1 or files[0].path != url or bool(ARCHIVE.search(url))
    (listing := Listing(files, is_folder)).pass_over(HIDDEN, sorted(hidden))
    return listing


def without_ignored(listing: Listing, spec: SourceSpec) -> Listing:
    """Return the listing without the files that `ignore:` names."""
    if not spec.ignore:
        return listing
    ignored = named(listing.files, ignore_pattern(spec.ignore).fullmatch)
    listing = listing.with_files(listing.without(ignored))
    listing.pass_over("set to be ignored", (file.id for file in ignored))
    return listing


def without_joined(listing: Listing, spec: SourceSpec) -> Listing:
    """Return the listing without the joined tables that lie among the source's own files."""
    root = f"{spec.place}/"
    inside = [join.place[len(root) :] for join in spec.join if join.place.startswith(root)]
    if not (inside := [f"{text_of(name)}/" for name in inside]):
        return listing
    joined = named(listing.files, lambda name: f"{name}/".startswith(tuple(inside)))
    return listing.with_files(listing.without(joined))


def with_members(listing: Listing, archives: Sequence[File], cache: PartCache) -> Listing:
    """Return the listing with the archives' members in place of those archives.

    Their ids start with the archive's, unless that is the source itself.
    """
    opened, inside, remarks = [], [], Remarks()
    for archive, (members, replaced) in zip(archives, cache.read(_members, archives), strict=True):
        if "[Content_Types].xml" in members or any(n.endswith("/data.pkl") for n in members):
            continue  # a workbook, or a file of torch.save
        opened.append(archive)
        prefix, hidden = f"{archive.id}/" * (archive.path != cache.spec.place), set()
        for name, text in distinct_texts([*members]).items():
            size, problem = members[name]
            if (part := hidden_part(text)) is not None:
                hidden.add(prefix + part)
            elif problem:
                remarks.rejected.append((prefix + text, problem))
            else:
                status = member_status(archive.status, size)
                inside.append(File(prefix + text, f"{archive.path}/{name}", status))
        remarks.pass_over(HIDDEN, sorted(hidden))
        remarks.pass_over("replaced by a later member", (prefix + name for name in replaced))
    (listing := listing.with_files(sorted([*listing.without(opened), *inside]))).absorb(remarks)
    return listing


def _members(path: str) -> tuple[dict[str, tuple[int, str | None]], list[str]]:
    archive = archive_at(path)
    members = {name: (size, archive.problem(name)) for name, size in archive.sizes.items()}
    return members, sorted(archive.replaced)
