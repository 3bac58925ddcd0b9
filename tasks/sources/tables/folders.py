"""Read a source's tables. Of several, each is remembered, and is read again only if it changes."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from tensorprep.errors import explained
from tensorprep.storage.backend.files import is_settled, stamp
from tensorprep.storage.backend.scratch import Pile
from tensorprep.storage.index.arrays import forget, recall, remember
from tensorprep.storage.index.database import Index
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.tables.formats.formats import read_table
from tensorprep.tasks.codecs.tables.formats.packed import packed, unpacked
from tensorprep.tasks.codecs.tables.formats.raw_table import RawTable
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.sources.base.remembered import request_of, status_now
from tensorprep.tasks.sources.base.spec import SourceSpec


def read_tables(files: list[File], source: SourceSpec, index: Index) -> list[RawTable]:
    if len(files) == 1:
        return [read_table(files[0], source)]
    # In one file: thousands of small tables would fill the memory, or use up the open files.
    pile, edges, abouts = Pile(), [0], []
    for about, content in _packed_tables(files, source, index):
        pile.add(content)
        edges.append(len(pile))
        abouts.append(about)
    whole, places = pile.array(), zip(abouts, pairwise(edges), strict=True)
    return [unpacked(about, whole[start:end]) for about, (start, end) in places]


def _packed_tables(
    files: list[File], source: SourceSpec, index: Index
) -> Iterator[tuple[dict[str, Any], Array]]:
    space, request = f"tables of {source.place!a}", request_of(source, "stamp")
    forget(index, space, {*index.names(space)} - {file.id for file in files})
    for file in files:
        with explained(f"read {file.path}"):
            seen = stamp(status_now(file))
            known, stored = recall(index, space, file.id)
            if known and known[0] == (seen, request) and (arrays := stored.arrays()):
                yield known[1], arrays["content"]
                continue
            settled = is_settled(seen)  # asked first: the file may change while it is being read
            about, content = packed(read_table(file, source))
            if settled and seen == stamp(status_now(file)):
                remember(index, space, file.id, ((seen, request), about), {"content": content})
        yield about, content
