"""Files of any format as a field, for a step of the user's to read."""

import os
from collections.abc import Mapping
from typing import Any, cast

from tensorprep.errors import UsageError, explained
from tensorprep.tasks.core.codec import Codec, require_batch
from tensorprep.tasks.core.files.opening import read_file
from tensorprep.tasks.core.form import BYTES, Form
from tensorprep.tasks.core.samples import Samples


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


def content_of(file: Any) -> bytes:
    """Return a file's content, given that, its path, or either in a dict as the Hub has them."""
    if isinstance(file, Mapping):
        file = file.get("bytes") or file.get("path")
    if isinstance(file, bytes):
        return file
    if not isinstance(file, str | os.PathLike):
        raise UsageError(f"A file is given by its path or its bytes, not a {type(file).__name__}.")
    with explained(f"read {file}"):
        return read_file(file)
