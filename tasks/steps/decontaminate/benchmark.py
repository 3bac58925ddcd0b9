"""Read every text of some benchmarks, and find their runs of words in other texts."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from tensorprep.errors import UsageError, counted, some
from tensorprep.storage.keys import Array, Positions, digest
from tensorprep.tasks.codecs.tables.formats.combined import Combined, records_of, texts_of
from tensorprep.tasks.codecs.tables.formats.formats import read_table
from tensorprep.tasks.codecs.tables.formats.raw_table import is_text
from tensorprep.tasks.core.files.listing import File, compressible, uncompressed_name
from tensorprep.tasks.core.files.text import read_text
from tensorprep.tasks.core.files.walk import walk
from tensorprep.tasks.sources.columns.spec import TABLE_SUFFIXES, TableSpec
from tensorprep.tasks.steps.text.words import Runs, runs_of, text_in, words_of

_TABLES = (*TABLE_SUFFIXES, *compressible(".json"), ".feather", ".arrow")
_TEXTS = (".txt", ".text", ".md")
_LONGEST_TITLE = 4  # words


@dataclass(frozen=True)
class Benchmark:
    """The texts that no row may quote, each with the place where it was read."""

    places: list[str]
    texts: list[str]
    length: int  # of a run, in words

    @classmethod
    def read(cls, step: str, paths: list[Path], folder: Path, length: int) -> Self:
        found = []
        for given in paths:
            if not (path := folder / given.expanduser()).exists():
                raise UsageError(
                    f"The benchmark {path} of '{step}' does not exist. Check the path."
                )
            files = [f for f in walk(path).files if path.is_file() or _is_known(f)]
            if not files:
                raise UsageError(f"The benchmark {path} of '{step}' has no table or text file.")
            found += [entry for file in files for entry in _texts_of(file)]
        benchmark = cls([place for place, _ in found], [text for _, text in found], length)
        if not any(len(words_of(text)) >= length for text in benchmark.texts):
            raise UsageError(
                f"No text in {some(map(str, paths))} has {length} words, so '{step}' could drop "
                "no row. Lower `words:`."
            )
        return benchmark

    @property
    def digest(self) -> str:
        return digest(self.texts)

    @cached_property
    def shortfall(self) -> str:
        """A sentence on the benchmark's rows that no run can match, or "" if there is none."""
        counts = np.diff(self._runs.offsets).tolist()
        matchable = {place for place, count in zip(self.places, counts, strict=True) if count}
        if not (short := len({*self.places} - matchable)):
            return ""
        return f"No text has {self.length} words in {counted(short, 'row')} of the benchmark."

    def first_runs(self, texts: list[str]) -> Positions:
        """Return the number of the first run that each text shares with the benchmark, or -1."""
        hashes, offsets = runs_of([*map(words_of, texts)], self.length)
        known, numbers = self._index
        places = known.searchsorted(hashes).clip(max=len(known) - 1)
        hits = np.flatnonzero(known[places] == hashes)
        rows, first = np.unique(offsets.searchsorted(hits, "right") - 1, return_index=True)
        found = np.full(len(texts), -1)
        found[rows] = numbers[places[hits[first]]]
        return found

    def reason(self, run: int) -> str:
        """Return why a row that has the run with this number is dropped."""
        text = int(self._runs.offsets.searchsorted(run, "right")) - 1
        words = words_of(self.texts[text])[run - self._runs.offsets[text] :][: self.length]
        return f'it shares "{" ".join(words)}" with {self.places[text]}'

    @cached_property
    def _runs(self) -> Runs:
        return runs_of([*map(words_of, self.texts)], self.length)

    @cached_property
    def _index(self) -> tuple[Array, Positions]:
        """The distinct hashes in order, and the number of the first run with each."""
        return np.unique(self._runs.hashes, return_index=True)


def _is_known(file: File) -> bool:
    return uncompressed_name(file.id).lower().endswith((*_TABLES, *_TEXTS))


def _texts_of(file: File) -> Iterator[tuple[str, str]]:
    """Yield each text with its place: those in a table's cells, or else the whole file."""
    if not file.id.lower().endswith(_TABLES):
        yield file.id, read_text(file.path, None)[0]
        return
    if uncompressed_name(file.id).lower().endswith(".json"):
        with suppress(ValueError, TypeError):  # it may have a document on each line
            document = json.loads(read_text(file.path, None)[0])
            items = document if isinstance(document, dict) else dict(enumerate(document, 1))
            for number, (key, item) in enumerate(items.items(), 1):
                is_title = len(words_of(str(key))) <= _LONGEST_TITLE  # or else a question
                place = f"{file.id}, item {key if is_title else number}"
                yield place, text_in(item if is_title else [key, item])
            return
    table = read_table(file, TableSpec(path=Path(file.path)))
    for place, reason in table.rejected[:1]:
        raise UsageError(f"The benchmark cannot be read whole. {place}: {reason}. Correct that.")
    rows = Combined([table])
    for name, cells in table.columns.items():
        if len(words_of(name)) > _LONGEST_TITLE:  # the first row of a file without a header
            yield f"{file.id}, line 1", name
        if rows.is_nested(name) or name in table.records:
            each = (text_in(json.loads(r or "[]")) for r in records_of(table, name))
        else:
            each = (text for text in texts_of(table, name) if is_text(cells))
        yield from ((rows.place(row), text) for row, text in enumerate(each) if text)
