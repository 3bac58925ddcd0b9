"""Find the columns of a table that hold conversations, and make a row of each."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import Any, TypeAlias

import pyarrow as pa

from tensorprep.errors import Reject, UsageError
from tensorprep.tasks.codecs.chat.codec import ChatCodec
from tensorprep.tasks.codecs.chat.layouts import (
    BESIDE,
    SIDES,
    conversation_of,
    parts_among,
    titles_of,
    turns_in,
)
from tensorprep.tasks.codecs.chat.messages import is_turn, messages_of
from tensorprep.tasks.codecs.records import as_json
from tensorprep.tasks.codecs.tables.formats.combined import Combined
from tensorprep.tasks.codecs.tables.formats.raw_table import (
    Cells,
    RawTable,
    as_text,
    chunks_of,
    is_text,
)
from tensorprep.tasks.codecs.tables.formats.settings import column_name
from tensorprep.tasks.core.remarks import UnclearError
from tensorprep.tasks.core.samples import Read
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.columns.spec import TableSpec
from tensorprep.tasks.sources.texts import scan_texts

LayoutOf: TypeAlias = Callable[[RawTable], dict[str, str]]  # the column of each part

_ROWS_TRIED = 100
_END_TOKEN = re.compile(r"(</s>|<\|\w{1,30}\|>|<eos>|<end_of_turn>)\s*$")
_MEDIA = {"image", "images", "video", "videos", "audio"}  # without those, a row is not whole
_BY_COUNT = {1: ["messages"], 2: ["prompt", "completion"], 3: ["prompt", *SIDES]}
_VERDICTS_AGAINST = (
    "false", "-1", "0", "no", "bad", "wrong", "incorrect", "negative", "rejected", "undesirable",
)  # fmt: skip


def chat_layout(table: RawTable, source: TableSpec) -> dict[str, str]:
    """Return the column of each part of the conversations that a table has by their titles."""
    has_media = any(
        name in table.columns or name in table.embedded for name in _MEDIA - source.ignored
    )
    if source.fields or source.type or has_media:
        return {}
    labels = [source.label] if isinstance(source.label, str) else source.label or []
    free = {*source.chat_columns()} - {*map(column_name, labels)}
    free &= table.columns.keys()
    first = {name: [*islice(_cells(table, name), _ROWS_TRIED)] for name in free}
    lists = {n for n, cells in first.items() if any(is_turn(t) for c in cells for t in _turns(c))}
    parts = parts_among(first, lists)
    said = (name for part, name in parts.items() if part not in BESIDE)
    # Features may have such titles too, but hold numbers, single words or a few phrases.
    is_alone = table.columns.keys() <= {*free, "id", "split"}
    has_text = (name in lists or _is_prose(first[name], may_repeat=is_alone) for name in said)
    return parts if any(has_text) else {}


def named_parts(
    name: str, columns: Sequence[str], table: RawTable, source: TableSpec
) -> dict[str, str]:
    """Return the part that each column of a field `as: chat` is."""
    if len(columns) not in _BY_COUNT:
        raise UsageError(
            f"The field '{name}' takes one column of messages, or those of a prompt and its "
            "completion, or those of a prompt and its chosen and rejected answers."
        )
    beside = BESIDE if len(columns) == 1 else (*BESIDE, "history")
    return titles_of(table.columns.keys() - {*source.kinds, *columns}, beside) | dict(
        zip(_BY_COUNT[len(columns)], columns, strict=True)
    )


def scan_conversations(rows: Combined, layout_of: LayoutOf) -> Scan:
    """Return a row for each conversation, and reject the malformed ones."""
    layouts = [*map(layout_of, rows.tables)]
    if lacking := [t.name for t, parts in zip(rows.tables, layouts, strict=True) if not parts]:
        raise UsageError(
            f"{lacking[0]} has no conversations, as other files have. List it in `ignore:`."
        )
    if len({"chosen" in parts for parts in layouts}) > 1:
        pairs = next(t.name for t, p in zip(rows.tables, layouts, strict=True) if "chosen" in p)
        raise UsageError(
            f"{pairs} has preference pairs, and other files have single conversations. Make a "
            "dataset of each kind, or list one kind in `ignore:`."
        )

    for table, parts in zip(rows.tables, layouts, strict=True):
        _require_open_prompts(table, parts)
    are_pairs = "chosen" in layouts[0]

    def samples() -> Iterator[str]:
        each = chain.from_iterable(map(_samples, rows.tables, layouts))
        for row, sample in enumerate(each):
            if isinstance(sample, Reject):
                rows.problems.setdefault(row, str(sample))
            yield sample if isinstance(sample, str) else ""

    kind = "Preference pairs" if are_pairs else "Conversations"
    names = dict.fromkeys(name for parts in layouts for name in parts.values())
    rows.notes.append(f"{kind}: {', '.join(names)}.")
    schema = {"pairs": True} if are_pairs else {}  # they give a chat step other outputs
    return replace(
        scan_texts(samples()), modality=ChatCodec.name, schema=schema, ids_are_positions=True
    )


def _require_open_prompts(table: RawTable, parts: dict[str, str]) -> None:
    """Stop if a `prompt` beside the questions is each row's whole text, with its answer."""
    has_questions = parts.keys() & {"instruction", "question", "input"}
    if not (has_questions and {"prompt", "completion"} <= parts.keys()):
        return
    first = (islice(_cells(table, parts[part]), _ROWS_TRIED) for part in ("prompt", "completion"))
    # By answer, since a prompt may end with one of a few choices.
    is_given = {
        answer: _END_TOKEN.sub("", prompt).rstrip().endswith(answer.strip())
        for prompt, answer in zip(*first, strict=True)
        if isinstance(prompt, str) and isinstance(answer, str)
    }
    if 2 * sum(is_given.values()) > len(is_given):
        evidence = (
            f"The column '{parts['prompt']}' of {table.name} ends with the rows' answers, so a "
            "model would learn to copy those. If they belong there, name the two columns in a "
            "field `as: chat`."
        )
        ignoring = {"columns": {parts["prompt"]: "ignore"}}
        raise UnclearError((evidence, {"Make the prompts of the other columns.": ignoring}))


