"""Decode text files as people save them."""

import codecs
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from tensorprep.errors import UsageError, explained
from tensorprep.storage.backend.files import uncompressed
from tensorprep.storage.backend.scratch import block_bytes
from tensorprep.tasks.machine import usable_memory
from tensorprep.tasks.sources.archives.opening import open_file
from tensorprep.tasks.sources.base.unreadable import reading

MAX_LINE_BYTES = 128 * 2**20
_PIECE_BYTES, _SAMPLE_BYTES = 2**20, 2**24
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
    pieces = list(_within_memory(_pieces(path, has_lines), path))
    chosen, guessed = _encoding(b"".join(pieces), encoding)
    return "".join(_decoded(pieces, chosen, path)), guessed


def read_blocks(path: str | Path, encoding: str | None) -> tuple[Iterator[str], str | None]:
    """As `read_text`, for a file of any size: in blocks of whole lines."""
    chosen, guessed = _encoding(_sample(_pieces(path, has_lines=True)), encoding)
    return _decoded(_pieces(path, has_lines=True), chosen, path), guessed


def clean_text(text: str) -> str:
    """So that padding and the spelling of accents make no other row."""
    return unicodedata.normalize("NFC", text.strip()).encode(errors="replace").decode()


def guess_warning(name: str, encoding: str) -> str:
    return f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, set `encoding:`."


def _pieces(path: str | Path, has_lines: bool) -> Iterator[bytes]:
    size, line_start = 0, 0
    with explained(f"read {path}"), reading(path), open_file(path) as file:
        content = uncompressed(file)
        while piece := content.read(min(_PIECE_BYTES, block_bytes())):
            if (end := max(piece.rfind(b"\n"), piece.rfind(b"\r"))) >= 0:
                line_start = size + end + 1
            size += len(piece)
            if has_lines and size - line_start > MAX_LINE_BYTES:
                raise LongLineError(
                    f"{path} has a line of over {MAX_LINE_BYTES >> 20} MiB. Check that it is the "
                    "file that you mean, and put each row on a line of its own."
                )
            yield piece


def _within_memory(pieces: Iterator[bytes], path: str | Path) -> Iterator[bytes]:
    size = 0
    for number, piece in enumerate(pieces, 1):
        size += len(piece)
        if number % 64 == 0 and size > usable_memory() // _COPIES_IN_MEMORY:
            raise UsageError(
                f"{path} holds over {size >> 20:,} MiB of text, which is more than this machine "
                "can read at once. Take a part of it, or save it as CSV or Parquet."
            )
        yield piece


def _sample(pieces: Iterator[bytes]) -> bytes:
    """A file's start, and as many of its later lines that are not ASCII."""
    sample, rest = bytearray(), bytearray()
    for piece in pieces:
        if len(sample) >= (1 if b"\0" in piece else 2) * _SAMPLE_BYTES:
            return bytes(sample[: len(sample) // 4 * 4] if b"\0" in piece else sample)  # UTF-16
        if not (end := max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1):
            rest += piece
            continue
        lines, rest = rest + piece[:end], bytearray(piece[end:])
        if len(sample) < _SAMPLE_BYTES:
            sample += lines
        elif not lines.isascii():
            sample += b"".join(line for line in lines.splitlines(True) if not line.isascii())
    return bytes(sample + rest)


def _encoding(content: bytes, encoding: str | None) -> tuple[str, str | None]:
    given = None if content.startswith(_MARKS) else encoding
    if given and (name := codecs.lookup(given).name) in ("utf-16", "utf-32"):
        given = f"{name}-le"  # it has no mark to say otherwise
    chosen = given or _detected(content)
    return chosen, None if given or chosen in _UNICODE else chosen


def _decoded(pieces: Iterable[bytes], encoding: str, path: str | Path) -> Iterator[str]:
    decoder, held, size, lines = codecs.getincrementaldecoder(encoding)(), list[str](), 0, 0
    for piece in chain(pieces, [b""]):
        try:
            held.append(decoder.decode(piece, final=not piece))
        except UnicodeError as error:
            before = getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0))
            line = lines + "".join(held).count("\n") + before + 1
            raise UndecodableError(
                f"{path} is not {encoding} text (line {line}). Save it as UTF-8, or set the "
                "source's `encoding:`, such as cp1252, cp1251, cp932 or cp949."
            ) from None
        size += len(piece)
        whole = held[-1].rstrip("\r")  # the rest may be the start of a line's end
        end = max(whole.rfind("\n"), whole.rfind("\r")) + 1
        if piece and (size < block_bytes() or not end):
            continue
        text, rest = "".join(held), held[-1][end:] if piece else ""
        text = text.removesuffix(rest) if piece else text.rstrip("\x1a\0")  # DOS ended with Ctrl-Z
        if "\r" in text:
            text = re.sub(r"\r{1,2}\n|\r", "\n", text)
        if "\0" in text:
            line = lines + text.count("\n", 0, text.index("\0")) + 1
            raise UndecodableError(
                f"{path} has a NUL character in line {line}, so it is not text. Remove that, save "
                "the file as UTF-8, or set `encoding:`."
            )
        yield text if lines else text.lstrip("\ufeff")
        held, size, lines = [rest], 0, lines + text.count("\n") * bool(piece)


def _detected(content: bytes) -> str:
    import chardet  # a rerun needs none

    choices = _UNICODE + _CODE_PAGES
    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=choices, compat_names=False
    )
    return found["encoding"] or "utf-8"
