"""A version's metadata lies in Parquet files, which are attached to its runs and shared by them."""

from collections.abc import Iterator

from tensorprep.errors import DamageError
from tensorprep.storage.backend import scratch
from tensorprep.storage.format.cuts import cut, marks_of
from tensorprep.storage.format.records import RunRecord
from tensorprep.storage.keys import Keys, Positions
from tensorprep.storage.meta.table import Arrow, Meta
from tensorprep.storage.store import Store

META = "meta."  # and a number, in a record's `attached`


def as_files(meta: Meta, rows: Positions, keys: Keys) -> Iterator[bytes]:
    """Yield the metadata of some rows in pages that end where their `keys` say."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    row_bytes = 2 ** (len(meta.content) // max(len(meta.table), 1)).bit_length()
    size = min(scratch.page_rows(), scratch.block_bytes() * 4 // row_bytes + 1)
    for page in cut(marks_of(keys), size):
        table = meta.at(rows[page]).combine_chunks()
        pq.write_table(table, file := pa.BufferOutputStream(), compression="zstd")
        yield file.getvalue().to_pybytes()


def stored_files(store: Store, name: str, run: RunRecord) -> list[bytes]:
    """Return the files of a run's metadata, in order."""

    def of(run: RunRecord) -> list[bytes]:
        pages = (what for what in run.attached if what.startswith(META))
        return [store.attached(name, run, what) or b"" for what in pages]

    try:
        return of(run)
    except DamageError:  # gc keeps only the first and the last record of a version
        return of(store.find_run(name, run.version))


def read_files(files: list[bytes], names: list[str] | None = None) -> Arrow:
    """Return the named columns of some files, or else all."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = (pq.ParquetFile(pa.BufferReader(file)).read(names) for file in files)
    return pa.concat_tables(table.select(names or table.column_names) for table in tables)
