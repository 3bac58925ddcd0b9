"""Make a scan of a table's rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.backend.scratch import by_page, picked, where
from tensorprep.storage.format.ids import Ids, as_ids
from tensorprep.storage.format.table import NO_LABEL
from tensorprep.storage.joins import repeats
from tensorprep.storage.keys import Array, combined
from tensorprep.storage.meta.rows import as_integers, id_cells, label_cells, split_cells
from tensorprep.tasks.codecs.chat.codec import ChatCodec
from tensorprep.tasks.codecs.tables.features import read_features
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    RawTable,
    as_text,
    is_binary,
    is_null,
    is_text,
    words_of,
)
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.codecs.tables.matrix import Matrix
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.remarks import UNRELATED, Remarks
from tensorprep.tasks.core.samples import Clip, sample_keys
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.names import split_in_name
from tensorprep.tasks.sources.base.scan import Scan, with_fields
from tensorprep.tasks.sources.base.splitting import (
    copy_keys,
    least_among_copies,
    split_keys,
    with_used_classes,
)
from tensorprep.tasks.sources.columns.labels import read_labels
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.columns.splits import own_splits, unused_splits
from tensorprep.tasks.sources.curation.joins import Lazy
from tensorprep.tasks.sources.fields.spool import SpooledField
from tensorprep.tasks.sources.tables.conversations import (
    LayoutOf,
    chat_layout,
    named_parts,
    read_conversations,
    require_no_verdicts,
    scan_conversations,
)
from tensorprep.tasks.sources.tables.embedded import scan_embedded
from tensorprep.tasks.sources.tables.feature_rows import keys_of_features
from tensorprep.tasks.sources.tables.fields import spooled
from tensorprep.tasks.sources.tables.named_files import TITLES, NamedFiles, kind_named_in
from tensorprep.tasks.sources.tables.objects import Size, photo_sizes, scan_objects
from tensorprep.tasks.sources.tables.parts import FeatureReader, left_in_parts, scan_column, tidy
from tensorprep.tasks.sources.tables.roles import Roles, word_keys
from tensorprep.tasks.sources.tables.segments import Segments
from tensorprep.tasks.sources.tables.surroundings import Surroundings
from tensorprep.tasks.sources.texts import EMPTY_TEXT


def scan_tables(
    tables: list[RawTable],
    files: list[File],
    source: TableSpec,
    cache: PartCache,
    listing: Listing,
    held: dict[str, SpooledField] | None = None,
) -> Scan:
    """Return the rows of some tables, which are those of `files` unless they are in memory.

    `held` has the fields that came beside the tables.
    """
    unrelated = _unrelated(tables, source)
    tables = [table for table in tables if table.name not in unrelated]
    for table in tables:
        tidy(table, source, keeps_lines=bool(held))
    rows = Combined(tables, files)
    if not len(rows):
        problem = "".join(f" {place}: {reason}." for place, reason in tables[0].rejected[:1])
        raise UsageError(f"{tables[0].name} has a header but no rows.{problem} Check the file.")
    named = NamedFiles(rows, Surroundings(listing, cache), source)
    scan = Scanner(rows, source, cache, named, held or {}).scan()
    for table in tables:
        scan.absorb(Remarks(rejected=table.rejected, skipped=table.skipped))
    scan.pass_over(UNRELATED, unrelated)
    return scan


def _unrelated(tables: list[RawTable], source: TableSpec) -> list[str]:
    """Return the tables with other columns than the splits have, or than the settings mean."""
    columns = {table.name: {*table.columns, *table.embedded} for table in tables}
    named = set(map(column_name, source.named_columns()))
    main = [titles for name, titles in columns.items() if split_in_name(name) is not None]
    main = main or [titles for titles in columns.values() if named and named <= titles]
    shared = set.intersection(*main) - named if main else set()
    others = (t.name for t in tables if not chat_layout(t, source))  # each may have its own layout
    return [name for name in others if not columns[name] >= shared and "split" not in columns[name]]


class Scanner(Roles):
    """Reads the rows' fields, ids, splits and labels from the columns that have those roles."""

    def scan(self) -> Scan:
        rows, source = self._rows, self._source
        splits, splits_from = own_splits(rows, self._roles["split"])
        scan = self._content(splits)
        if self._roles["id"]:
            scan.ids, scan.ids_are_positions = self._ids(self._roles["id"]), False
        self._columns.joins.require_same_ids(are_counted=scan.ids_are_positions)
        if splits is not None:
            scan.splits, scan.splits_from = splits, splits_from
        self._group(scan)
        is_met = self._columns.met(self._of_every_row(scan), scan)
        if source.time:
            scan.times, scan.time_from = self._columns.times(), column_name(source.time)
        if self._labels:
            scan.labels, classes, is_absent = read_labels(
                rows, self._labels, self._source, self._numbers
            )
            has_pairs = any("pairs" in field.schema for field in scan.by_basis.values())
            if self._in_chat and not (has_pairs or source.label or source.may_test("label")):
                require_no_verdicts(rows, classes, self._columns.typed)
            scan.classes = [*dict.fromkeys([*classes, *scan.classes])] if scan.classes else classes
            self._reject_unlabelled(is_absent, is_met, scan.splits)
            if isinstance(scan.labels, np.ndarray):  # tags have the mark already
                scan.labels = scan.labels.copy()  # Arrow's arrays are read-only
                scan.labels[is_absent] = NO_LABEL
        elif (
            source.label is None
            and scan.labels is None
            and not (scan.classes or self._in_chat or source.time or len(scan.fields) > 1)
        ):
            rows.notes.append("There is no label; --label names its column.")
        if scan.splits is None:
            rows.warnings += unused_splits(rows, self._taken)
        scan.meta = self._columns.metadata(self._other_columns(scan))
        scan.notes, scan.warnings = rows.notes + scan.notes, rows.warnings + scan.warnings
        scan = self._without_problems(scan, is_met)
        scan.rejected = scan.rejected + self._columns.joins.rejected
        scan.is_self_contained &= not (source.join or source.where or self._columns.lent)
        is_split_by_id = source.id and not self._roles["group"] and len(scan.ids)
        if is_split_by_id and (copies := copy_keys(scan)) is not None:
            scan.groups = least_among_copies(split_keys(scan), copies)
        scan.is_curated = True
        return with_used_classes(scan, []) if source.where else scan

    def _group(self, scan: Scan) -> None:
        """Give a scan the keys of its groups. A row with an empty cell there is a group of one."""
        # An id that merely happens to be there may be a row number, which sorting would change.
        by = self._group_columns or [*filter(None, [self._source.id and self._roles["id"]])]
        if not (columns := [*map(self._rows.cells, by)]):
            return
        is_empty = np.any([is_null(as_text(cells)) for cells in columns], axis=0)
        keys = [*map(word_keys, columns)]
        joint = by_page(lambda *parts: combined(parts), *keys) if keys[1:] else keys[0]
        scan.groups = by_page(np.where, is_empty, split_keys(scan), joint)
        if self._source.group and is_empty.any():
            self._rows.warnings.append(
                f"`group` is empty in {counted(int(is_empty.sum()), 'row')}, of which each is "
                f"split by itself. Fill in {some(by)}, or leave those out with `where:`."
            )

    def _of_every_row(self, scan: Scan) -> Lazy:
        """Return what a condition reads as id, label and split, unless columns have those names."""
        own = {"id": lambda: as_integers(id_cells(as_ids(scan.ids)))}
        if (labels := scan.labels) is not None:
            own["label"] = lambda: as_integers(label_cells(labels, scan.classes))
        if len(self._labels) == 1:
            own["label"] = partial(self._columns.typed, self._labels[0])
        return own | ({} if scan.splits is None else {"split": partial(split_cells, scan.splits)})

    def _name_of(self, scan: Scan, row: int) -> str:
        """Return what a rejected row is called."""
        place = self._rows.place
        return place(row) if scan.ids_are_positions else scan.ids[row] or place(row)

    def _content(self, splits: Array | None) -> Scan:
        rows, source, ids = self._rows, self._source, self._positions()
        if source.fields:
            return self._with_fields(ids, splits)
        if source.text:
            return self._texts(rows.find_plain("text", source.text), ids, EMPTY_TEXT)
        if self._in_chat:
            return self._conversations(partial(chat_layout, source=source), ids)
        if (column := self._file_column) is None:
            self._point_out_files()
            return replace(self._features(ids), is_self_contained=not source.root)
        kind = self._kind
        if column not in rows.names and kind == "image" and not source.image:
            kind = found if (found := rows.embedded[column]) in TITLES else kind
        scan = self._file_field(column, kind, source, ids, splits)
        if kind != "image" and (unused := self._unused_columns({column})):
            rows.notes.append(f"To read {some(unused)} too, name the columns in `fields:`.")
        return scan

    def _point_out_files(self) -> None:
        for name, cells in self._rows.tables[0].columns.items():
            is_free = name not in self._taken and name not in self._added
            if is_free and (kind := kind_named_in(cells)) not in (None, "image"):
                self._rows.notes.append(
                    f"The column '{name}' names {kind} files. `type: {kind}` reads those."
                )

    def _with_fields(self, ids: Sequence[str], splits: Array | None) -> Scan:
        names = self._source.fields  # objects come last, since they need their images
        order = sorted(names, key=lambda name: names[name].kind == "objects")
        fields = {name: self._field(name, ids, splits) for name in order}
        scan = with_fields({name: fields[name] for name in names})
        scan.classes = [*dict.fromkeys(c for field in scan.fields.values() for c in field.classes)]
        # One image may have several captions.
        if scan.ids is not ids and len(repeats(as_ids(scan.ids).keys())[0]):
            scan.ids, scan.ids_are_positions = ids, True
        takes_the_rest = self._held or not all(field.columns for field in self._fields.values())
        if not takes_the_rest and (unused := self._unused_columns(self._in_fields)):
            self._rows.notes.append(f"Columns that no field uses: {some(unused, 10)}.")
        return scan

    def _field(self, name: str, ids: Sequence[str], splits: Array | None) -> Scan:
        rows, source, lacking = self._rows, self._source, f"it has no {name}"
        kind, columns = self._fields.get(name, (source.fields[name].kind, []))
        if kind == "features":
            return self._features(ids, columns)
        if columns and kind == "text":
            return self._texts(rows.find_plain(f"fields: {name}", columns[0]), ids, lacking)
        if columns and kind == "record":
            rows.notes.append(f"Records: {columns[0]}.")
            scan = scan_column(rows, columns[0], source, is_record=True)
            rows.reject(scan.keys == sample_keys([""]), lacking)
            return replace(scan, ids=ids)
        if columns and kind == ChatCodec.name:
            return self._conversations(partial(named_parts, name, columns, source=source), ids)
        if columns and kind == "objects":
            return scan_objects(rows, columns[0], ids, self._photo_sizes, source)
        if columns and kind and (kind in TITLES or columns[0] not in rows.names):
            return self._file_field(columns[0], kind, source.for_field(name), ids, splits)
        if columns and kind == "bytes" and is_text(rows.cells(columns[0])):
            scan = self._named.scan_bytes(columns[0], name, self._cache)
            return replace(scan, ids=ids, ids_are_positions=True)
        if columns and kind:
            self._held[name] = spooled(name, kind, rows.cells(columns[0]), source)
        return self._held_field(self._held[name], name, source.for_field(name), ids)

    def _conversations(self, layout_of: LayoutOf, ids: Sequence[str]) -> Scan:
        rows, source = self._rows, self._source
        self._in_chat |= {name for table in rows.tables for name in layout_of(table).values()}
        scan = replace(scan_conversations(rows, layout_of), ids=ids)
        reader = partial(read_conversations, layout_of)
        return left_in_parts(scan, reader, rows, source) if source.leaves_in_file() else scan

    def _held_field(
        self, held: SpooledField, name: str, source: TableSpec, ids: Sequence[str]
    ) -> Scan:
        if not held.rows:
            raise UsageError(f"No row has a value for the field '{name}'. Check it, and `root:`.")
        scan, is_lacking = held.scan(len(self._rows), source)
        self._rows.reject(is_lacking, f"it has no {name}")
        return replace(scan, ids=ids)

    def _photo_sizes(self) -> list[Size]:
        """Return the size of each row's image, where the rows have one in a file."""
        column = next((f.columns[0] for f in self._fields.values() if f.kind == "image"), "")
        if column in self._rows.embedded:
            return [*chain(*self._cache.read(partial(photo_sizes, column), self._rows.parts))]
        files = self._named.files.get(column, [None] * len(self._rows))
        present = [*dict.fromkeys(filter(None, files))]
        sizes = dict(
            zip(present, self._cache.read(partial(photo_sizes, None), present), strict=True)
        )
        return [sizes[file][0] if file else None for file in files]

    def _texts(self, name: str, ids: Sequence[str], if_empty: str) -> Scan:
        cells = as_text(self._rows.cells(name))
        self._rows.reject(is_null(cells), if_empty)
        self._rows.notes.append(f"Text: {name}.")
        return replace(scan_column(self._rows, name, self._source, is_record=False), ids=ids)

    def _file_field(
        self, column: str, kind: str, source: TableSpec, ids: Sequence[str], splits: Array | None
    ) -> Scan:
        rows, title = self._rows, TITLES.get(kind, "Files")
        rows.notes.append(f"{title}: {column}.")
        if column in rows.names and is_binary(rows.cells(column).type):
            held = spooled(column, kind, rows.cells(column), source)
            return self._held_field(held, column, source, ids)
        if column in rows.names:
            scan = self._named.scan(column, kind, source, splits, self._cache)
            return self._in_parts(scan, ids, source) if kind in ("audio", "video") else scan
        if lacking := [t.name for t in rows.tables if column not in t.embedded]:
            raise UsageError(f"{some(lacking)} lacks the {title.lower()} '{column}'. Move it away.")
        return scan_embedded(rows, column, kind, ids, source, self._cache)

    def _in_parts(self, scan: Scan, ids: Sequence[str], source: TableSpec) -> Scan:
        """Return a scan of recordings in which each row is the part that its line names."""
        ignored = {name for name, kind in self._kinds.items() if kind == "ignore"}
        segments = Segments(self._rows, scan.ids, {*ignored, *self._labels}, self._numbers)
        if not segments.column or len(self._rows.problems) == len(self._rows):
            return scan
        if not scan.codec.can_be_cut:
            segments.require_none()
            return scan
        clips = cast(list[Clip], scan.read(np.arange(len(self._rows))))
        scan.amend(segments.spans(np.array([clip.seconds for clip in clips], float)))
        self._timing += segments.columns
        is_named_twice = len({*scan.ids}) < len(scan.ids)
        return replace(scan, ids=ids, ids_are_positions=True) if is_named_twice else scan

    def _features(self, ids: Sequence[str], names: Sequence[str] = ()) -> Scan:
        """Return the features in these columns, or else in all that have no other use."""
        rows = self._rows
        others = {*self._labels, *self._roles.values(), *self._in_fields, *rows.entered}
        others |= {name for name, kind in self._kinds.items() if kind == "ignore"}
        others |= self._added - self._kinds.keys()
        others |= {column_name(self._source.time)} if self._source.time else set()
        others |= {*self._source.asked.with_roles} if self._source.asked else set()
        names = names or [name for name in rows.names if name not in others]
        found = read_features(rows, [*names], self._kinds, self._numbers)
        matrix, name = found.matrix, ascii([self._source.place, names[0]])
        schema: dict[str, Any] = {"columns": [[name, kind] for name, kind in found.kinds.items()]}
        scan = Scan(
            "table",
            ids,
            keys_of_features(matrix, self._cache.index, name),
            matrix.rows,
            schema=schema | ({"units": found.units} if found.units else {}),
            words=found.words,
            dialect=self._source.dialect(),
            ids_are_positions=True,
        )
        if not found.draws_by_matrix:
            drawing = Matrix(found.drawing)
            scan.draw_keys = keys_of_features(drawing, self._cache.index, f"draws of {name}")
        reader = FeatureReader(self._source, found.kinds, self._numbers.marks, self._numbers.orders)
        # Units and spellings may show only in all tables together. Tasks then get the values.
        is_alike = self._source.leaves_in_file() and reader.gives(rows, scan.keys)
        return left_in_parts(scan, reader, rows, self._source) if is_alike else scan

    def _ids(self, name: str) -> Ids:
        cells = as_text(self._rows.cells(name))
        self._rows.reject(is_null(cells), f"its '{name}' is empty")
        return as_ids(word.replace("\0", " ") for word in words_of(cells))

    def _reject_unlabelled(
        self, is_absent: Array, is_met: Array, splits: NDArray[np.uint8] | None
    ) -> None:
        """Reject rows without a label, unless their whole split has none, as in a competition."""
        splits = np.zeros(len(is_absent), np.uint8) if splits is None else splits
        if is_absent[is_met].all():
            how = " No row has found its line in the joined table." * (
                self._labels[0] in self._added
            )
            raise UsageError(f"The label column '{self._labels[0]}' is empty.{how} Name another.")
        labelled = np.unique(splits[is_met & ~is_absent])
        self._rows.reject(is_absent & np.isin(splits, labelled), "it has no label")

    def _without_problems(self, scan: Scan, is_met: Array) -> Scan:
        rows, is_kept = self._rows, is_met.copy()
        is_kept[list(rows.problems)] = False
        kept = where(is_kept)
        if not scan.ids_are_positions:
            later, first = repeats(picked(as_ids(scan.ids).keys(), kept))
            if len(later):
                one, other = (int(kept[at[first.argmin()]]) for at in (first, later))
                raise UsageError(
                    f"Two rows have the id '{scan.ids[one]}': {rows.place(one)} and "
                    f"{rows.place(other)}. Remove one, or set `id:` to a unique column; `group:` "
                    "keeps related rows in one split."
                )
        if is_kept.all():
            return scan
        problems = ((row, reason) for row, reason in rows.problems.items() if is_met[row])
        rejected = [(self._name_of(scan, row), reason) for row, reason in problems]
        return replace(scan.take(kept), rejected=scan.rejected + rejected)
