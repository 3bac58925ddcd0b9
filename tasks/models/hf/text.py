"""Text models, through sentence-transformers."""

from pathlib import Path

from torch import Tensor, nn

from tensorprep.errors import missing_extra

try:
    from sentence_transformers import SentenceTransformer
    from transformers import PreTrainedModel
except ImportError:
    raise missing_extra("Embedding text", "sentence-transformers", "text") from None

from tensorprep.tasks.models.files import parts, read_json
from tensorprep.tasks.models.hf.base import load_whole, quietly


class TextModel(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        with quietly():
            self.model = SentenceTransformer(str(folder), device="cpu", trust_remote_code=False)
        self.max_tokens = self.model.max_seq_length or 0

    def forward(self, texts: list[str]) -> Tensor:
        embeddings: Tensor = self.model.encode(
            texts, batch_size=len(texts), convert_to_tensor=True, show_progress_bar=False
        )
        return embeddings

    def require_whole(self, folder: Path) -> None:
        """sentence-transformers does not say which weights its encoders lacked, so ask again."""
        encoders = [m for m in self.modules() if isinstance(m, PreTrainedModel)]
        classes = {encoder.config.model_type: type(encoder) for encoder in reversed(encoders)}
        for part in parts(folder):
            if loader := classes.get(read_json(part / "config.json").get("model_type")):
                load_whole(part, loader)

    def count_cut(self, texts: list[str]) -> int:
        """How many of the texts are longer than the model reads."""
        limit = self.max_tokens
        long = [text for text in texts if len(text.encode()) + 8 > limit]  # a token has a byte
        if not long or not callable(tokenizer := self.model.tokenizer):
            return 0
        tokens = tokenizer(long, truncation=True, max_length=limit + 1)["input_ids"]
        return sum(len(ids) > limit for ids in tokens)
