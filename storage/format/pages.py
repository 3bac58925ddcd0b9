"""Cut a large version into pages, which other versions share. See docs/format.md."""

import json
import zlib
from collections.abc import Callable, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorprep.storage.backend import scratch
from tensorprep.storage.format.cuts import cut, marks_of
from tensorprep.storage.format.ids import Counted
from tensorprep.storage.format.labels import Tags, are_all_absent, as_stored
from tensorprep.storage.format.table import NO_LABEL, ROOT, Table
from tensorprep.storage.format.version import Version
from tensorprep.storage.keys import Array, Keys, Positions, as_lines, digest, scramble


class Content(NamedTuple):
    arrays: dict[str, Array]
    classes: list[str] | None = None  # what its labels' numbers or columns stand for


class Page(NamedTuple):
    name: str
    rows: slice
    content: Callable[[], Content]


@dataclass(frozen=True)
class Paging:
    """A version cut into pages."""

    version: Version
    rows: list[Page]  # of the source's rows, each with all their children
    spare: list[list[Page]]
    dropped: dict[str, list[Page]]

    @property
    def pages(self) -> dict[str, Page]:
        lists = self.rows, *self.spare, *self.dropped.values()
        return {page.name: page for pages in lists for page in pages}

    def metadata(self) -> dict[str, Any]:
        """Return the metadata of the version's manifest, which names all its pages."""
        ids, labels = self.version.rows.ids, self.version.rows.labels
        listed: dict[str, Any] = {
            "rows": [page.name for page in self.rows],
            "spare": [[page.name for page in pages] for pages in self.spare],
            "dropped": {
                step: [page.name for page in pages] for step, pages in self.dropped.items()
            },
            "labels": [labels.dtype.name, *labels.shape[1:]],
        }
        if isinstance(ids, Counted):
            starts = np.array([page.rows.start for page in self.rows])
            firsts = ids.in_source(starts).tolist() if len(ids) else [0]
            listed["ids"] = {"prefixes": ids.prefixes, "lengths": ids.lengths, "firsts": firsts}
        return self.version.metadata() | {"pages": listed}


def paging_of(version: Version) -> Paging | None:
    """Cut a version into pages, or return None if it is small enough for its manifest."""
    parts: list[Sized] = [version.rows, *version.children.values(), *version.dropped.values()]
    parts += [spare.keys for spare in version.spare]
    if max(map(len, parts)) <= scratch.page_rows():
        return None
    cuts = cut(marks_of(version.rows.keys), weights=_with_children(version))
    return Paging(
        version,
        _pages(partial(_rows, version), cuts),
        [_pages(partial(_keys, spare.keys), cut(marks_of(spare.keys))) for spare in version.spare],
        {step: _dropped_pages(rows) for step, rows in version.dropped.items()},
    )


def _pages(content: Callable[[slice], Content], cuts: list[slice]) -> list[Page]:
    def name(arrays: dict[str, Array], classes: list[str] | None) -> str:
        return digest([{n: a.dtype.name for n, a in arrays.items()}, classes], *arrays.values())

    return [Page(name(*content(rows)), rows, partial(content, rows)) for rows in cuts]


def _with_children(version: Version) -> Positions | None:
    """Count each source row together with its children. None if there are no children."""
    rows = len(version.rows)
    counts = [np.bincount(version.ancestors(t, ROOT), minlength=rows) for t in version.children]
    return sum(counts, np.ones(rows, np.int64)) if counts else None


def _rows(version: Version, rows: slice) -> Content:
    table, places = version.rows, {ROOT: rows}
    labels, classes = _labels(table, rows)
    arrays = {"keys": as_lines(table.keys[rows]), "splits": table.splits[rows]}
    arrays |= _ids(table, rows) | labels
    for name in (ROOT, *version.children):
        whole = version.table_arrays(name)
        if parentage := version.table(name).parentage:
            parents = places[parentage.table]
            places[name] = slice(*np.searchsorted(parentage.rows, [parents.start, parents.stop]))
        arrays |= {title: array[places[name]] for title, array in whole.items()}
        if parentage:
            arrays[f"parents.{name}"] = parentage.rows[places[name]] - parents.start
    return Content(arrays, classes)


def _ids(table: Table, rows: slice) -> dict[str, Array]:
    """Return a page's ids. Positions are left out, or an insertion would change all later pages."""
    if not isinstance(ids := table.ids, Counted):
        return {"ids": ids.encoded(rows)}
    if ids.chosen is None or scratch.is_run(chosen := ids.chosen[rows]):
        return {}
    return {"steps": chosen - chosen[:1]}


def _labels(table: Table, rows: slice) -> tuple[dict[str, Array], list[str] | None]:
    """Return a page's labels, numbered by the classes that occur in it, and those classes.

    A new class then changes no other page.
    """
    labels = table.labels[rows]
    if isinstance(labels, Tags):
        return _tags(labels, table.classes)
    if (labels == NO_LABEL).all():
        return {}, None
    if not table.classes:
        return {"labels": labels}, None
    found = labels.any(axis=0) if labels.ndim > 1 else np.bincount(labels - NO_LABEL)[1:]
    used = sorted(np.flatnonzero(found).tolist(), key=table.classes.__getitem__)
    classes = [table.classes[number] for number in used]
    if labels.ndim > 1:
        return {"labels": np.ascontiguousarray(labels[:, used])}, classes
    numbers = np.full(len(table.classes) + 1, NO_LABEL, np.int32)
    numbers[used] = np.arange(len(used))
    return {"labels": numbers[labels]}, classes


def _tags(tags: Tags, classes: list[str]) -> tuple[dict[str, Array], list[str] | None]:
    if not len(tags) or (are_all_absent(tags) and len(tags.unknown) == tags.width):
        return {}, None
    found = np.union1d(np.flatnonzero(tags.counts()), tags.unknown_if_used)
    used = sorted(found.tolist(), key=classes.__getitem__)
    numbers = np.full(tags.width, NO_LABEL)
    numbers[used] = np.arange(len(used))
    return as_stored(tags.renumbered(numbers, len(used))), [classes[number] for number in used]


def _keys(keys: Keys, rows: slice) -> Content:
    return Content({"keys": as_lines(keys[rows])})


def _dropped_pages(dropped: list[tuple[str, str]]) -> list[Page]:
    def content(rows: slice) -> Content:
        return Content({"dropped": np.frombuffer(json.dumps(dropped[rows]).encode(), np.uint8)})

    codes = np.fromiter((zlib.crc32(name.encode()) for name, _ in dropped), np.uint64)
    return _pages(content, cut(scramble(codes)))
