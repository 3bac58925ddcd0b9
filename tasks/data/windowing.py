"""Lay windows over a version's rows, by the times and the groups in their metadata."""

import re
import string
import warnings
from collections.abc import Sequence

import numpy as np

from tensorprep.errors import UsageError, nearly_the_same, suggest
from tensorprep.storage.column import Column
from tensorprep.storage.format.ids import Ids
from tensorprep.storage.format.table import NO_LABEL, ROOT
from tensorprep.storage.keys import Array, Positions, groups_of
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.settings import seconds_in
from tensorprep.tasks.data.cells import feature_names
from tensorprep.tasks.data.opened import Opened
from tensorprep.tasks.loaders.drawn.series import NoWindowError, Series, count_within
from tensorprep.tasks.loaders.spec import Drawing
from tensorprep.tasks.loaders.windows import Target, Windows, horizon_offset

_ROWS_AT_ONCE = 2**16
_SHARD = re.compile(r"(^|/)(part|shard)[-_.]?\d|\d-of-\d")


def windows_of(
    data: Opened,
    table: str,
    chosen: Positions,
    inputs: list[Column],
    target: str | Sequence[str] | None,
    drawing: Drawing,
) -> tuple[Windows, Target]:
    """Return the windows whose horizons lie among the chosen rows, and what those hold."""
    assert drawing.window
    if table != ROOT:
        raise UsageError(f"`window` joins the source's rows, and '{table}' has children of those.")
    if data._fold:
        raise UsageError("A fold's rows are not in order of time. Take windows from the dataset.")
    series, horizon = _series(data, drawing.max_gap), drawing.horizon
    starts = series.starts(chosen, drawing.window, horizon, drawing.stride)
    wanted = _target(data, inputs, target)
    if (is_empty := _empty_rows(data, wanted)) is not None:  # or a filled cell would be learnt
        first = starts + horizon_offset(drawing.window, horizon)
        starts = starts[count_within(is_empty[series.order], first, horizon or 1) == 0]
        if not len(starts):
            raise NoWindowError(f"Every horizon has an empty cell in {target!r}. Shorten it.")
    settings = drawing.model_dump(include={"window", "horizon", "stride", "max_gap"})
    return Windows(series.order, starts, settings), wanted


def _series(data: Opened, max_gap: str | None) -> Series:
    from tensorprep.storage.meta.rows import as_seconds

    if not (names := data._run.summary.get("series")):
        raise UsageError(
            f"`window` needs each row's time, and {data.name} has none on record. Name the column "
            "of dates in the source's `time:`, and run the pipeline again."
        )
    cells = data._metadata([names["time"], *names["groups"]], ROOT)
    groups = np.zeros(len(cells), np.int64)
    for name in names["groups"]:
        encoded = cells[name].combine_chunks().dictionary_encode("encode")
        if alike := nearly_the_same(map(str, encoded.dictionary.to_pylist())):
            warnings.warn(f"'{name}' has both {alike}, which count as two series.", stacklevel=2)
        numbers = encoded.indices.to_numpy()
        groups = groups * (numbers.max() + 1) + numbers
    times, splits = as_seconds(cells[names["time"]]), np.asarray(data._version.rows.splits)
    if not names["groups"] and data._run.ids_are_positions:
        groups = _files_side_by_side(data._version.rows.ids, times)
    return Series.of(times, groups, splits, seconds_in(max_gap) if max_gap else None)


def _files_side_by_side(ids: Ids, times: Array) -> Positions:
    """Return each row's file if the files overlap in time, as one for each sensor do, or else 0.

    Files that follow each other, and the shards of one table, make a single series.
    """
    import pyarrow.compute as pc

    from tensorprep.storage.meta.rows import id_cells
    from tensorprep.tasks.codecs.tables.formats.raw_table import encode

    names, files = encode(pc.utf8_rtrim(id_cells(ids), string.digits))  # of ids such as a.csv:7
    if any(map(_SHARD.search, names)):
        return np.zeros_like(files)
    spans = np.array(sorted((times[rows].min(), times[rows].max()) for rows in groups_of(files)))
    return files if (spans[1:, 0] < spans[:-1, 1]).any() else np.zeros_like(files)


def _target(data: Opened, inputs: list[Column], target: str | Sequence[str] | None) -> Target:
    if not target:
        has_labels = bool(np.any(np.asarray(data._version.rows.labels) != NO_LABEL))
        return Target(None if has_labels else inputs[0])
    features = [] if data._is_meta(inputs[0].name) else feature_names(data, inputs[0].name) or []
    if isinstance(target, str) and target.partition(".")[0] in data._run.steps:
        if data._home(target) != ROOT or data._columns_of(target) != [target]:
            raise UsageError(f"A horizon holds one tensor for each row, and '{target}' has more.")
        return Target(data._open(target, ROOT))
    if isinstance(target, str) and column_name(target) not in features and data._is_meta(target):
        return Target(data._open(target, ROOT))
    names = [*map(column_name, [target] if isinstance(target, str) else target)]
    for name in names:
        if any(feature.startswith(f"{name}=") for feature in features):
            raise UsageError(
                f"'{name}' has categories. To forecast it, make it the source's `label`."
            )
        if name not in features:
            others = suggest(name, [*features, *data.columns, *data._meta_types])
            raise UsageError(f"'{inputs[0].name}' has no feature '{name}' to forecast. {others}")
    numbers = [*map(features.index, names)]
    return Target(inputs[0], numbers[0] if isinstance(target, str) else numbers)


def _empty_rows(data: Opened, target: Target) -> Array | None:
    """Mark the rows in which a target that is named lacks a value in the source."""
    if (column := target.column) is not None and data._is_meta(column.name):
        return np.asarray(data._metadata([column_name(column.name)], ROOT)[0].is_null())
    if column is None or target.features is None:
        return None
    features = np.array(feature_names(data, column.name))[target.features]
    step = column.name.partition(".")[0]
    raw = next(name for name in (step, *data._steps_above(step)) if data._form(name).columns)
    cells, names = data._open(raw, ROOT), feature_names(data, raw) or []
    numbers = np.flatnonzero(np.isin(names, features)).tolist()
    pieces = (cells[at : at + _ROWS_AT_ONCE] for at in range(0, len(cells), _ROWS_AT_ONCE))
    return np.concatenate([piece[:, numbers].isnan().any(1).numpy() for piece in pieces])
