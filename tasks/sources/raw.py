"""Files of any format as a field, for a step of the user's to read."""

import os
from collections.abc import Mapping
from typing import Any, cast

from tensorprep.errors import UsageError, explained
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.keys import as_keys
from tensorprep.tasks.form import BYTES, Form
from tensorprep.tasks.sources.archives.opening import file_key, read_file
from tensorprep.tasks.sources.base.codec import Codec, require_batch
from tensorprep.tasks.sources.base.scan import Samples, Scan, mean_size
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.images.reader import FileBytes
from tensorprep.tasks.sources.paths.files import File


class BytesCodec(Codec):
    name = description = "bytes"
    default_steps = ("load",)
    is_slow = True

    @property
    def form(self) -> Form:
        return Form(BYTES, [])

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        return [*map(content_of, given)]

    def decode(self, samples: Samples) -> list[bytes]:
        return cast(list[bytes], samples)


def read_bytes(files: list[File], source: SourceSpec, index: Index) -> Scan:
    with (
        explained(f"read {source.path}"),
        FileMemo(index, "file hashes", source.memo_name, file_key) as memo,
    ):
        keys = as_keys(memo(file.path, file.status) for file in files)
    ids, read = [file.id for file in files], FileBytes([file.path for file in files])
    return Scan(BytesCodec.name, ids, keys, read, typical_bytes=mean_size(files))


def content_of(file: Any) -> bytes:
    """From its bytes, its path, or either in a dict as Hugging Face has them."""
    if isinstance(file, Mapping):
        file = file.get("bytes") or file.get("path")
    if isinstance(file, bytes):
        return file
    if not isinstance(file, str | os.PathLike):
        raise UsageError(f"A file is given by its path or its bytes, not a {type(file).__name__}.")
    with explained(f"read {file}"):
        return read_file(file)
