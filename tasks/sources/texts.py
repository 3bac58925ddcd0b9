"""Text files, each of which is a row, or has one on each line."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, cast

import numpy as np

from tensorprep.storage.backend.scratch import Pile
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Positions, as_keys, offsets_of
from tensorprep.tasks.form import TEXT, Form
from tensorprep.tasks.sources.base.codec import Codec, require_batch
from tensorprep.tasks.sources.base.encodings import clean_text, encodable, guess_note, read_text
from tensorprep.tasks.sources.base.reader import Reader
from tensorprep.tasks.sources.base.remarks import Doubt, Remarks
from tensorprep.tasks.sources.base.remembered import remembered_scan
from tensorprep.tasks.sources.base.scan import Samples, Scan, position_ids, sample_keys
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.walk import Listing
from tensorprep.tasks.sources.documents import examine_documents, with_plain_keys
from tensorprep.tasks.sources.layouts import read_layout
from tensorprep.tasks.sources.paths.files import File
from tensorprep.tasks.sources.paths.split_words import other_words, split_in_name

_TEXTS_AT_ONCE = 1024
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e|copying)\.txt", re.IGNORECASE)


class TextCodec(Codec):
    name = "text"
    description = "texts"
    default_steps = ("load", "embed")

    @property
    def form(self) -> Form:
        return Form(TEXT, [])

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        return [*map(clean_text if self.is_from_old_release else encodable, given)]

    def decode(self, samples: Samples) -> list[str]:
        return cast(list[str], samples)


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
