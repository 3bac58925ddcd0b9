"""Lay the rows of several sources end to end. Each keeps its key, and so the work done for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from tensorprep.errors import UsageError, some
from tensorprep.storage.backend import scratch
from tensorprep.storage.format.ids import Counted, Ids, Texts, as_ids
from tensorprep.storage.format.labels import (
    LabelPile,
    Labels,
    Tags,
    are_all_absent,
    tags_of,
)
from tensorprep.storage.keys import Array, Positions, groups_of, offsets_of
from tensorprep.storage.meta.rows import TEXT, word_cells
from tensorprep.storage.meta.table import LENT, PART, Arrow, Meta
from tensorprep.tasks.codecs.tables.inference import is_number
from tensorprep.tasks.core.remarks import Remarks
from tensorprep.tasks.core.samples import Read, Samples, detached, pick
from tensorprep.tasks.sources.base.part_rows import in_class_order
from tensorprep.tasks.sources.base.scan import UNSPLIT, Scan
from tensorprep.tasks.sources.base.splitting import renumbered, split_keys

_NO_LABELS = "no labels"


def combined(parts: dict[str, Scan], *, with_labels: bool) -> Scan:
    """Return the rows of all parts, with one list of classes, and ids that start with the part."""
    _require_same_fields(parts)
    scans, ids = [*parts.values()], _ids(parts)
    whole = _stacked(scans, ids)
    if all(scan.fields.keys() == scans[0].fields.keys() for scan in scans):
        whole.fields = {n: _stacked([s.fields[n] for s in scans], ids) for n in scans[0].fields}
    whole.classes = _classes([scan.classes for scan in scans])
    if with_labels:
        whole.labels = _labels(parts, whole.classes)
    elif not any(field.extents is not None for field in whole.fields.values()):
        whole.classes = []
    whole.splits = _where_any(scans, "splits", lambda s: np.full(len(s.keys), UNSPLIT, np.uint8))
    whole.groups = _where_any(scans, "groups", split_keys)
    whole.times = _where_any(scans, "times", lambda scan: np.full(len(scan.keys), np.nan))
    whole.time_from = next(filter(None, (scan.time_from for scan in scans)), "")
    whole.meta = _meta(parts)
    for name, scan in parts.items():
        whole.notes.append(f"The part '{name}' has {len(scan.keys):,} of the rows.")
        whole.absorb(_named(name, scan))
    given = [name for name, scan in parts.items() if scan.splits is not None]
    whole.splits_from = f"the source in {some(given)}" * bool(given)
    whole.splits_from += ", and are drawn in the other parts" * (0 < len(given) < len(parts))
    whole.labels_from = "the parts" * (whole.labels is not None)
    return whole


def mixed_columns(parts: dict[str, Scan]) -> dict[str, list[str]]:
    """Return, by part, the columns that it has given a type although another part has texts."""
    metas = {name: scan.meta for name, scan in parts.items() if scan.meta}
    texts = {
        column
        for meta in metas.values()
        for column, cells in zip(meta.types, meta.table.columns, strict=True)
        if cells.type == TEXT and cells.null_count < len(cells)
    }
    mixed = {n: [c for c in texts if m.types.get(c, "text") != "text"] for n, m in metas.items()}
    return {name: sorted(columns) for name, columns in mixed.items() if columns}


@dataclass(frozen=True)
class _PartsRead:
    """Reads each row from its own part."""

    reads: Sequence[Read]
    starts: Positions  # of each part's rows, and their end
    order: Positions | None = None  # of the rows among those, unless it has them all in turn

    def __call__(self, rows: Positions) -> Samples:
        shares = self._shares(rows)
        found: Any = [read(places) for _, read, places in shares] or [self.reads[0](rows)]
        whole: Any = np.concatenate(found) if isinstance(found[0], np.ndarray) else [*chain(*found)]
        return pick(whole, _order(shares))

    def of(self, rows: Positions) -> Read:
        shares = self._shares(rows)
        reads = [detached(read, places) for _, read, places in shares] or self.reads[:1]
        return _PartsRead(reads, offsets_of([len(places) for *_, places in shares]), _order(shares))

    def _shares(self, rows: Positions) -> list[tuple[Positions, Read, Positions]]:
        """Return for each part where its rows are among `rows`, its reader, and their places."""
        rows = rows if self.order is None else self.order[rows]
        owners = np.searchsorted(self.starts, rows, "right") - 1
        return [
            (own, self.reads[part := owners[own[0]]], rows[own] - self.starts[part])
            for own in groups_of(owners)
        ]


def _order(shares: list[tuple[Positions, Read, Positions]]) -> Positions:
    return np.concatenate([np.arange(0), *(own for own, *_ in shares)]).argsort()


def _stacked(scans: list[Scan], ids: Ids) -> Scan:
    """Return the keys and the samples of one field of all parts."""
    first, lengths = scans[0], [len(scan.keys) for scan in scans]
    read = _PartsRead([scan.read for scan in scans], offsets_of(lengths))
    return Scan(
        first.modality,
        ids,
        scratch.joined(scan.keys for scan in scans),
        read,
        classes=_classes([scan.classes for scan in scans]),
        contents=_where_any(scans, "contents", lambda scan: scan.keys),
        draw_keys=scratch.joined(scan.drawn_by for scan in scans),
        payloads=_where_any(scans, "payloads", lambda scan: scan.keys),
        extents=_where_any(scans, "extents", lambda scan: np.full((len(scan.keys), 6), np.nan)),
        profiles=first.profiles,
        schema=first.schema,
        words={code: word for scan in scans for code, word in scan.words.items()},
        dialect=first.dialect,
        typical_bytes=int(np.dot([s.typical_bytes for s in scans], lengths)) // max(len(ids), 1),
        ids_are_positions=any(scan.ids_are_positions for scan in scans),
        exported=first.exported,
    )


def _where_any(scans: list[Scan], name: str, usual: Callable[[Scan], Array]) -> Any:
    """Join an array that some parts have, and the others have by default. None if none has it."""
    found = [getattr(scan, name) for scan in scans]
    if all(array is None for array in found):
        return None
    return scratch.joined(usual(s) if a is None else a for s, a in zip(scans, found, strict=True))


def _require_same_fields(parts: dict[str, Scan]) -> None:
    """Refuse parts whose rows one `load` step cannot decode, since its key covers their form."""

    def form(scan: Scan) -> dict[str, Any]:
        return {
            name: (f.modality, f.schema, f.profiles and f.codec.is_photo, f.exported is not None)
            for name, f in scan.by_basis.items()
        }

    def in_words(scan: Scan) -> str:
        told = (
            f"{f'{name}: ' * bool(name)}{f.codec.description}{_in_brackets(f.schema)}"
            + " without profiles" * (f.codec.is_photo and not f.profiles)
            + " from an export" * (f.exported is not None)
            for name, f in scan.by_basis.items()
        )
        return ", ".join(told)[:400]

    (first, usual), *others = parts.items()
    for name, scan in others:
        if form(scan) != form(usual):
            raise UsageError(
                f"The rows of the part '{name}' are {in_words(scan)}, but those of '{first}' are "
                f"{in_words(usual)}. Give all parts the same fields, of the same form and order."
            )


def _in_brackets(schema: dict[str, Any]) -> str:
    columns = (f"{name} as a {kind}" for name, kind in schema.get("columns", ()))
    others = (f"{name}: {value}" for name, value in schema.items() if name != "columns")
    return f" ({', '.join([*columns, *others])})" * bool(schema)


def _ids(parts: dict[str, Scan]) -> Ids:
    each = {name: as_ids(scan.ids) for name, scan in parts.items()}
    counted = {name: ids for name, ids in each.items() if isinstance(ids, Counted)}
    if len(counted) == len(each):  # an insertion then changes no later page of the version
        prefixes = [f"{name}/{prefix}" for name, ids in counted.items() for prefix in ids.prefixes]
        lengths = [length for ids in counted.values() for length in ids.lengths]
        starts = offsets_of([sum(ids.lengths) for ids in counted.values()])
        places = (ids.in_source(scratch.counting(len(ids))) for ids in counted.values())
        chosen = scratch.joined(rows + start for rows, start in zip(places, starts, strict=False))
        return Counted(prefixes, lengths, None if len(chosen) == starts[-1] else chosen)
    content = scratch.Pile()
    for name, ids in each.items():
        for page in scratch.spans(len(ids)):
            start, rest = f"{name}/".encode(), ids.encoded(page).tobytes()
            named = (start + rest.replace(b"\0", b"\0" + start)).removesuffix(start)
            content.add(np.frombuffer(named, np.uint8))
    return Texts(content.array())


def _classes(lists: list[list[str]]) -> list[str]:
    """Return the classes of all parts: in the order of one that has them all, or else sorted."""
    names = {*chain(*lists)}
    return next(([*classes] for classes in lists if {*classes} == names), in_class_order(names))


def _labels(parts: dict[str, Scan], classes: list[str]) -> Labels | None:
    """Return the labels of all rows, with classes numbered by the list of all parts."""
    (first, usual), *others = ((name, _label_form(scan)) for name, scan in parts.items())
    for name, form in (other for other in others if other[1] != usual):
        raise UsageError(
            f"The part '{first}' has {usual}, but '{name}' has {form}. Give both a `label` of one "
            "`label_type`, or set `label: none` beside `parts`."
        )
    if usual == _NO_LABELS:
        return None
    each = [(scan.labels, scan.classes) for scan in parts.values() if scan.labels is not None]
    if not classes:
        kind = np.result_type(*(labels.dtype for labels, _ in each))
        return scratch.joined(np.asarray(labels, kind) for labels, _ in each)
    pile, has_tags = LabelPile(), any(labels.ndim > 1 for labels, _ in each)
    for labels, own in each:
        if has_tags and labels.ndim == 1:
            shape = len(labels), len(own)
            labels = Tags.of(np.arange(len(labels)), np.asarray(labels), shape, np.arange(0))
        labels = renumbered(tags_of(labels) if has_tags else labels, own, classes)
        pile.add(
            replace(labels, unknown=np.arange(len(classes))) if isinstance(labels, Tags) else labels
        )
    return pile.labels()


def _label_form(scan: Scan) -> str:
    labels = scan.labels
    if labels is None or ((scan.classes or labels.dtype.kind != "f") and are_all_absent(labels)):
        return _NO_LABELS
    if scan.classes:
        return "classes"
    return f"labels that are numbers {[*labels.shape[1:]] or ''}".strip()


def _meta(parts: dict[str, Scan]) -> Meta:
    """Return the name of each row's part, and each column that any part has."""
    tables: list[Arrow] = []
    for name, scan in parts.items():
        names = word_cells([name], np.zeros(len(scan.keys), np.int64))
        if not scan.meta:
            tables.append(pa.table({PART: names}))
            continue
        renamed = {PART: f"source_{PART}"} if PART in scan.meta.types else {}
        tables.append(scan.meta.table.rename_columns(renamed).add_column(0, PART, names))
    fields: dict[str, Any] = {}
    for table in tables:
        for field, cells in zip(table.schema, table.columns, strict=True):
            known = fields.get(field.name)
            if known is None or known[1]:  # so far it has had no value
                fields[field.name] = field, cells.null_count == len(cells)
            elif known[0].type != field.type and cells.null_count < len(cells):
                kind = pa.float64() if is_number(known[0]) and is_number(field) else TEXT
                fields[field.name] = field.with_type(kind), False
    lent = {f.name: f.metadata for t in tables for f in t.schema if LENT in (f.metadata or {})}
    schema = pa.schema(f.with_metadata(lent[n]) if n in lent else f for n, (f, _) in fields.items())
    return Meta.of(pa.table([_as(field, t) for field in schema], schema=schema) for t in tables)


def _as(field: Any, table: Arrow) -> Any:
    """Return a part's cells for a column of all parts."""
    if field.name not in table.column_names or table[field.name].null_count == len(table):
        return pa.nulls(len(table), field.type)
    if (cells := table[field.name]).type != field.type and cells.type.num_fields:
        return pa.array([value and str(value) for value in cells.to_pylist()], TEXT)
    return cells.cast(field.type, safe=False)


def _named(name: str, scan: Scan) -> Remarks:
    """Return a part's remarks with its name in each."""
    return Remarks(
        rejected=[(f"{name}/{row}", reason) for row, reason in scan.rejected],
        passed_over={kind: [f"{name}/{n}" for n in ids] for kind, ids in scan.passed_over.items()},
        filtered=scan.filtered,
        warnings=[f"{name}: {warning}" for warning in scan.warnings],
        notes=[f"{name}: {note}" for note in scan.notes],
    )
