"""Texts as a field."""

from typing import Any, cast

from tensorprep.tasks.core.codec import Codec, require_batch
from tensorprep.tasks.core.files.text import clean_text, encodable
from tensorprep.tasks.core.form import TEXT, Form
from tensorprep.tasks.core.samples import Samples


class TextCodec(Codec):
    name = "text"
    description = "texts"
    default_steps = ("load", "embed")

    @property
    def form(self) -> Form:
        return Form(TEXT, [])

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        return [*map(clean_text if self.is_from_old_release else encodable, given)]

    def decode(self, samples: Samples) -> list[str]:
        return cast(list[str], samples)
