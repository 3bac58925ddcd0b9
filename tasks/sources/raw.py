"""Files of any format as a field, for a step of the user's to read."""

from pathlib import Path
from typing import Any, cast

from tensorprep.errors import explained
from tensorprep.storage.index.database import Index
from tensorprep.storage.index.memo import FileMemo
from tensorprep.storage.keys import as_keys
from tensorprep.tasks.form import BYTES, Form
from tensorprep.tasks.sources.archives.opening import (
    file_key,
)
from tensorprep.tasks.sources.base.codec import Codec, require_batch
from tensorprep.tasks.sources.base.scan import Samples, Scan, mean_size
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.walk import File
from tensorprep.tasks.sources.images.reader import FileBytes


class BytesCodec(Codec):
    name = description = "bytes"
    default_steps = ("load",)
    is_slow = True

    @property
    def form(self) -> Form:
        return Form(BYTES, [])

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        return [file if isinstance(file, bytes) else _content(file) for file in given]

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


def _content(path: Any) -> bytes:
    with explained(f"read {path}"):
        return Path(path).read_bytes()
