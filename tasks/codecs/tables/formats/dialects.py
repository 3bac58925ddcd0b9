"""Tell what parts the cells of a text, and whether its quotation marks mean anything."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from tensorprep.errors import UsageError
from tensorprep.tasks.codecs.tables.formats.header import NUMBER, ROWS_SAMPLED, Record
from tensorprep.tasks.codecs.tables.formats.settings import Dialect
from tensorprep.tasks.core.files.text import MAX_LINE_BYTES

BLANKS = " "
_DELIMITERS = ("\t", ";", ",", "|")
_UNQUOTED_DELIMITERS = ("\t", "|")  # most programs that write these know nothing of quotes
_RARE_DELIMITERS = ("::", "^", "~", "\x01")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


def records(
    blocks: Iterable[str], delimiter: str, quoted: bool, *, strict: bool = True, first: int = 1
) -> Iterator[Record]:
    """Yield the cells of each record in some blocks, whose first line has the number `first`."""
    reader = csv.reader(
        _lines(blocks),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = first
    try:
        for cells in reader:
            yield Record(line, cells)
            line = reader.line_num + first
    except csv.Error:
        raise csv.Error(f"line {line}") from None


def sniff(start: str, name: str, source: Dialect) -> str:
    """Return the delimiter that cuts the most lines into one number of cells."""
    quoted, scores = source.quoted is not False, {}
    whole_lines = start[: start.rfind("\n") + 1]
    for delimiter in filter(start.__contains__, _DELIMITERS):
        is_quoted = quoted and not (
            ignores_quotes([whole_lines], delimiter) and swallowing_quote([whole_lines], delimiter)
        )
        widths = [len(cells) for cells in _sample(start, delimiter, is_quoted)]
        width, lines = max(
            Counter(w for w in widths if w > 1).items(), key=lambda c: c[::-1], default=(0, 0)
        )
        if 2 * lines >= len(widths) > 0:
            scores[delimiter] = (lines, delimiter == "\t", width)
    best = sorted(scores, key=scores.__getitem__, reverse=True)
    if not source.is_of_texts and _is_blank_parted(start, best):
        return BLANKS
    lines_of_start = [line for line in start.split("\n", ROWS_SAMPLED)[:ROWS_SAMPLED] if line]
    for delimiter in _RARE_DELIMITERS:
        counts = {line.count(delimiter) for line in lines_of_start}
        if (
            len(counts) == 1
            and 0 not in counts
            and (not best or (delimiter == "::" and best[0] == "|"))
        ):
            return delimiter
    if len(best) > 1 and scores[best[0]] == scores[best[1]]:
        raise UsageError(
            f"The cells of {name} may be parted by {best[0]!r} or by {best[1]!r}. "
            "Set the source's `delimiter:`."
        )
    return best[0] if best else "\t" if ".tsv" in name.lower() else ","


def single_spaced(text: str) -> str:
    return "\n".join(" ".join(line.split()) for line in text.split("\n"))


def without_padding(blocks: Iterable[str], delimiter: str, *, everywhere: bool) -> Iterator[str]:
    """Drop the blanks after closing quotation marks and, if `everywhere`, around unquoted cells."""
    mark, done, rest = re.escape(delimiter), "", ""  # a cell may go on in the next block
    quoted = f'( *"(?:[^"]|"")*+)(?:(") *(?=[{mark}\n]|$)|\\Z)'
    unquoted = f"|[^{mark}\n]+" if everywhere else ""
    cell = re.compile(f"(?<![^{mark}\n])(?:{quoted}{unquoted})")

    def unpadded(found: re.Match[str]) -> str:
        nonlocal rest
        if found[1] is None:
            return found[0] if found[0].lstrip().startswith('"') else found[0].strip()
        if found[2] or len(found[0]) > MAX_LINE_BYTES:
            return found[1] + (found[2] or "")
        rest = found[0]
        return ""

    for block in blocks:
        text, rest = rest + block, ""
        lines, end, done = (done + cell.sub(unpadded, text)).rpartition("\n")
        yield lines + end
    yield done + rest


def ignores_quotes(blocks: Iterable[str], delimiter: str) -> bool:
    """Return whether the program that wrote a text is likely to know nothing of quoted cells."""
    return delimiter in _UNQUOTED_DELIMITERS and not _escapes(blocks, delimiter)


def _escapes(blocks: Iterable[str], delimiter: str) -> bool:
    """Return whether some cell is quoted for a delimiter or a doubled quotation mark in it."""
    mark = re.escape(delimiter)
    cell = f'"(?<![^{mark}\n]")[^"{mark}\n]*+(?:""|{mark})(?:[^"\n]|"")*+"(?![^{mark}\n])'
    return any(map(re.compile(cell).search, blocks))


def swallowing_quote(blocks: Iterable[str], delimiter: str) -> int | None:
    """Return the line of a quotation mark that stays open, though all lines are whole rows."""
    mark = re.escape(delimiter)
    # It opens a cell, and is not followed by its closing mark and the cell's end.
    opening = re.compile(f'"(?<![^{mark}\n]")(?!(?:[^"\n]|"")*+" *(?![^{mark}\n]))')
    strays, counts, before = list[int](), set[int](), 0
    for block in blocks:
        if not strays and (stray := opening.search(block)):
            strays.append(before + block.count("\n", 0, stray.start()) + 1)
        counts |= {line.count(delimiter) for line in _lines([block]) if line.strip()}
        if len(counts) > 1 or 0 in counts:  # as with a title, or a delimiter in a quoted cell
            return _joining_quote(blocks, delimiter)
        before += block.count("\n")
    return next(iter(strays), None)


def _joining_quote(blocks: Iterable[str], delimiter: str) -> int | None:
    """Return the line of the first cell with line ends, if all such lines are whole rows."""
    widths, joined, first = Counter[int](), set[int](), None
    # Two lines may each have a row's delimiters by chance, which a careful writer then quotes.
    fewest = 3 if _escapes(blocks, delimiter) else 2
    for record in records(blocks, delimiter, quoted=True, strict=False):
        if not any("\n" in cell for cell in record.cells):
            widths[len(record.cells)] += bool(record.filled)
            continue
        cells = (f'"{cell}"' if "\n" in cell else "x" for cell in record.cells)
        lines = delimiter.join(cells).split("\n")
        joined |= {line.count(delimiter) + 1 for line in lines if line.strip()}
        if len(joined) > 1 or joined == {1}:
            return None
        first = first or (record.line if len(lines) >= fewest else None)
    return first if joined == {width for width, _ in widths.most_common(1)} else None


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    return (line[0] for block in blocks for line in _LINE.finditer(block))


def _sample(start: str, delimiter: str, quoted: bool) -> list[list[str]]:
    found = islice(records([start], delimiter, quoted, strict=False), ROWS_SAMPLED)
    return [record.cells for record in found if record.filled]


def _is_blank_parted(start: str, others: list[str]) -> bool:
    """Return whether the text is aligned numbers, with as many blanks in each line."""
    lines = start.split("\n", 20)[:20]
    if others:  # a tab may still set off a last column of names
        before_tab = lines[0].partition("\t")[0].split()
        if others[0] != "\t" or len(before_tab) < 3 or not all(map(NUMBER.fullmatch, before_tab)):
            return False
    rows = _sample(single_spaced("\n".join(lines)), BLANKS, quoted=True)
    if len(rows) < 2 or len({len(row) for row in rows}) > 1 or len(rows[0]) < 2:
        return False
    enough = any if len(rows[0]) > 2 else all
    return all(enough(map(NUMBER.fullmatch, row)) for row in rows[1:])
