"""Read a source's tables. Of several, each is remembered, and is read again only if it changes."""

import os
from functools import partial
from itertools import pairwise

from tensorprep.storage.backend.scratch import Pile
from tensorprep.tasks.codecs.tables.formats.formats import read_table
from tensorprep.tasks.codecs.tables.formats.packed import packed, unpacked
from tensorprep.tasks.codecs.tables.formats.raw_table import RawTable
from tensorprep.tasks.core.files.listing import File
from tensorprep.tasks.core.files.walk import text_of
from tensorprep.tasks.sources.base.cache import Bulk, PartCache
from tensorprep.tasks.sources.columns.spec import TableSpec


def read_tables(files: list[File], source: TableSpec, cache: PartCache) -> list[RawTable]:
    if len(files) == 1 and not source.url:
        return [read_table(files[0], source)]
    # In one file: thousands of small tables would fill the memory, or use up the open files.
    pile, edges, abouts = Pile(), [0], []
    for about, arrays in cache.read_bulk(partial(_packed_table, source), files):
        pile.add(arrays["content"])
        edges.append(len(pile))
        abouts.append(about)
    whole, places = pile.array(), zip(abouts, pairwise(edges), strict=True)
    return [unpacked(about, whole[start:end]) for about, (start, end) in places]


def _packed_table(source: TableSpec, path: str) -> Bulk:
    name = path.removeprefix(source.place).lstrip("/") or os.path.basename(path)
    about, content = packed(read_table(File(text_of(name), path, None), source))
    return about, {"content": content}
