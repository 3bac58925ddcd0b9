"""A version's manifest, and its pages."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from tensorprep.storage.backend import scratch
from tensorprep.storage.backend.files import Place, atomic_write
from tensorprep.storage.format.artifact import Artifact, checksum, file_metadata
from tensorprep.storage.format.ids import Counted, Ids, Texts
from tensorprep.storage.format.labels import (
    LabelPile,
    Labels,
    Tags,
    compacted,
    popped_labels,
    tags_of,
)
from tensorprep.storage.format.pages import Page, Paging
from tensorprep.storage.format.ptfile import leaves
from tensorprep.storage.format.ptwriter import save_arrays
from tensorprep.storage.format.table import NO_LABEL, ROOT
from tensorprep.storage.format.version import ColumnInfo, Dropped, Version, columns_in
from tensorprep.storage.keys import KEY_BYTES, Array, as_lines, digest

_NO_KEYS = np.empty((0, KEY_BYTES), np.uint8)


def write_manifest(
    path: Place, version: Version, paging: Paging | None, flow_run_id: str | None
) -> None:
    description = f"The {len(version.rows):,} rows of a dataset, and the steps of its columns"
    metadata = {"kind": "version", "description": description, "flow_run_id": flow_run_id}
    if paging:
        _write(path, {}, metadata | paging.metadata())
    else:
        arrays = version.arrays() | {"keys": as_lines(version.rows.keys)}
        _write(path, arrays, metadata | version.metadata())


def write_page(path: Place, page: Page) -> None:
    arrays, classes = page.content()
    description = f"{page.rows.stop - page.rows.start:,} rows of a version"
    _write(path, arrays, {"kind": "page", "description": description, "classes": classes})


@dataclass(frozen=True)
class Manifest:
    """A stored version's file. It reads the version's pages only when they are needed."""

    file: Artifact
    read_pages: Callable[[list[str]], Iterable[Artifact]]

    @property
    def id(self) -> str:
        return str(self.file.metadata["key"])

    @cached_property
    def columns(self) -> dict[str, ColumnInfo]:
        return columns_in(self.file.metadata)

    @property
    def spare(self) -> list[tuple[str, str]]:
        """The column and the step key of each list of spare keys."""
        return [*map(tuple, self.file.metadata.get("spare", ()))]

    @property
    def keying(self) -> str:
        """A hash that two versions share if the same page needs the same stored rows in both."""
        reads_labels = any("label" in column.keyed_by for column in self.columns.values())
        # A page leaves out the labels' numbers, and their shape if it has none.
        return self.id if reads_labels else digest(self.file.metadata["columns"])

    @property
    def label_form(self) -> tuple[str, int, bool]:
        """The labels' dtype and number of axes, and whether they are classes."""
        labels = self._empty_labels if self._listed else self.file.arrays.get("data.labels")
        if labels is None:
            return Tags.dtype.name, Tags.ndim, True
        return labels.dtype.name, labels.ndim, bool(self.file.metadata["classes"])

    @property
    def row_pages(self) -> list[str]:
        return list(self._listed.get("rows", ()))

    @property
    def pages(self) -> list[str]:
        others = *self._listed.get("spare", ()), *self._listed.get("dropped", {}).values()
        return self.row_pages + [name for names in others for name in names]

    def holds(self, version: Version, paging: Paging | None) -> bool:
        """Whether this manifest stores that version, down to the keys that its id leaves out."""
        if self._listed:
            return paging is not None and paging.metadata().items() <= self.file.metadata.items()
        return self.id == version.id and self.version().is_stored_as(version)

    def shared_with(self, row_pages: list[str]) -> set[str]:
        """Return the pages of rows that another version has too, which a comparison can skip."""
        return {name for name, _ in Counter(self.row_pages).items() & Counter(row_pages).items()}

    def dropped(self) -> Dropped:
        if self._listed:
            return {
                step: [*self._dropped(names)] for step, names in self._listed["dropped"].items()
            }
        content = self.file.arrays.get("data.dropped")
        return {} if content is None else json.loads(content.tobytes())

    def version(self, without: Container[str] = ()) -> Version:
        """Read the version, leaving out the pages of rows or of spare keys named in `without`."""
        if not self._listed:
            arrays = _arrays(self.file)
            ids = Texts(np.append(arrays["ids"], np.uint8(0))[: None if len(self.file.keys) else 0])
            labels = popped_labels(arrays, self.file.metadata["classes"])
            assert labels is not None
            return Version.from_stored(self.file.metadata, arrays, ids, labels, self.dropped())
        arrays, all_ids, labels = self._rows(without)
        for number, names in enumerate(self._listed["spare"]):
            pages = self.read_pages([name for name in names if name not in without])
            keys = (page.arrays["keys"] for page in pages)
            arrays[f"spare.{number}"] = scratch.joined(chain([_NO_KEYS], keys))
        return Version.from_stored(self.file.metadata, arrays, all_ids, labels, self.dropped())

    @property
    def _listed(self) -> dict[str, Any]:
        listed: dict[str, Any] = self.file.metadata.get("pages", {})
        return listed

    @property
    def _empty_labels(self) -> Array:
        dtype, *shape = self._listed["labels"]
        return np.empty((0, *shape), dtype)

    def _rows(self, without: Container[str]) -> tuple[dict[str, Array], Ids, Labels]:
        names, counted = self.row_pages, self._listed.get("ids")
        wanted = [at for at, name in enumerate(names) if name not in without]
        read = wanted or [0]  # any page tells which arrays there are
        piles: dict[str, scratch.Pile] = defaultdict(scratch.Pile)
        labels = LabelPile()
        for at, page in zip(read, self.read_pages([names[at] for at in read]), strict=True):
            arrays = _arrays(page)
            if counted:
                steps = arrays.pop("steps", None)
                steps = np.arange(len(page.keys)) if steps is None else steps
                arrays["ids"] = counted["firsts"][at] + steps
            of_page = self._labels(page, popped_labels(arrays, page.metadata["classes"] or ()))
            labels.add(of_page if wanted else of_page[:0])
            for table, parent in self.file.metadata.get("tables", {}).items():
                before = piles["keys" if parent == ROOT else f"parents.{parent}"]
                arrays[f"parents.{table}"] = arrays[f"parents.{table}"] + len(before)
            for name, array in arrays.items():
                piles[name].add(array if wanted else array[:0])
        arrays = {name: pile.array() for name, pile in piles.items()}
        ids = arrays.pop("ids")
        if not counted:
            return arrays, Texts(ids), labels.labels()
        is_whole = len(ids) == sum(counted["lengths"])
        all_ids = Counted(counted["prefixes"], counted["lengths"], None if is_whole else ids)
        return arrays, all_ids, labels.labels()

    def _labels(self, page: Artifact, stored: Labels | None) -> Labels:
        """Return the labels that a page has `stored`, numbered by the version's classes."""
        classes, form = page.metadata["classes"], self._empty_labels
        has_tags = isinstance(compacted(form, self.file.metadata["classes"]), Tags)
        if stored is None and has_tags:
            return Tags.unlabelled(len(page.keys), form.shape[1])
        if stored is None:
            return np.full((len(page.keys), *form.shape[1:]), NO_LABEL, form.dtype)
        if classes is None:
            return stored
        numbers = [self._class_numbers[name] for name in classes]
        if has_tags and (isinstance(stored, Tags) or not classes):
            return tags_of(stored).renumbered(numbers, form.shape[1])
        if stored.ndim == 1:
            return np.array([*numbers, NO_LABEL], form.dtype).take(stored)
        labels = np.zeros((len(stored), *form.shape[1:]), form.dtype)
        labels[:, numbers] = stored
        return labels

    @cached_property
    def _class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.file.metadata["classes"])}

    def _dropped(self, names: list[str]) -> Iterator[tuple[str, str]]:
        for page in self.read_pages(names):
            yield from json.loads(page.arrays["data.dropped"].tobytes())


def _arrays(file: Artifact) -> dict[str, Array]:
    return {name.removeprefix("data."): array for name, array in file.arrays.items()}


def _write(path: Place, arrays: dict[str, Array], metadata: dict[str, Any]) -> None:
    data = {name: array for name, array in arrays.items() if name != "keys"}
    content: dict[str, Any] = {"data": data, "keys": arrays.get("keys", _NO_KEYS)}
    shapes = {name: list(array.shape) for name, array in data.items()}
    dtypes = {name: array.dtype.name for name, array in data.items()}
    metadata = file_metadata(shapes, dtypes) | {"key": path.stem} | metadata
    tensors = {name: (array.dtype.name, array) for name, array in leaves(content)}
    metadata["checksum"] = checksum(metadata, tensors)
    with atomic_write(path) as file:
        save_arrays(content | {"metadata": metadata}, file)
