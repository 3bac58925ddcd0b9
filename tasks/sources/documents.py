"""Text files of which each is one row. They stay on disk until a task asks for them."""

from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

from tensorprep.errors import explained
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.joins import are_equal
from tensorprep.storage.keys import Keys, as_keys, content_key
from tensorprep.tasks.sources.base.encodings import (
    MAX_LINE_BYTES,
    LongLineError,
    UndecodableError,
    clean_text,
    encodable,
    guess_note,
    read_text,
)
from tensorprep.tasks.sources.base.scan import Scan, mean_size
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.paths.files import File

EMPTY_TEXT = "the text is empty"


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
