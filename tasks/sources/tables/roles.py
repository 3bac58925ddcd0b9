"""Decide which columns of a table hold its files, fields, ids, labels, splits and groups."""

import re
from functools import partial

from tensorprep.errors import UsageError, some
from tensorprep.storage.backend.scratch import joined
from tensorprep.storage.format.ids import Ids
from tensorprep.storage.joins import repeats
from tensorprep.storage.keys import Keys, text_keys
from tensorprep.storage.meta.rows import id_cells
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    as_text,
    chunks_of,
    distinct,
    is_binary,
    words_of,
)
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.names import split_in_name
from tensorprep.tasks.sources.base.scan import Scan, position_ids
from tensorprep.tasks.sources.base.spec import NO_LABELS
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.columns.splits import split_column
from tensorprep.tasks.sources.curation.columns import Columns
from tensorprep.tasks.sources.curation.joins import Own
from tensorprep.tasks.sources.fields.spool import SpooledField
from tensorprep.tasks.sources.tables.conversations import chat_layout
from tensorprep.tasks.sources.tables.embedded import kind_of_file
from tensorprep.tasks.sources.tables.fields import column_field
from tensorprep.tasks.sources.tables.named_files import TITLES, NamedFiles, kind_named_in

_IMAGE_WORDS = "image|img|photo|picture"


