"""Text files, each of which is a row, or has one on each line."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from tensorprep.errors import UsageError
from tensorprep.storage.backend.remote import is_url
from tensorprep.storage.backend.scratch import Pile
from tensorprep.storage.format.ids import Counted
from tensorprep.storage.joins import are_equal
from tensorprep.storage.keys import Keys, Positions, as_keys, content_key, offsets_of
from tensorprep.tasks.codecs.text import TextCodec
from tensorprep.tasks.core.files.listing import File, Files, compressible, mean_size, named, stem_of
from tensorprep.tasks.core.files.text import (
    MAX_LINE_BYTES,
    LongLineError,
    UndecodableError,
    clean_text,
    encodable,
    guess_note,
    read_blocks,
    read_text,
)
from tensorprep.tasks.core.files.walk import text_of
from tensorprep.tasks.core.remarks import Doubt, Remarks
from tensorprep.tasks.core.samples import Read, pick, sample_keys
from tensorprep.tasks.core.settings import Encoded
from tensorprep.tasks.sources.base.cache import PartCache
from tensorprep.tasks.sources.base.names import other_words, split_in_name, splits_in_name
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.layouts import read_layout
from tensorprep.tasks.sources.source import FEW_FILES, Claim, Evidence, Source

_TEXTS_AT_ONCE = 1024
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e|copying)\.\w+", re.IGNORECASE)

EMPTY_TEXT = "the text is empty"


class TextSpec(SourceSpec, Encoded):
    """The settings of text files."""

    whole_files: bool | None = Field(None, description="Whether each file is one row.")


class TextSource(Source[TextSpec]):
    """Text files: a folder of documents, a word list, or files with a row on each line."""

    name, settings, suffixes = "text", TextSpec, compressible(".txt")
    likely_suffixes, takes_any_suffix = (".text", ".tokens"), True

    def recognised(self) -> Sequence[File]:
        """Return the .txt files and, if texts are asked for, the many of any other suffix."""
        files, listing = super().recognised(), self.listing
        if self.spec.type == self.name:
            many = (
                suffix for suffix, count in listing.suffix_counts().items() if count > FEW_FILES
            )
            texts = {
                suffix for suffix in many if _are_texts(listing.with_suffixes({suffix}), files)
            }
            files = listing.with_suffixes(texts | self.suffixes)
        return named(files, lambda name: not _ABOUT_THE_DATA.fullmatch(name))

    def claiming(self, files: Sequence[File], evidence: Evidence) -> Claim | None:
        spec, is_folder = self.spec, self.listing.is_folder
        if spec.whole_files is None and is_folder and (splits := _one_for_each_split([*files])):
            return Claim(splits, evidence, holds_many_rows=True)
        has_lines = spec.whole_files is False or self._is_word_list
        return Claim(files, evidence, has_lines, may_accompany=True) if files else None

    @staticmethod
    def read(spec: TextSpec, path: str) -> Scan:
        lines = _lines(spec, path, remarks := Remarks())
        (scan := scan_texts(lines)).absorb(remarks)
        return scan

    def scan(self, claim: Claim) -> Scan:
        if self._is_word_list:
            return self.cache.scans(partial(_read_word_list, self.spec), claim.files)[0]
        if claim.holds_many_rows:
            scan = super().scan(claim)
            scan.notes.insert(0, "Each line is a row; `whole_files: true` makes each file one.")
            return scan
        scan, lines = _examine_documents(claim.files, self.spec, self.cache)
        others = [*self.listing.without(claim.files)]
        lists = named(claim.files, lambda name: splits_in_name(stem_of(name)))
        if 0 < len(lists) <= FEW_FILES:  # they are rows too, unless they name the others
            kept = scan.take(np.flatnonzero(~np.isin(scan.ids, [file.id for file in lists])))
            if read_layout(kept.ids, self.spec, lists).remarks.used:
                scan, others = kept, [*others, *lists]
        layout = read_layout(scan.ids, self.spec, others, self.cache)
        if self.spec.whole_files is None and lines > len(scan.ids) ** 2:
            scan.notes.append("Each file is one row; `whole_files: false` makes each line one.")
        return layout.describe(scan.take(np.array(layout.used, np.int64)))

    @property
    def _is_word_list(self) -> bool:
        return not (self.listing.is_folder or self.spec.whole_files or self.spec.pattern)


def _are_texts(files: Files, plain: Sequence[File]) -> bool:
    """Return whether files hold text, and are not about .txt files, as 1.json is about 1.txt."""
    stems = {stem_of(file.id) for file in plain}
    if 2 * sum(stem_of(name) in stems for name in files.ids) > len(files):
        return False
    with suppress(UsageError):
        return bool(next(read_blocks(files[0].path, "latin-1")[0]))
    return False


def scan_texts(texts: Iterable[str], ids: Sequence[str] | None = None) -> Scan:
    """Return a row for each text. They need not fit in memory together."""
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

    ids = Counted([""], [len(keys)]) if ids is None else ids
    scan = Scan("text", ids, keys.array(), read, typical_bytes=len(whole) // max(len(keys), 1))
    return with_plain_keys(scan, plain_keys.array())


def _one_for_each_split(files: list[File]) -> list[File]:
    """Return files such as train.txt and test.txt, if they lie beside a few others at most."""
    named = [file for file in files if split_in_name(file.name) is not None]
    named = [file for file in named if "label" not in file.name.lower()]
    sets = Counter(other_words(file.id) for file in named)  # train_pos.txt and test_pos.txt are one
    is_distinct = len({(other_words(f.id), split_in_name(f.name)) for f in named}) == len(named)
    is_numbered = any(word.isdigit() for words in sets for word in words)
    are_sets = is_distinct and (len(sets) == 1 or (1 not in sets.values() and not is_numbered))
    is_most = len(files) <= 3 * len(named) and (len(named) > 1 or len(files) == 1)
    in_order = sorted(named, key=lambda file: split_in_name(file.name) or 0)
    return in_order if are_sets and is_most else []


def _lines(source: TextSpec, path: str, remarks: Remarks) -> list[str]:
    name, (text, guessed) = text_of(os.path.basename(path)), read_text(path, source.encoding)
    lines = [line for line in text.split("\n") if line.strip()]
    if guessed:
        remarks.notes.append(guess_note(name, guessed))
    for mark in "\t;|" if len(lines) > 4 and not source.type else "":
        if all(mark in line.strip() for line in lines):
            remarks.doubts.append(_as_columns(name, lines, mark))
    return lines


def _as_columns(name: str, lines: list[str], mark: str) -> Doubt:
    rows = [line.split(mark) for line in lines[:_TEXTS_AT_ONCE]]
    lengths = [sum(map(len, column)) for column in zip(*rows, strict=False)]
    longest = lengths.index(max(lengths))
    return (
        f"Each line of {name} has {mark!r}, as in {lines[0][:60]!r}. If it has columns, "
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


def _read_word_list(spec: TextSpec, path: str) -> Scan:
    lines = _lines(spec, path, remarks := Remarks())
    words: dict[str, str] = {}  # by id
    for line in dict.fromkeys(lines):
        words[ascii(line) if (name := clean_text(line)) in words else name] = line
    (scan := scan_texts(words.values(), [*words])).absorb(remarks)
    scan.skip("lines that repeat an earlier one", len(lines) - len(words))
    return scan


class _Document(NamedTuple):
    problem: str | None
    key: bytes = b""
    plain_key: bytes = b""
    lines: int = 0
    guessed_encoding: str | None = None


@dataclass(frozen=True)
class _Documents:
    """Reads rows whose samples are the texts of files."""

    paths: Sequence[str]
    encoding: str | None

    def __call__(self, rows: Positions) -> list[str]:
        return [_document(self.paths[row], self.encoding)[0] for row in rows]

    def of(self, rows: Positions) -> Read:
        if not is_url(self.paths[0]):  # a worker need not see this machine's files
            return partial(pick, self(rows))
        return _Documents([self.paths[row] for row in rows], self.encoding)


def read_documents(files: Sequence[File], source: Encoded, cache: PartCache) -> Scan:
    """Return a row for each file that holds text, whatever its path says."""
    return _examine_documents(files, source, cache)[0]


def _examine_documents(
    files: Sequence[File], source: Encoded, cache: PartCache
) -> tuple[Scan, int]:
    """Return what `read_documents` does, and how many lines the files have in all."""
    reader = partial(_examine, source.encoding, source.encoding or metadata.version("chardet"))
    facts = (_Document(*values) for values in cache.read(reader, files))
    examined = dict(zip(files, facts, strict=True))
    sound = {file: found for file, found in examined.items() if not found.problem}
    guesses = {found.guessed_encoding: file.id for file, found in reversed(sound.items())}
    scan = Scan(
        TextCodec.name,
        [file.id for file in sound],
        as_keys(found.key for found in sound.values()),
        _Documents([file.path for file in sound], source.encoding),
        typical_bytes=mean_size(sound),
        rejected=[(file.id, found.problem) for file, found in examined.items() if found.problem],
        notes=[guess_note(name, guess) for guess, name in guesses.items() if guess],
    )
    scan = with_plain_keys(scan, as_keys(found.plain_key for found in sound.values()))
    return scan, sum(found.lines for found in sound.values())


def with_plain_keys(scan: Scan, plain: Keys) -> Scan:
    """Make copies of texts that differ only in their padding or the spelling of their accents."""
    return scan if are_equal(plain, scan.keys) else replace(scan, draw_keys=plain, payloads=plain)


def _document(path: str, encoding: str | None) -> tuple[str, str | None]:
    text, guessed = read_text(path, encoding)
    return encodable(text.removesuffix("\n")), guessed


def _examine(encoding: str | None, detector: str, path: str) -> tuple[Any, ...]:
    """Return a `_Document`'s values. Another version of the `detector` may guess otherwise."""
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
