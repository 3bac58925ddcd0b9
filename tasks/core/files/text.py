"""Decode text files as people save them."""

import codecs
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import IO, Any

from tensorprep.errors import TensorprepError, UsageError, explained
from tensorprep.storage.backend.scratch import block_bytes
from tensorprep.tasks.core.files.opening import open_file
from tensorprep.tasks.core.runtime.machine import usable_memory

MAX_LINE_BYTES = 128 * 2**20
_PIECE_BYTES, _PIECES_SEEN = 2**20, 4
_COPIES_IN_MEMORY = 3  # at the least: the bytes, the text and its rows
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WESTERN, _KOREAN = "cp1252", "cp949"
_OTHERS = ("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp932")
_CHOICES = (*_UNICODE, _WESTERN, _KOREAN, *_OTHERS, "gb18030", "big5hkscs")
_LEAST_LEAD = 0.02  # in chardet's confidence; a few accents score less under any code page
_WORD = re.compile(rb"[\x40-\xff]+")
# chardet takes à, m³, °C and Acme™ for Cyrillic, and misses Polish ń, ż and ł.
_SYMBOL = re.compile(rb"[\xe0\xe8]|[a-z]{0,2}[\x80-\xbf\xd7]|[\xb0\xb5].{1,3}|\w+[\x99\xa9\xae]")
_POLISH = re.compile(rb"[a-z]\xf1(?![aeiou\xe1-\xfa])|[a-z\xf3][\x9f\xbf]|[\xb3\xb9][a-z]")


class UndecodableError(UsageError):
    pass


class LongLineError(UsageError):
    pass


def read_text(
    path: str | Path, encoding: str | None, *, has_lines: bool = True
) -> tuple[str, str | None]:
    """Return the text with \\n for every line end, and the encoding if it had to be guessed."""
    pieces = list(_within_memory(_pieces(path, has_lines), path))
    chosen, guessed = _encoding(iter(pieces), encoding, path)
    return "".join(_decoded(pieces, chosen, path)), guessed


def read_blocks(path: str | Path, encoding: str | None) -> tuple[Iterator[str], str | None]:
    """Return what `read_text` does, but in blocks of whole lines, for a file of any size."""
    chosen, guessed = _encoding(_pieces(path, has_lines=True), encoding, path)
    return _decoded(_pieces(path, has_lines=True), chosen, path), guessed


def encoding_of(path: str | Path, given: str | None) -> str:
    """Return the encoding in which `read_blocks` reads a file."""
    return _encoding(_pieces(path, has_lines=True), given, path)[0]


def clean_text(text: str) -> str:
    """Return a text without its padding, and with one spelling of its accents."""
    return encodable(unicodedata.normalize("NFC", text.strip()))


def encodable(text: str) -> str:
    """Return a text with ? for each half of a surrogate pair, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def guess_note(name: str, encoding: str) -> str:
    return f"{name} is not UTF-8, and was read as {encoding}. `encoding:` names another."


def _pieces(path: str | Path, has_lines: bool) -> Iterator[bytes]:
    size, line_start = 0, 0
    with explained(f"read {path}"), _decompressed(path) as content:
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


@contextmanager
def _decompressed(path: str | Path) -> Iterator[IO[bytes]]:
    from xopen import xopen  # a rerun needs none

    with open_file(path) as file:
        nameless: Any = getattr(file, "raw", file)
        nameless.name = ""  # so that xopen goes by the content, and not by the suffix
        try:
            with xopen(file, "rb", threads=0) as content:
                yield content
        except Exception as error:  # each decompressor has errors of its own
            if isinstance(error, TensorprepError | MemoryError) or getattr(error, "errno", None):
                raise
            raise UsageError(f"Cannot read {path}: {error}. Save or download it again.") from error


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


def _encoding(
    pieces: Iterator[bytes], given: str | None, path: str | Path
) -> tuple[str, str | None]:
    """Return the encoding to read a file in, and the same again if it is a guessed code page."""
    sample = next(pieces, b"")
    if given and not sample.startswith(_MARKS):
        name = codecs.lookup(given).name
        return f"{name}-le" if name in ("utf-16", "utf-32") else given, None
    if not (sample.startswith(_MARKS) or b"\0" in sample):
        # Digits, repeats and lone symbols drown the evidence.
        telling = (piece for piece in chain([sample], pieces) if not piece.isascii())
        start = b"".join(islice(telling, _PIECES_SEEN))
        words = [word for word in dict.fromkeys(_WORD.findall(start)) if not word.isascii()]
        sample = b" ".join([*filterfalse(_SYMBOL.fullmatch, words)] or words[:1])
    import chardet  # a rerun needs none

    ranking = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=2**30,
        include_encodings=_CHOICES,
        compat_names=False,
    )
    scores = {found["encoding"] or "utf-8": found["confidence"] for found in ranking}
    best, western = next(iter(scores)), scores.get(_WESTERN, 0)
    if best in _UNICODE:
        return best, None
    lead = _LEAST_LEAD if len(sample) < 4 or re.search(b"[A-Za-z]{2}", sample) else 0
    if scores[best] <= max(2 * western, western + lead):
        best = "cp1250" if _POLISH.search(sample) else _WESTERN
    text, usual = (sample.decode(name, "replace") for name in (best, _WESTERN))
    if text == usual:
        return _WESTERN, _WESTERN
    if best != _KOREAN:  # among the others, chardet is too often wrong to go by
        raise UndecodableError(
            f"{path} is not UTF-8. If it has words such as {text[:40].strip()!r}, set the source's "
            f"`encoding: {best}`; if such as {usual[:40].strip()!r}, `encoding: {_WESTERN}`."
        )
    return best, best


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
