"""Curate rows that come from no table, such as photos, as if their metadata were one."""

from dataclasses import replace
from functools import partial

import numpy as np

from tensorprep.errors import UsageError, some
from tensorprep.storage.format.ids import as_ids
from tensorprep.storage.format.labels import are_all_absent
from tensorprep.storage.keys import Array
from tensorprep.storage.meta.rows import id_cells, label_cells, split_cells
from tensorprep.storage.meta.table import LENT, PROBLEM
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import RawTable
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.files.listing import Files
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.splitting import with_used_classes
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.curation.columns import Columns
from tensorprep.tasks.sources.curation.joins import Own
from tensorprep.tasks.sources.tables.named_files import NamedFiles
from tensorprep.tasks.sources.tables.scanning import Scanner
from tensorprep.tasks.sources.tables.surroundings import Surroundings

_FIELD_NAMES = {"images": "image", "arrays": "array"}  # by codec, if not its own name


def curated(scan: Scan, source: TableSpec, cache: PartCache) -> Scan:
    """Return the rows with their joins and conditions, and with the roles that columns have."""
    if source.text:
        raise UsageError(
            f"`text` is for tables. To give these rows a text from a column, write `fields: "
            f"{{caption: {source.text}}}` in its place."
        )
    meta = scan.meta.table if scan.meta else None
    columns = dict(zip(meta.column_names, meta.columns, strict=True)) if meta else {}
    rows = Combined([RawTable("The source", columns, np.arange(1, len(scan.keys) + 1))])
    is_labelled = scan.labels is not None and not are_all_absent(scan.labels)
    if is_labelled and scan.classes and not source.label_type:  # a corrected 3 is still a class
        source = source.model_copy(update={"label_type": "class"})
    found = _Curator(scan, rows, source, cache, is_labelled=is_labelled).scan()
    return with_used_classes(found, scan.classes) if "label" in rows.names else found


class _Curator(Scanner):
    """A scanner whose rows have their ids and their first fields already."""

    def __init__(
        self, given: Scan, rows: Combined, source: TableSpec, cache: PartCache, *, is_labelled: bool
    ) -> None:
        self._given, self._is_labelled = given, is_labelled
        named = NamedFiles(rows, Surroundings(Listing(Files.of([])), cache), source)
        super().__init__(rows, source, cache, named, {})

    def _joined(self) -> Columns:
        given, source = self._given, self._source
        own = {"id": partial(id_cells, as_ids(given.ids))}
        if self._is_labelled and given.labels is not None:
            own["label"] = partial(label_cells, given.labels, given.classes)
        if given.splits is not None:
            own["split"] = partial(split_cells, given.splits)
        fields = given.meta.table.schema if given.meta and source.parts else ()
        settled = {f.name: (f.metadata or {}).get(PROBLEM, b"").decode() for f in fields}
        for name in source.asked_of_parts().written:  # these have their types from all parts' cells
            settled.pop(name, None)
        self._lent = {f.name for f in fields if LENT in (f.metadata or {})}
        settled |= {"group": ""} if "group" in self._rows.names else {}
        return Columns(self._rows, source, Own(own, given.ids_are_positions), settled)

    def _column_fields(self) -> list[str]:
        """Return the fields that name columns. One that does not may name the rows' own sample."""
        specs, known = self._source.fields, self._rows.names
        names = [name for name in specs if not specs[name].files and name not in self._given.fields]
        others = [
            name
            for name in names
            if not (
                specs[name].column or specs[name].kind == "features" or column_name(name) in known
            )
        ]
        may_be_own = len(self._given.fields) < 2 and not self._source.has_paired_files
        is_first = others[:1] == [*specs][:1] and len(names) == len(specs) > 1
        self._own_name = others[0] if others and may_be_own and is_first else None
        return [name for name in names if name != self._own_name]

    def _without_roles(self) -> set[str]:
        names, joins = {*self._rows.names}, self._columns.joins
        by_name = {"label", "split", "group"} & joins.touched
        return names - by_name - (set() if self._given.splits is not None else {*joins.added})

    def _other_columns(self, scan: Scan) -> list[str]:
        return [name for name in super()._other_columns(scan) if name not in self._lent]

    def _find_file_column(self) -> None:
        return None

    def _role_column(self, role: str) -> str | None:
        if role == "group" and not self._source.group:
            return role if role in self._rows.names and role not in self._taken else None
        return None if role == "id" else super()._role_column(role)

    def _content(self, splits: Array | None) -> Scan:
        given = self._given
        scan = replace(given, notes=[], warnings=[*given.warnings], rejected=[*given.rejected])
        self._rows.notes[:0] = given.notes
        if self._labels:
            of_objects = (f.classes for f in given.fields.values() if f.extents is not None)
            scan.classes = [*dict.fromkeys(name for classes in of_objects for name in classes)]
            how = f"{given.labels_from}, corrected by " * bool(
                self._is_labelled and given.labels_from
            )
            scan.labels_from = f"{how}the column {some(map(repr, self._labels))}"
        if not self._fields:
            return scan
        scan.fields = dict(given.fields)
        if len(given.fields) < 2:
            usual = next(iter(given.fields), _FIELD_NAMES.get(given.modality, given.modality))
            scan.fields = {self._own_name or usual: given.as_field()}
        for name in self._fields:
            if name in scan.fields:
                raise UsageError(
                    f"The rows have a field '{name}' already. Give yours another name."
                )
            scan.fields[name] = self._field(name, given.ids, splits)
            scan.absorb(scan.fields[name])
            scan.classes = [*dict.fromkeys([*scan.classes, *scan.fields[name].classes])]
        return scan

    def _name_of(self, scan: Scan, row: int) -> str:
        return scan.ids[row]
