"""Decode text files as people save them."""

import codecs
import re
from pathlib import Path
from typing import IO

from tensorprep.errors import UsageError, explained
from tensorprep.storage.files import uncompressed
from tensorprep.tasks.machine import usable_memory
from tensorprep.tasks.sources.array_formats import reading

MAX_LINE_BYTES = 128 * 2**20
_COPIES_IN_MEMORY = 3  # at the least: the bytes, the text and its rows
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_WESTERN = re.compile("[À-ÿŒœŠšŽž€£°µ«»¿¡§©®±·\xa0\u2013\u2014\u2018\u2019“”„•…™ªº²]{1,3}")
_INSIDE_A_WORD = re.compile("[A-Za-z][가-힣][a-z]")


class UndecodableError(UsageError):
    pass


class LongLineError(UsageError):
    pass


def read_text(path: str | Path, encoding: str | None) -> tuple[str, str | None]:
    """The text with \\n for every line end, and the encoding if it had to be guessed."""
    with explained(f"read {path}"), reading(path), open(path, "rb") as file:
        content = _within_limits(uncompressed(file), path)
    marked = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    chosen, guessed = marked or encoding or _unmarked_utf16(content) or "utf-8", None
    try:
        text = content.decode(chosen)
    except UnicodeDecodeError as error:
        guessed = None if marked or encoding else _guess(content)
        if guessed is None:
            line = content.count(b"\n", 0, error.start) + 1
            raise UndecodableError(
                f"{path} is not {chosen} text (line {line}). Save it as UTF-8, or set the "
                "source's `encoding:`, such as cp1252, cp1251, cp932 or cp949."
            ) from None
        text = content.decode(guessed)
    if "\r" in text:
        text = re.sub(r"\r{1,2}\n|\r", "\n", text)
    text = text.lstrip("\ufeff").rstrip("\x1a\0")  # DOS ended files with Ctrl-Z
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UndecodableError(
            f"{path} has a NUL character in line {line}, so it is not text. Remove that, save "
            "the file as UTF-8, or set `encoding:`."
        )
    return text, guessed


def guess_warning(name: str, encoding: str) -> str:
    return f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, set `encoding:`."


def _within_limits(file: IO[bytes], path: str | Path) -> bytes:
    pieces, size, line_start = [], 0, 0
    while piece := file.read(2**20):
        if (end := max(piece.rfind(b"\n"), piece.rfind(b"\r"))) >= 0:
            line_start = size + end + 1
        pieces.append(piece)
        size += len(piece)
        if size - line_start > MAX_LINE_BYTES:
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


def _unmarked_utf16(content: bytes) -> str | None:
    even, odd = content[:2000:2].count(0), content[1:2000:2].count(0)
    if max(even, odd) <= min(len(content), 2000) / 8:
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _guess(content: bytes) -> str | None:
    """A code page, if just one gives plausible text."""
    as_utf8 = content.decode(errors="replace")
    if 2 * as_utf8.count("\ufffd") <= sum(map(len, _NOT_ASCII.findall(as_utf8))):
        return None  # UTF-8 with some broken bytes, which a code page would garble throughout
    plausible = []
    for encoding, is_plausible in (("cp1252", _is_western), ("cp949", _is_korean)):
        try:
            if is_plausible(content.decode(encoding)):
                plausible.append(encoding)
        except UnicodeDecodeError:
            continue
    return plausible[0] if len(plausible) == 1 else None


def _is_western(text: str) -> bool:
    return all(_WESTERN.fullmatch(run) for run in set(_NOT_ASCII.findall(text)))


def _is_korean(text: str) -> bool:
    # Other code pages decode as CP949 too, but into rare syllables and Chinese characters.
    letters = "".join(_NOT_ASCII.findall(text))
    common = sum("가" <= c <= "힣" and len(c.encode("euc-kr")) == 2 for c in letters)
    return common >= 0.9 * len(letters) and not _INSIDE_A_WORD.search(text)