def require_no_verdicts(rows: Combined, classes: list[str], typed: Callable[[str], Cells]) -> None:
    """Stop if the column `label` may mark some answers as bad, which a model would then learn."""
    words = [word.lower() for word in classes]
    bad = next((word for word in _VERDICTS_AGAINST if word in words), None)
    if bad is None or len({*words}) > 2:
        return
    if pa.types.is_boolean((cells := typed("label")).type):
        condition = "label"
    elif is_text(cells):
        condition = f"lower(label) <> '{bad}'"
    else:
        condition = f"label <> {words.index(bad) if 'label' in rows.tables[0].class_names else bad}"
    evidence = f"Some conversations have the label '{bad}', which may mark answers not to learn."
    readings: dict[str, dict[str, Any]] = {
        "Those answers are bad: leave them out.": {"where": [condition]},
        "Keep all rows, each with its label.": {"label": "label"},
    }
    raise UnclearError((evidence, readings))


def read_conversations(layout_of: LayoutOf, table: RawTable) -> Read:
    """Return a way to one table's samples, for a worker that has read the table itself."""
    samples = _samples(table, layout_of(table))
    return scan_texts(sample if isinstance(sample, str) else "" for sample in samples).read


def _samples(table: RawTable, columns: dict[str, str]) -> Iterator[str | Reject]:
    """Yield the JSON of each row's conversation, or else what is wrong with it."""
    for cells in zip(*(_parsed_cells(table, name) for name in columns.values()), strict=True):
        try:
            yield as_json(conversation_of(dict(zip(columns, cells, strict=True))), table.name)
        except Reject as fault:
            yield fault


def _parsed_cells(table: RawTable, name: str) -> Iterator[Any]:
    """Yield a column's cells, as lists if most spell turns. One answer may be JSON by chance."""
    first = [*filter(None, islice(_cells(table, name), _ROWS_TRIED))]
    spelt = sum(isinstance(cell, str) and any(map(_has_role, _turns(cell))) for cell in first)
    if not first or 2 * spelt > len(first):
        return (turns_in(cell) or cell for cell in _cells(table, name))
    return _cells(table, name)


def _has_role(turn: Any) -> bool:
    """Return whether a value is a turn by one of the usual speakers, and no other record."""
    with suppress(Reject):
        return bool(messages_of([turn], ""))
    return False


def _cells(table: RawTable, name: str) -> Iterator[Any]:
    """Yield a column's cells as they were saved: lists, dicts and untrimmed texts."""
    if name not in table.columns:
        yield from repeat(None, len(table))
        return
    is_json = name in table.records
    cells = table.records[name] if is_json else table.written.get(name, table.columns[name])
    for chunk in chunks_of(cells):
        if is_json:
            yield from (json.loads(text) if text else None for text in chunk.to_pylist())
        elif chunk.type.num_fields:
            yield from map(_without_nulls, chunk.to_pylist(maps_as_pydicts="lossy"))
        else:
            is_extension = isinstance(chunk.type, pa.BaseExtensionType)
            yield from (chunk if is_extension else as_text(chunk)).to_pylist()


def _without_nulls(value: Any) -> Any:
    """Drop the keys that Arrow has added to a dict because other rows have them."""
    if isinstance(value, dict):
        return {key: _without_nulls(part) for key, part in value.items() if part is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _turns(cell: Any) -> list[Any]:
    return turns_in(cell) or []


def _is_prose(cells: list[Any], *, may_repeat: bool) -> bool:
    texts = {cell for cell in cells if isinstance(cell, str)}
    # A script without spaces has a sentence in one word.
    has_words = any(
        any(map(str.isalpha, t)) and (len(t.split(None, 1)) > 1 or not t.isascii()) for t in texts
    )
    return has_words and (may_repeat or 2 * len(texts) > len(cells))
