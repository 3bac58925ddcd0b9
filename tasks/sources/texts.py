"""Text files, each of which is a row, or has one on each line."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tensorprep.errors import explained
from tensorprep.storage.backend.scratch import Pile
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.joins import are_equal
from tensorprep.storage.keys import Keys, Positions, as_keys, content_key, offsets_of
from tensorprep.tasks.codecs.text import TextCodec
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.text import (
    MAX_LINE_BYTES,
    LongLineError,
    UndecodableError,
    clean_text,
    encodable,
    guess_note,
    read_text,
)
from tensorprep.tasks.core.files.walk import Listing
from tensorprep.tasks.core.remarks import Doubt, Remarks
from tensorprep.tasks.core.samples import sample_keys
from tensorprep.tasks.sources.base.reader import Reader
from tensorprep.tasks.sources.base.remembered import remembered_scan
from tensorprep.tasks.sources.base.scan import Scan, mean_size, position_ids
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.split_words import other_words, split_in_name
from tensorprep.tasks.sources.layouts import read_layout

_TEXTS_AT_ONCE = 1024
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e|copying)\.txt", re.IGNORECASE)

EMPTY_TEXT = "the text is empty"


def claims(file: File) -> bool:
    return file.suffix == ".txt" and not _ABOUT_THE_DATA.fullmatch(file.id)


def scan(source: SourceSpec, listing: Listing, index: Index) -> Scan:
    files = list(listing.files)
    if source.whole_files is None and source.is_folder and (splits := _one_for_each_split(files)):
        listing.others = [*listing.others, *(file for file in files if file not in splits)]
        files, reader = splits, _scan_lines
    elif not source.is_folder and not source.whole_files and not source.pattern:
        reader = _scan_word_list
    elif source.whole_files is False:
        reader = _scan_lines
    else:
        return _scan_documents(source, files, index)
    return remembered_scan(source, files, index, lambda: reader(source, files))


def scan_texts(ids: Sequence[str], texts: Iterable[str]) -> Scan:
    """They need not fit in memory together."""
    content, ends, keys = (
        Pile(np.empty(0, np.uint8)),
        Pile(np.zeros(1, np.int64)),
        Pile(as_keys([])),
    )
    plain_keys, texts = Pile(as_keys([])), iter(texts)
    while some := list(islice(texts, _TEXTS_AT_ONCE)):
        encoded, cleaned = (
            [text.encode(errors="replace") for text in some],
            [*map(clean_text, some)],
        )
        ends.add(offsets_of([*map(len, encoded)])[1:] + len(content))
        content.add(np.frombuffer(b"".join(encoded), np.uint8))
        keys.add(exact := sample_keys(encoded))
        plain_keys.add(exact if cleaned == some else sample_keys(cleaned))
    whole, edges = content.array(), ends.array()

    def read(rows: Positions) -> list[str]:
        view, places = whole.data, zip(edges[rows].tolist(), edges[rows + 1].tolist(), strict=True)
        return [str(view[start:end], "utf-8") for start, end in places]

    scan = Scan("text", ids, keys.array(), read, typical_bytes=len(whole) // max(len(keys), 1))
    return with_plain_keys(scan, plain_keys.array())


def _one_for_each_split(files: list[File]) -> list[File]:
    """Such as train.txt, dev.txt and test.txt, beside a few others at most."""
    named = [file for file in files if split_in_name(file.name) is not None]
    named = [file for file in named if "label" not in file.name.lower()]
    sets = Counter(other_words(file.id) for file in named)  # train_pos.txt and test_pos.txt are one
    is_distinct = len({(other_words(f.id), split_in_name(f.name)) for f in named}) == len(named)
    is_numbered = any(word.isdigit() for words in sets for word in words)
    are_sets = is_distinct and (len(sets) == 1 or (1 not in sets.values() and not is_numbered))
    is_most = len(files) <= 3 * len(named) and (len(named) > 1 or len(files) == 1)
    in_order = sorted(named, key=lambda file: split_in_name(file.name) or 0)
    return in_order if are_sets and is_most else []


def _lines(source: SourceSpec, file: File, remarks: Remarks) -> list[str]:
    text, guessed = read_text(file.path, source.encoding)
    lines = [line for line in text.split("\n") if line.strip()]
    if guessed:
        remarks.notes.append(guess_note(file.id, guessed))
    for mark in "\t;|" if len(lines) > 4 and not source.type else "":
        if all(mark in line.strip() for line in lines):
            remarks.doubts.append(_as_columns(file, lines, mark))
    return lines


def _as_columns(file: File, lines: list[str], mark: str) -> Doubt:
    rows = [line.split(mark) for line in lines[:_TEXTS_AT_ONCE]]
    lengths = [sum(map(len, column)) for column in zip(*rows, strict=False)]
    longest = lengths.index(max(lengths))
    return (
        f"Each line of {file.id} has {mark!r}, as in {lines[0][:60]!r}. If it has columns, "
        "`label:` names that of the labels.",
        {
            f"It has columns, and no header; the texts are in column {longest + 1}.": {
                "text": str(longest + 1),
                "delimiter": mark,
                "header": False,
            },
            "It has columns, which its first line names.": {
                "text": rows[0][longest].strip(),
                "delimiter": mark,
                "header": True,
            },
            "Each whole line is a text.": {"type": "text"},
        },
    )


def _scan_word_list(source: SourceSpec, files: list[File]) -> Scan:
    lines = _lines(source, files[0], remarks := Remarks())
    words: dict[str, str] = {}  # by id
    for line in dict.fromkeys(lines):
        words[ascii(line) if (name := clean_text(line)) in words else name] = line
    (found := scan_texts([*words], words.values())).absorb(remarks)
    if repeats := len(lines) - len(words):
        found.notes.append(f"Lines that repeat an earlier one are left out: {repeats:,}.")
    return found


def _scan_lines(source: SourceSpec, files: list[File]) -> Scan:
    layout = read_layout([file.id for file in files], source, whole_files=False)
    lines = {files[at].id: _lines(source, files[at], layout.remarks) for at in layout.used}
    lengths = [len(own) for own in lines.values()]
    ids = position_ids([(name, None) for name in lines], lengths)
    found = scan_texts(ids, [line for own in lines.values() for line in own])
    found.ids_are_positions = True
    found.notes.append("Each line is a row; `whole_files: true` makes each file one.")
    return layout.describe(found, lengths)


def _scan_documents(source: SourceSpec, files: list[File], index: Index) -> Scan:
    found, lines = examine_documents(files, source, index)
    layout = read_layout(found.ids, source)
    if source.whole_files is None and lines > len(found.ids) ** 2:
        found.notes.append("Each file is one row; `whole_files: false` makes each line one.")
    return layout.describe(found.take(np.array(layout.used, np.int64)))


READER = Reader(
    claims, scan, TextCodec, {"encoding", "pattern", "whole_files"}, (".text", ".tokens")
)


class _Document(NamedTuple):
    problem: str | None
    key: bytes = b""
    plain_key: bytes = b""
    lines: int = 0
    guessed_encoding: str | None = None


def read_documents(files: list[File], source: SourceSpec, index: Index) -> Scan:
    return examine_documents(files, source, index)[0]


def examine_documents(files: list[File], source: SourceSpec, index: Index) -> tuple[Scan, int]:
    """A row for each, whatever their paths say; and how many lines they have in all."""
    encoding = source.encoding
    topic = f"documents as written in {encoding or metadata.version('chardet')}"
    with (
        explained(f"read {source.path}"),
        FileMemo(index, topic, source.memo_name, partial(_examine, encoding)) as memo,
    ):
        examined = {file: _Document(*memo(file.path, file.status)) for file in files}
    sound = {file: own for file, own in examined.items() if not own.problem}
    paths = [file.path for file in sound]
    guesses = {own.guessed_encoding: file.id for file, own in reversed(sound.items())}
    scan = Scan(
        "text",
        [file.id for file in sound],
        as_keys(own.key for own in sound.values()),
        lambda rows: [_document(paths[row], encoding)[0] for row in rows],
        typical_bytes=mean_size(sound),
        rejected=[(file.id, own.problem) for file, own in examined.items() if own.problem],
        notes=[guess_note(name, guess) for guess, name in guesses.items() if guess],
    )
    scan = with_plain_keys(scan, as_keys(own.plain_key for own in sound.values()))
    return scan, sum(own.lines for own in sound.values())


def with_plain_keys(scan: Scan, plain: Keys) -> Scan:
    """Make copies of texts that differ only in their padding or the spelling of their accents."""
    return scan if are_equal(plain, scan.keys) else replace(scan, draw_keys=plain, payloads=plain)


def _document(path: str, encoding: str | None) -> tuple[str, str | None]:
    text, guessed = read_text(path, encoding)
    return encodable(text.removesuffix("\n")), guessed


def _examine(encoding: str | None, path: str) -> tuple[Any, ...]:
    """A `_Document`'s values, since the index holds plain ones."""
    try:
        text, guessed = _document(path, encoding)
    except UndecodableError:
        return ("it is not UTF-8 text; convert it, or set `encoding:`",)
    except LongLineError:
        return (f"it has a line of over {MAX_LINE_BYTES >> 20} MiB",)
    if not (plain := clean_text(text)):
        return (EMPTY_TEXT,)
    keys = content_key(text.encode()), content_key(plain.encode())
    return None, *keys, plain.count("\n") + 1, guessed
