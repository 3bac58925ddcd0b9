"""Name the file, whichever library finds that its content is broken."""

import gzip
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from tensorprep.errors import UsageError


@contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        struct.error,
        zlib.error,
        zipfile.BadZipFile,
        gzip.BadGzipFile,
    ) as error:
        raise UsageError(f"Cannot read {path}: {error}. Save or download it again.") from error
