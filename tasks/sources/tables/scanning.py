"""Give a table's columns their roles, and make a scan of its rows."""

from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import UsageError, some
from tensorprep.storage.index import Index
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.version import NO_LABEL
from tensorprep.tasks.sources.layout import SPLIT_OF_WORD, split_in_name
from tensorprep.tasks.sources.scan import Scan, position_ids, sample_keys, source_splits
from tensorprep.tasks.sources.spec import NO_LABELS, SourceSpec
from tensorprep.tasks.sources.tables.combined import Combined
from tensorprep.tasks.sources.tables.features import read_features
from tensorprep.tasks.sources.tables.labels import read_labels
from tensorprep.tasks.sources.tables.numbers import NumberReader
from tensorprep.tasks.sources.tables.pictures import EmbeddedImages, named_images, names_images
from tensorprep.tasks.sources.tables.table import (
    Table,
    as_text,
    column_name,
    encode,
    is_null,
)
from tensorprep.tasks.sources.texts import EMPTY_TEXT, scan_texts
from tensorprep.tasks.sources.walk import File

_ROWS_KEYED_AT_ONCE = 2**16


def scan_tables(tables: list[Table], files: list[File], source: SourceSpec, index: Index) -> Scan:
    """`files` are those of `tables`, if they have any."""
    rows = Combined(tables)
    if not len(rows):
        problem = "".join(f" {place}: {reason}." for place, reason in tables[0].rejected[:1])
        raise UsageError(f"{tables[0].name} has a header but no rows.{problem} Check the file.")
    files = [file for file in files if file.id in {table.name for table in rows.tables}]
    scan = _Scanner(rows, files, source, index).scan()
    scan.rejected += [rejection for table in tables for rejection in table.rejected]
    return scan