class Roles:
    """Joins a source's tables, and gives each column its role by a setting or by its name."""

    def __init__(
        self,
        rows: Combined,
        source: TableSpec,
        cache: PartCache,
        named: NamedFiles,
        held: dict[str, SpooledField],
    ) -> None:
        self._rows, self._source, self._cache = rows, source, cache
        self._named, self._held = named, held
        self._columns = self._joined()
        self._added = {*self._columns.joins.added, *self._columns.joins.ignored}
        self._timing: list[str | None] = []  # the columns that cut recordings
        self._fields = {
            name: column_field(name, source.fields[name], rows, named)
            for name in self._column_fields()
        }
        self._in_fields = {column for field in self._fields.values() for column in field.columns}
        self._numbers = self._columns.reader
        self._kinds = {
            rows.find("columns", title): str(kind) for title, kind in source.columns.items()
        }
        self._kinds |= {name: kind for name, kind in source.kinds.items() if name in rows.names}
        self._taken = {column_name(title) for title in source.named_columns()} | set(self._kinds)
        self._taken |= self._in_fields | self._without_roles() | self._columns.joins.ignored
        self._in_chat = {name for t in rows.tables for name in chat_layout(t, source).values()}
        self._labels = self._label_columns()
        self._kind = source.type if source.type in TITLES else "image"  # of the files in a column
        self._file_column = self._find_file_column()
        self._roles = {role: self._role_column(role) for role in ("id", "split", "group")}
        more = {f"group {title}": rows.find_plain("group", title) for title in source.groups[1:]}
        self._roles |= more
        self._group_columns = [*filter(None, [self._roles["group"]]), *more.values()]

    def _joined(self) -> Columns:
        """Join the source's tables. A row's id is in a column, or is its file, or its number."""
        rows, source = self._rows, self._source
        columns = rows.tables[0].columns.items() if source.join else ()
        files = [name for name, cells in columns if kind_named_in(cells)]
        file = column_name(source.image) if source.image else next(iter(files), None)
        file = file if file in rows.names else None
        if (column := column_name(source.id or "id")) not in rows.names:
            cells = rows.cells(file) if file and source.join and not source.text else None
            if cells is None or len(distinct(cells)[0]) < len(cells):
                own = {"id": lambda: id_cells(self._positions())}
                return Columns(rows, source, Own(own, is_counted=True, file=file))
            column = str(file)
        return Columns(rows, source, Own({"id": partial(rows.cells, column)}, is_counted=False))

    def _column_fields(self) -> list[str]:
        return [name for name in self._source.fields if name not in self._held]

    def _without_roles(self) -> set[str]:
        """Return the columns that get no role from their names or their words."""
        return set()

    def _positions(self) -> Ids:
        named = [(table.name, split_in_name(table.name)) for table in self._rows.tables]
        return position_ids(named, self._rows.lengths, short=False)

    def _label_columns(self) -> list[str]:
        label = self._source.label
        if label is None:
            return ["label"] if "label" in self._rows.names and "label" not in self._taken else []
        if label == NO_LABELS:
            return []
        return [self._rows.find("label", t) for t in ([label] if isinstance(label, str) else label)]

    def _role_column(self, role: str) -> str | None:
        """Return the column that is set, or else one named after the role if its values fit."""
        if (
            title := next(iter(self._source.groups), None)
            if role == "group"
            else getattr(self._source, role)
        ):
            return self._rows.find_plain(role, title)
        if role == "split":
            return split_column(self._rows, {*self._taken, *self._labels})
        is_everywhere = all(role in table.columns for table in self._rows.tables)
        if not is_everywhere or role in self._taken or self._rows.is_nested(role):
            return None
        if role == "id":
            cells = as_text(self._rows.cells(role))
            fits = not cells.null_count and not len(repeats(word_keys(cells))[0])
        else:
            fits = self._file_column is not None  # elsewhere a group may well be a feature
        if fits:
            self._rows.notes.append(f"The column '{role}' gives each row its {role}.")
        return role if fits else None

    def _find_file_column(self) -> str | None:
        rows, given, kind = self._rows, self._source.image, self._kind
        if self._source.fields:
            return next((f.columns[0] for f in self._fields.values() if f.kind in TITLES), None)
        embedded = rows.embedded
        if given:
            return (
                column_name(given) if column_name(given) in embedded else rows.find("image", given)
            )
        if self._source.text or self._in_chat:
            return None
        others = rows.tables[0].columns.keys() - self._kinds.keys() - self._added
        columns = {name: cells for name, cells in rows.tables[0].columns.items() if name in others}
        found = [name for name in embedded if name not in self._kinds]
        found += [name for name, cells in columns.items() if _holds_files(cells, kind)]
        if rows.parts and not (embedded or found):
            found = [name for name, cells in columns.items() if kind_named_in(cells) == kind]
        if not found:  # only the files themselves tell ids from numbers, and paths from words
            rest = [name for name in columns if name not in self._labels]
            words = f"{_IMAGE_WORDS if kind == 'image' else kind + '|clip|name'}|file|path"
            likely = [n for n in rest if re.search(words, n) or kind_named_in(columns[n]) == kind]
            tried = likely or (rest if len(set(rest) - {"split", "group"}) == 1 else [])
            found = [name for name in tried if self._named.are_in(columns[name], kind)]
        if kind != "image" and len(found) != 1:
            raise UsageError(
                f"It is not clear which column of {rows.tables[0].name} has the {kind} files. "
                f"Set the source's `fields: {{{kind}: {{column: NAME, as: {kind}}}}}`."
            )
        if len(found) > 1:
            raise UsageError(f"The columns {some(found)} all hold images. Set `image:` to one.")
        return found[0] if found else None

    def _unused_columns(self, used: set[str]) -> list[str]:
        taken = {*used, *self._rows.entered, *self._timing, *self._labels, *self._roles.values()}
        taken |= self._added | self._in_chat
        return [name for name in self._rows.names if name not in taken]

    def _other_columns(self, scan: Scan) -> list[str]:
        """Return the columns that give the rows nothing else, and all that were joined."""
        used = {*self._labels, self._roles["id"], self._roles["split"], *self._rows.entered}
        used |= {column_name(self._source.text)} if self._source.text else set()
        used |= self._in_chat
        for field in self._fields.values():
            used |= set() if field.kind in (*TITLES, "features") else {*field.columns}
        for part in scan.by_basis.values():
            used |= {name.partition("[")[0] for name, _ in part.schema.get("columns", ())}
        if not (scan.ids_are_positions or self._roles["id"]):
            used.add(self._file_column)
        used -= self._added - {"label", "split"}
        return [name for name in self._columns.names if name not in used]


def _holds_files(cells: Cells, kind: str) -> bool:
    has_bytes = is_binary(cells.type) and cells.null_count < len(cells)
    return has_bytes and kind_of_file(cells.drop_null()[0].as_py()) == kind


def word_keys(cells: Cells) -> Keys:
    return joined(text_keys(words_of(chunk)) for chunk in chunks_of(cells))
