"""The rows and the columns of a version."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from tensorprep.errors import DamageError, UsageError, suggest
from tensorprep.storage.batch import as_lists
from tensorprep.storage.class_names import with_numbers
from tensorprep.storage.column import Column, Outputs, RecordColumn
from tensorprep.storage.format.names import PREVIEW
from tensorprep.storage.format.outputs import group_of, require_output
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.format.state import State
from tensorprep.storage.format.table import ROOT, SPLITS, TRAIN
from tensorprep.storage.format.version import ColumnInfo, Version
from tensorprep.storage.joins import find
from tensorprep.storage.keys import Array, Positions
from tensorprep.storage.leases import OpenVersion
from tensorprep.storage.meta.files import read_files, stored_files
from tensorprep.storage.meta.table import Arrow
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.records import reach
from tensorprep.storage.store import Store
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.files.text import clean_text, encodable
from tensorprep.tasks.core.form import Form
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.samples import sample_keys
from tensorprep.tasks.core.step import Step
from tensorprep.tasks.data.refitting import RefittedColumn, refitted
from tensorprep.tasks.steps.registry import restored
from tensorprep.tasks.transform import fitted_state, transform
from tensorprep.tasks.worker.version_check import VersionCheck

_OF_ONE_TABLE = ("ids", "labels", "splits", "parents", "meta")

View = TypeVar("View", bound="Opened")


class Opened:
    """Reads the rows and the columns of one table of a version. `Data` adds the loaders."""

    def __init__(
        self,
        store: Store,
        name: str,
        run: RunRecord,
        nodes: Sequence[Node] = (),
        version: Version | None = None,
        code: Path | None = None,
        meta: list[bytes] | None = None,
    ) -> None:
        """The user's code for `transform` comes from `nodes`, or else from the folder `code`.

        A run gives the `version` and the files of its `meta`, before it has stored its record.
        """
        self.name, self.version = name, run.version
        self._store, self._run = store, run
        self._claim = OpenVersion(store, name, run.version)
        self._version = version or store.version(run.version)
        self._code = {node.name: node.step.own_code for node in nodes if node.step.own_code}
        self._code_folder, self._fold = code, ""
        self._fits: dict[str, State] = {}  # a fold's, by step
        self._meta_files, self._conditions = meta, list[str]()
        self._chosen: Positions | None = None  # the source's rows that it has, unless it has all
        self.classes = list(self._version.rows.classes)
        self._look_at(ROOT)

    @cached_property
    def ids(self) -> list[str]:
        """The id of each row, such as its file's path within the source."""
        return list(self._rows.ids)

    @cached_property
    def labels(self) -> Tensor:
        """The label of each row: a class number, a number or a vector. -1 stands for none."""
        return torch.tensor(np.asarray(self._rows.labels))

    @cached_property
    def splits(self) -> list[str]:
        """The split of each row: "train", "val" or "test"."""
        return [SPLITS[split] for split in self._rows.splits.tolist()]

    @cached_property
    def meta(self) -> Arrow:
        """A pyarrow Table with each row's `id`, `split` and `label`, and then its metadata."""
        import pyarrow as pa

        from tensorprep.storage.meta.rows import id_cells, label_cells, split_cells

        rows, kept = self._rows, self._metadata(None, self._table) if self._meta_types else None
        columns = {"id": id_cells(rows.ids), "split": split_cells(rows.splits)}
        columns["label"] = label_cells(rows.labels, rows.classes)
        return pa.table(
            columns | {name: kept[name] for name in self._meta_types if kept is not None}
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": {}}  # a lambda cannot be pickled

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<{self._title}: {len(self):,} rows of {', '.join(self.columns)}>"

    @property
    def _title(self) -> str:
        version = PREVIEW if self._run.is_preview else self.version
        conditions = (f"where {condition}" for condition in self._conditions)
        return ", ".join(filter(None, [f"{self.name}@{version}", self._fold, *conditions]))

    def __getitem__(self, column: str) -> Any:
        """Return a column, which is indexed like a tensor.

        Args:
            column: A step's name, `step.output`, or a column of metadata. A step with named outputs
                gives all of them, and indexing those gives a dict.

        Example:
            data["embed"][:10]
        """
        if not isinstance(column, str):
            raise TypeError("Name a column first, as in data['embed'][0], or use data.dataset().")
        table = self._home(column)
        return self._open(column, self._table if self._is_above(table, self._table) else table)

    def row(self, id: str | int) -> Mapping[str, Any]:
        """Return a mapping with one row's `id`, `label`, `split`, columns and metadata.

        Args:
            id: The row's id. A row that is a text can also be found by that text.

        Example:
            data.row("cat/0012.png")["embed"]
        """
        position = self._rows.ids.position(unicodedata.normalize("NFC", str(id)))
        for text in (encodable(str(id)), clean_text(str(id))):
            if position < 0:
                position = int(find(sample_keys([text]), self._rows.keys)[0])
        if position < 0:
            raise KeyError(f"{self.name} has no row {id!r}; `ids` lists those that it has.")
        return _Row(self, position)

    def stats(self, column: str = "normalise") -> dict[str, Any]:
        """Return a normalise step's `mean` and `std`, and a table's names of `features`.

        Args:
            column: The name of that step.

        Example:
            stats = data.stats()
            stats["mean"], stats["std"]
        """
        if column not in self._run.steps and (export := self._provenance.get("exported")):
            return _exported_stats(export["stats"], column)
        if not (found := self._statistics(column)):
            raise UsageError(f"'{column}' is no normalise step with statistics for all rows.")
        stats = {name: torch.tensor(found[name]).flatten() for name in ("mean", "std")}
        return stats | ({"features": found["features"]} if "features" in found else {})

    def transform(self, samples: Any, column: str | None = None, *, device: str = "auto") -> Any:
        """Take new raw samples through this version's steps, and return a column's values.

        The samples are treated as test rows, with the statistics that this version has fitted. No
        filter applies, and nothing is stored.

        Args:
            samples: A batch of what the source holds: paths, images, texts, an array, or a table's
                rows as dicts or a data frame.
            column: The column to compute. By default the loaders'.
            device: Where models run.

        Example:
            logits = model(data.transform(["new.jpg"]))
        """
        column = column or self._one_column("transform into")
        self._step(step := column.partition(".")[0])
        code = dict.fromkeys(self._run.steps, self._code_folder) | self._code
        if any(map(self._is_refitted, self._steps_above(step))):
            self._info(step)  # it tells why a fold cannot give that column
        steps = self._run.steps
        made = transform(self._check, column, steps, code, samples, str(device), self._fit)
        made = with_numbers(made, self._form(column).class_outputs, self.classes)

        def as_read(name: str, values: Any) -> Any:
            if self._holds_records(name):
                return [*map(json.loads, values)]
            is_even = isinstance(values, Ragged) and (values.shapes == values.shapes[0]).all()
            is_stacked = (
                is_even and self._version.columns[step].kept and not self[name]._reads_as_list
            )
            return values.stacked() if is_stacked else as_lists(values)

        if isinstance(made, dict):
            return {name: as_read(f"{column}.{name}", values) for name, values in made.items()}
        return as_read(column, made)

    @cached_property
    def _check(self) -> VersionCheck:
        return VersionCheck(self._store, self._version)

    def _view(self, kind: type[View], table: str, version: Version | None = None) -> View:
        """Return a `kind` of data object for another table, or for a part of the version."""
        view = object.__new__(kind)
        vars(view).update({n: v for n, v in vars(self).items() if n not in _OF_ONE_TABLE})
        view._version = version or self._version
        view._look_at(table)
        return view

    def _part(self, rows: Positions, splits: Array | None = None, *, of: str = ROOT) -> Self:
        """Return a data object like this one, with only some rows `of` a table."""
        part = self._view(type(self), ROOT, self._version.part(rows, splits, of))
        if of == ROOT:
            part._chosen = rows if self._chosen is None else self._chosen[rows]
        return part

    @property
    def _meta_types(self) -> dict[str, str]:
        return dict(self._run.summary.get("metadata", {}))

    def _is_meta(self, column: str) -> bool:
        """Whether a name is that of a column of metadata, and of no step."""
        is_step = column.partition(".")[0] in self._run.steps
        return not is_step and column_name(column) in self._run.summary.get("metadata", ())

    def _metadata(self, names: list[str] | None, table: str) -> Arrow:
        """Read the named columns of metadata, or all, with a cell for each row of a table."""
        found = read_files(
            self._meta_files or stored_files(self._store, self.name, self._run), names
        )
        if table == ROOT and self._chosen is None:
            return found
        rows = self._version.ancestors(table, ROOT)
        return found.take(rows if self._chosen is None else self._chosen[rows])

    def _home(self, column: str) -> str:
        """Return the table whose rows a column has its values for."""
        return ROOT if self._is_meta(column) else self._info(column).table

    @cached_property
    def _provenance(self) -> dict[str, Any]:
        return dict(json.loads(self._attached("provenance") or "{}"))

    def _attached(self, what: str) -> bytes | None:
        store = self._store
        try:
            return store.attached(self.name, self._run, what)
        except DamageError:  # gc keeps only the first and the last record of a version
            return store.attached(self.name, store.find_run(self.name, self.version), what)

    def _look_at(self, table: str) -> None:
        self._table, self._rows = table, self._version.table(table)
        self._opened: dict[tuple[str, str], Column | Outputs] = {}
        infos = (self._version.columns[name] for name in self._run.steps)
        infos = (info for info in infos if not self._leak_in_fold(info))
        steps = (info.name for info in infos if info.kept and info.table == table)
        self.columns = [column for step in steps for column in self._columns_of(step)]

    def _columns_of(self, name: str) -> list[str]:
        step, _, group = name.partition(".")
        if step not in self._run.steps:
            return [name]
        return [
            f"{name}.{output}" for output in group_of(group or None, self._run.steps[step].outputs)
        ] or [name]

    def _info(self, column: str) -> ColumnInfo:
        (step, dot, output), known = column.partition("."), self._version.columns
        if self._is_meta(column):
            raise UsageError(f"'{column}' is metadata, and here a step's column is needed.")
        if step not in known:
            others = suggest(column, [*known, *self._meta_types])
            raise UsageError(f"There is no column '{column}'. {others}")
        if known[step].rule:
            raise UsageError(f"The step '{step}' only drops rows, and has no column.")
        if not known[step].kept:
            raise UsageError(
                f"The column '{column}' is not stored, because of `keep: false`. "
                "Read another column, or remove that setting and run again."
            )
        if leak := self._leak_in_fold(known[step]):
            raise UsageError(leak)
        if not self._run.steps[step].details.get("records"):
            require_output(step, output if dot else None, self._run.steps[step].outputs)
        return known[step]

    def _leak_in_fold(self, info: ColumnInfo) -> str | None:
        """Return the reason why this fold may not read a column, or None if it may."""
        if self._fold and info.epochs:
            return (
                f"'{info.name}' is augmented for the version's own training rows, so a fold would "
                "be validated on augmented rows. Read a column from before the augment step, and "
                "give the loader a `transform`."
            )
        if above := next(filter(self._is_refitted, self._steps_above(info.name)), None):
            return (
                f"'{info.name}' was computed from '{above}', whose fit has seen this fold's val "
                f"rows. Read '{above}', which each fold fits anew, or give that step "
                "`stats: {mean: [...], std: [...]}` and run again."
            )
        if self._is_refitted(info.name) and not self._version.columns[str(info.input)].kept:
            return (
                f"Each fold fits '{info.name}' anew, which takes the values of '{info.input}'. "
                "Remove `keep: false` from that step, and run again."
            )
        return None

    def _is_refitted(self, step: str) -> bool:
        """Whether this is a fold that fits a step's statistics anew.

        A model's calibration and a filter's verdicts are fits too, but learn no statistics.
        """
        info = self._version.columns[step]
        learns = info.fitted and info.rule is None and not self._run.steps[step].model
        return bool(self._fold) and learns

    def _steps_above(self, step: str) -> list[str]:
        """Return the names of all steps that a step's values are computed from."""
        reached = [step]
        for name in reached:
            inputs = (given.partition(".")[0] for given in self._run.steps[name].references)
            reached += [above for above in inputs if above not in reached]
        return reached[1:]

    def _fit(self, step: str) -> State | None:
        """Return a step's fitted state. A fold gets one that is fitted to its own training rows."""
        stored = fitted_state(self._store, record := self._run.steps[step])
        if not (stored and self._is_refitted(step)):
            return stored
        if step not in self._fits:
            table = self._info(step).table
            training = np.flatnonzero(self._version.table(table).splits == TRAIN)
            given = self._open(record.references[0], table)
            self._fits[step] = refitted(self._step(step), stored, given, training)
        return self._fits[step]

    def _column(self, name: str, table: str) -> Column:
        if self._is_meta(name):
            from tensorprep.storage.meta.column import MetaColumn

            return MetaColumn(name, self._metadata([column_name(name)], table)[0], table)
        place = self._store, self._version, name, self._claim, table
        step, dot, part = name.partition(".")
        if dot and self._run.steps[step].details.get("records"):
            _require_part(self._open(step, table), part)
        if not (self._is_refitted(step) and (fit := self._fit(name))):
            return (RecordColumn if self._holds_records(name) else Column)(*place)
        given = self._open(self._run.steps[name].references[0], table)
        return RefittedColumn(*place, step=self._step(name), fit=fit, given=given)

    def _holds_records(self, column: str) -> bool:
        is_loaded = not self._run.steps[column.partition(".")[0]].references
        return is_loaded and self._form(column).content == "record"

    def _open(self, column: str, table: str) -> Any:
        if (column, table) not in self._opened:
            if (names := self._columns_of(column)) == [column]:
                opened: Column | Outputs = self._column(column, table)
            else:
                opened = Outputs(
                    column, {n[len(column) + 1 :]: self._open(n, table) for n in names}
                )
            self._opened[column, table] = opened
        return self._opened[column, table]

    def _is_above(self, table: str, other: str) -> bool:
        """Whether `table` is `other` or one of its ancestors."""
        parentage = self._version.table(other).parentage
        return table == other or (parentage is not None and self._is_above(table, parentage.table))

    def _usual(self) -> str | list[str]:
        """Return the pipeline's column, or this table's last if that one lies elsewhere."""
        column: str | list[str] = self._run.loaders["column"]
        is_here = self._table in (ROOT, *map(self._home, self._names(column)))
        return column if is_here else self.columns[-1].partition(".")[0]

    def _names(self, column: str | Sequence[str] | None) -> list[str]:
        if not isinstance(column := column or self._usual(), Iterable):
            raise UsageError(
                f"{column!r} is not a column's name. Give options by name, as in batch_size=32."
            )
        return [column] if isinstance(column, str) else list(column)

    def _one_column(self, purpose: str) -> str:
        if not isinstance(column := self._usual(), str):
            raise UsageError(f"Name one column to {purpose}: {', '.join(column)}.")
        return column

    def _step(self, column: str) -> Step:
        if column not in self._run.steps:
            raise UsageError(f"There is no column '{column}'. {suggest(column, self._run.steps)}")
        return restored(column, self._run.steps)

    def _end_token(self, column: str) -> int | None:
        """Return the end token of the tokenizer that a column's tokens come from, if any."""
        card = self._step(column.partition(".")[0]).tokenizer_card
        return card["end_token"] if card else None

    def _statistics(self, step: str) -> dict[str, Any]:
        return self._step(step).statistics(self._fit(step))

    def _form(self, column: str) -> Form:
        step, _, output = column.partition(".")
        return self._step(step).form.of(output or None)


def _require_part(records: Column, part: str) -> None:
    """Raise an error if a dotted name means nothing in any record, as when it is mistyped."""
    if len(records) and all(reach(record, part) is None for record in records):
        keys = [*first] if isinstance(first := records[0], dict) else []
        raise UsageError(f"No record of '{records.name}' has '{part}'. {suggest(part, keys)}")


class _Row(Mapping[str, Any]):
    """One row as a mapping. It reads a column only when that is asked for."""

    def __init__(self, data: Opened, position: int) -> None:
        self._data, self._position = data, position

    def __getitem__(self, name: str) -> Any:
        if name not in list(self):
            raise KeyError(f"A row has no '{name}'. {suggest(name, self)}")
        rows, at = self._data._rows, self._position
        facts = {
            "id": rows.ids[at],
            "label": torch.tensor(rows.labels[at]),
            "split": SPLITS[rows.splits[at]],
        }
        return facts[name] if name in facts else self._data[name][at]

    def __iter__(self) -> Iterator[str]:
        data = self._data
        return iter(
            ["id", "label", "split", *data.columns, *filter(data._is_meta, data._meta_types)]
        )

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return f"<row {self['id']!r} with {', '.join(self)}>"


def _exported_stats(by_step: dict[str, Any], step: str) -> dict[str, Any]:
    if step not in by_step:
        raise UsageError(f"The export has no statistics of '{step}'. {suggest(step, by_step)}")
    stats = dict(by_step[step])
    return stats | {
        name: torch.tensor(stats[name], dtype=torch.float64) for name in ("mean", "std")
    }
