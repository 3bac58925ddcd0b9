"""Text models, through sentence-transformers."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tensorprep.errors import missing_extra

try:
    from sentence_transformers import SentenceTransformer
    from transformers import PreTrainedModel
except ImportError:
    raise missing_extra("Embedding text", "sentence-transformers", "text") from None

from tensorprep.tasks.models.files import parts, read_json
from tensorprep.tasks.models.hf.base import load_whole, quietly
from tensorprep.tasks.models.pieces import Window


class TextModel(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        with quietly():
            self.model = SentenceTransformer(str(folder), device="cpu", trust_remote_code=False)
        self.max_tokens = self.model.max_seq_length or 0

    def forward(self, texts: list[str], **role: Any) -> Tensor:
        """Embed some texts. `role` may have a `prompt` and a `task`."""
        embeddings: Tensor = self.model.encode(
            texts, batch_size=len(texts), convert_to_tensor=True, show_progress_bar=False, **role
        )
        return embeddings

    def require_whole(self, folder: Path) -> None:
        """Raise an error if an encoder lacks weights. sentence-transformers does not say."""
        encoders = [m for m in self.modules() if isinstance(m, PreTrainedModel)]
        classes = {encoder.config.model_type: type(encoder) for encoder in reversed(encoders)}
        for part in parts(folder):
            if loader := classes.get(read_json(part / "config.json").get("model_type")):
                load_whole(part, loader)

    def window(self, prompt: str | None = None, task: str | None = None) -> Window | None:
        """Return how many tokens the model reads at once, or None if it reads any length."""
        first = self.model[0]
        while routes := getattr(first, "sub_modules", None):
            first = routes[task if task in routes else first.default_route][0]
        settings = (getattr(first, "processing_kwargs", None) or {}).get("text") or {}
        limit = settings.get("max_length") or getattr(first, "max_seq_length", None)
        if limit in (None, math.inf) or not callable(tokenizer := first.tokenizer):
            return None
        if prompt is None:
            prompt = self.model.prompts.get(self.model.default_prompt_name or "", "")

        def bare(texts: list[str]) -> list[int]:
            options = {"add_special_tokens": False, "truncation": False, "verbose": False}
            return [*map(len, tokenizer([prompt + text for text in texts], **options)["input_ids"])]

        # What the model adds to any text, such as special tokens or a chat template.
        probe = first.preprocess(["a"], prompt=prompt)
        whole = (
            probe["attention_mask"].sum()
            if "attention_mask" in probe
            else probe["input_ids"].numel()
        )
        added = max(int(whole) - bare(["a"])[0], tokenizer.num_special_tokens_to_add())
        return Window(limit, lambda texts: [count + added for count in bare(texts)])
