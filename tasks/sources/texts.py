"""A folder of text files, or one file with a word or a sentence on each line."""

import re
import unicodedata
from collections.abc import Sequence

from tensorprep.storage.index import Index
from tensorprep.tasks.sources.encodings import (
    MAX_LINE_BYTES,
    LongLineError,
    UndecodableError,
    guess_warning,
    read_text,
)
from tensorprep.tasks.sources.layout import read_layout
from tensorprep.tasks.sources.remembered import remembered_scan
from tensorprep.tasks.sources.scan import Rejection, Scan, sample_keys
from tensorprep.tasks.sources.spec import NO_LABELS, SourceSpec
from tensorprep.tasks.sources.walk import File

EMPTY_TEXT = "the text is empty"
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e|copying)\.txt", re.IGNORECASE)


def claims(file: File) -> bool:
    return file.suffix == ".txt" and not _ABOUT_THE_DATA.fullmatch(file.id)


def scan(source: SourceSpec, files: list[File], index: Index) -> Scan:
    if source.path.is_dir():
        return remembered_scan(source, files, index, lambda: _scan_folder(source, files))
    return remembered_scan(source, files, index, lambda: _scan_lines(source, files[0]))


def clean_text(text: str) -> str:
    """So that padding and the spelling of accents make no other row."""
    return unicodedata.normalize("NFC", text.strip()).encode(errors="replace").decode()


def scan_texts(ids: list[str], texts: Sequence[str]) -> Scan:
    cleaned = [clean_text(text) for text in texts]
    return Scan("text", ids, sample_keys(cleaned), lambda rows: [cleaned[row] for row in rows])


def _scan_lines(source: SourceSpec, file: File) -> Scan:
    text, guessed = read_text(file.path, source.encoding)
    lines = [line for line in map(clean_text, text.split("\n")) if line]
    words = list(dict.fromkeys(lines))
    found = scan_texts(words, words)
    if repeats := len(lines) - len(words):
        found.notes.append(f"Lines that repeat an earlier one are left out: {repeats:,}.")
    if guessed:
        found.warnings.append(guess_warning(file.id, guessed))
    return found


def _scan_folder(source: SourceSpec, files: list[File]) -> Scan:
    texts: dict[str, str] = {}
    rejected: list[Rejection] = []
    guesses: dict[str, str] = {}
    for file in files:
        try:
            text, guessed = read_text(file.path, source.encoding)
        except UndecodableError:
            rejected.append((file.id, "it is not UTF-8 text; convert it, or set `encoding:`"))
            continue
        except LongLineError:
            rejected.append((file.id, f"it has a line of over {MAX_LINE_BYTES >> 20} MiB"))
            continue
        if guessed:
            guesses.setdefault(guessed, file.id)
        if text.strip():
            texts[file.id] = text
        else:
            rejected.append((file.id, EMPTY_TEXT))
    names = list(texts)
    layout = read_layout(names, labelled=source.label != NO_LABELS)
    ids = [names[at] for at in layout.used]
    found = scan_texts(ids, [texts[name] for name in ids])
    found.labels, found.classes, found.splits = layout.labels, layout.classes, layout.splits
    found.rejected = rejected + layout.rejected
    found.warnings = [guess_warning(name, encoding) for encoding, name in guesses.items()]
    return found