class _Scanner:
    def __init__(self, rows: Combined, files: list[File], source: SourceSpec, index: Index) -> None:
        self._rows, self._files, self._source, self._index = rows, files, source, index
        self._numbers = NumberReader(rows, source)
        self._kinds = {
            rows.find("columns", title): str(kind) for title, kind in source.columns.items()
        }
        self._taken = {column_name(title) for title in source.named_columns()} | set(self._kinds)
        self._labels = self._label_columns()
        self._roles = {role: self._role_column(role) for role in ("id", "split", "group")}

    def scan(self) -> Scan:
        rows, scan = self._rows, self._content()
        if self._roles["id"]:
            scan.ids, scan.ids_are_positions = self._ids(self._roles["id"]), False
        scan.splits = self._splits()
        # An id that merely happens to be there may be a row number, which sorting would change.
        if by := self._roles["group"] or (self._roles["id"] if self._source.id else None):
            words, positions = encode(rows.cells(by))
            scan.groups = np.where(positions < 0, scan.keys, sample_keys([*words, ""])[positions])
        if self._labels:
            scan.labels, scan.classes, is_absent = read_labels(
                rows, self._labels, self._source, self._numbers
            )
            self._reject_unlabelled(is_absent, scan.splits)
            scan.labels = scan.labels.copy()  # Arrow's arrays are read-only
            scan.labels[is_absent] = NO_LABEL
        elif self._source.label is None:
            rows.notes.append("There is no label; --label names its column.")
        scan.notes, scan.warnings = rows.notes, rows.warnings
        return self._without_problems(scan)

    def _label_columns(self) -> list[str]:
        label = self._source.label
        if label is None:
            return ["label"] if "label" in self._rows.names and "label" not in self._taken else []
        if label == NO_LABELS:
            return []
        return [self._rows.find("label", t) for t in ([label] if isinstance(label, str) else label)]

    def _role_column(self, role: str) -> str | None:
        """As set; else a column named after the role, if its values fit."""
        if title := getattr(self._source, role):
            return self._rows.find(role, title)
        is_everywhere = all(role in table.columns for table in self._rows.tables)
        if not is_everywhere or role in self._taken:
            return None
        words, positions = encode(self._rows.cells(role))
        fits = {
            "id": len(words) == len(positions),
            "split": any(word.lower() in SPLIT_OF_WORD for word in words),
            "group": self._image_column() is not None,  # elsewhere it may well be a feature
        }
        if fits[role]:
            self._rows.notes.append(f"The column '{role}' gives each row its {role}.")
        return role if fits[role] else None

    def _image_column(self) -> str | None:
        rows, given = self._rows, self._source.image
        embedded = [column_name(title) for title in rows.tables[0].embedded]
        if given:
            return (
                column_name(given) if column_name(given) in embedded else rows.find("image", given)
            )
        if self._source.text or not self._files:
            return None
        columns = rows.tables[0].columns.items()
        found = embedded or [name for name, cells in columns if names_images(cells)]
        found = [name for name in found if name not in self._kinds]
        if len(found) > 1:
            raise UsageError(f"The columns {some(found)} all hold images. Set `image:` to one.")
        return found[0] if found else None

    def _content(self) -> Scan:
        rows, source = self._rows, self._source
        named = [(table.name, split_in_name(table.name)) for table in rows.tables]
        ids = position_ids(named, rows.lengths, short=False)
        image = self._image_column()
        if source.text:
            cells = as_text(rows.cells(name := rows.find("text", source.text)))
            rows.reject(is_null(cells), EMPTY_TEXT)
            rows.notes.append(f"Text: {name}.")
            return replace(scan_texts(ids, cells.fill_null("").to_pylist()), ids_are_positions=True)
        if image is None:
            return self._features(ids)
        rows.notes.append(f"Images: {image}.")
        if image in rows.names:
            paths, keys, read = named_images(rows, image, self._files, source, self._index)
            return Scan("images", paths, keys, read, is_self_contained=False)
        if lacking := [t.name for t in rows.tables if image not in map(column_name, t.embedded)]:
            raise UsageError(f"{some(lacking)} lacks the images '{image}'. Move it away.")
        embedded = EmbeddedImages(self._files, image)
        return Scan("images", ids, embedded.keys(rows, source), embedded, ids_are_positions=True)

    def _features(self, ids: list[str]) -> Scan:
        rows = self._rows
        others = {*self._labels, *self._roles.values()}
        others |= {name for name, kind in self._kinds.items() if kind == "ignore"}
        names = [name for name in rows.names if name not in others]
        found = read_features(rows, names, self._kinds, self._numbers)
        starts = range(0, len(rows), _ROWS_KEYED_AT_ONCE)
        keys = [sample_keys(found.matrix[start : start + _ROWS_KEYED_AT_ONCE]) for start in starts]
        schema = {"columns": [[name, kind] for name, kind in found.kinds.items()]}
        matrix = found.matrix
        return Scan(
            "table",
            ids,
            np.concatenate(keys),
            lambda at: matrix[at],
            schema=schema,
            words=found.words,
            ids_are_positions=True,
        )

    def _ids(self, name: str) -> list[str]:
        words, positions = encode(self._rows.cells(name))
        self._rows.reject(positions < 0, f"its '{name}' is empty")
        return [words[at].replace("\0", " ") if at >= 0 else "" for at in positions.tolist()]

    def _splits(self) -> NDArray[np.uint8] | None:
        rows, name = self._rows, self._roles["split"]
        if name is None:
            return source_splits(
                [(t.name, split_in_name(t.name)) for t in rows.tables], rows.lengths
            )
        words, positions = encode(rows.cells(name))
        splits = np.array([*(SPLIT_OF_WORD.get(word.lower(), -1) for word in words), -1])[positions]
        rows.reject(splits < 0, f"its '{name}' is not train, val or test")
        return splits.astype(np.uint8)

    def _reject_unlabelled(self, is_absent: Array, splits: NDArray[np.uint8] | None) -> None:
        """A whole split may go without labels, as a competition's test set does."""
        splits = np.zeros(len(is_absent), np.uint8) if splits is None else splits
        if is_absent.all():
            raise UsageError(f"The label column '{self._labels[0]}' is empty. Name another.")
        self._rows.reject(is_absent & np.isin(splits, splits[~is_absent]), "it has no label")

    def _without_problems(self, scan: Scan) -> Scan:
        rows = self._rows
        if not scan.ids_are_positions:
            counts = Counter(name for row, name in enumerate(scan.ids) if row not in rows.problems)
            if repeated := next((name for name, count in counts.items() if count > 1), None):
                places = [rows.place(row) for row, name in enumerate(scan.ids) if name == repeated]
                raise UsageError(
                    f"Two rows have the id '{repeated}': {places[0]} and {places[1]}. Remove one, "
                    "or set `id:` to a unique column; `group:` keeps related rows in one split."
                )
        if not rows.problems:
            return scan
        kept: Positions = np.delete(np.arange(len(rows)), list(rows.problems))
        rejected = [
            (
                rows.place(row) if scan.ids_are_positions else scan.ids[row] or rows.place(row),
                reason,
            )
            for row, reason in rows.problems.items()
        ]
        return replace(scan.take(kept), rejected=rejected)
