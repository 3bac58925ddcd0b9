"""Decode text files as people save them."""

import codecs
import re
import unicodedata
from pathlib import Path
from typing import IO

from tensorprep.errors import UsageError, explained
from tensorprep.storage.backend.files import uncompressed
from tensorprep.tasks.machine import usable_memory
from tensorprep.tasks.sources.archives.opening import open_file
from tensorprep.tasks.sources.base.unreadable import reading

MAX_LINE_BYTES = 128 * 2**20
_COPIES_IN_MEMORY = 3  # at the least: the bytes, the text and its rows
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# With more code pages to choose from, short files in these two are misread.
_CODE_PAGES = ("cp1252", "cp949")


class UndecodableError(UsageError):
    pass


class LongLineError(UsageError):
    pass


def read_text(
    path: str | Path, encoding: str | None, *, has_lines: bool = True
) -> tuple[str, str | None]:
    """The text with \\n for every line end, and the encoding if it had to be guessed."""
    with explained(f"read {path}"), reading(path), open_file(path) as file:
        content = _within_limits(uncompressed(file), path, has_lines)
    given = None if content.startswith(_MARKS) else encoding
    chosen = given or _detected(content)
    try:
        text = content.decode(chosen)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UndecodableError(
            f"{path} is not {chosen} text (line {line}). Save it as UTF-8, or set the "
            "source's `encoding:`, such as cp1252, cp1251, cp932 or cp949."
        ) from None
    if "\r" in text:
        text = re.sub(r"\r{1,2}\n|\r", "\n", text)
    text = text.lstrip("\ufeff").rstrip("\x1a\0")  # DOS ended files with Ctrl-Z
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UndecodableError(
            f"{path} has a NUL character in line {line}, so it is not text. Remove that, save "
            "the file as UTF-8, or set `encoding:`."
        )
    return text, None if given or chosen in _UNICODE else chosen


def clean_text(text: str) -> str:
    """So that padding and the spelling of accents make no other row."""
    return unicodedata.normalize("NFC", text.strip()).encode(errors="replace").decode()


def guess_warning(name: str, encoding: str) -> str:
    return f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, set `encoding:`."


def _within_limits(file: IO[bytes], path: str | Path, has_lines: bool) -> bytes:
    pieces, size, line_start = [], 0, 0
    while piece := file.read(2**20):
        if (end := max(piece.rfind(b"\n"), piece.rfind(b"\r"))) >= 0:
            line_start = size + end + 1
        pieces.append(piece)
        size += len(piece)
        if has_lines and size - line_start > MAX_LINE_BYTES:
            raise LongLineError(
                f"{path} has a line of over {MAX_LINE_BYTES >> 20} MiB. Check that it is the file "
                "that you mean, and put each row on a line of its own."
            )
        if len(pieces) % 64 == 0 and size > usable_memory() // _COPIES_IN_MEMORY:
            raise UsageError(
                f"{path} holds over {size >> 20:,} MiB of text, which is more than this machine "
                "can read at once. Take a part of it, or a machine with more memory."
            )
    return b"".join(pieces)


def _detected(content: bytes) -> str:
    import chardet  # a rerun needs none

    choices = _UNICODE + _CODE_PAGES
    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=choices, compat_names=False
    )
    return found["encoding"] or "utf-8"
