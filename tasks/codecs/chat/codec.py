"""The codec of conversations, which are records of messages."""

from typing import Any

from tensorprep.errors import Reject, UsageError
from tensorprep.tasks.codecs.chat.layouts import conversation_in
from tensorprep.tasks.codecs.records import RecordCodec, as_json
from tensorprep.tasks.core.codec import require_batch
from tensorprep.tasks.core.samples import Samples


class ChatCodec(RecordCodec):
    """Its samples are the JSON of conversations, in the form that `layouts` gives them."""

    name, description = "chat", "conversations"
    model_step = "chat"

    def as_samples(self, given: Any, categories: dict[str, list[str]]) -> Samples:
        require_batch(given)
        try:
            return [as_json(conversation_in(record), "A sample") for record in given]
        except Reject as fault:
            raise UsageError(
                f"A sample is no conversation: {fault}. Give a list of messages for each."
            ) from None
