"""Join examples into the batches that transformers' models and TRL's DPOTrainer take."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from tensorprep.storage.ragged import Ragged
from tensorprep.tasks.core.tokens import IGNORED, LABELS, PAIR, TOKENS
from tensorprep.tasks.loaders.ragged.shaping import Padded, Shaper

POSITIONS, SOUND, FEATURES = "position_ids", "input_values", "input_features"
PAIR_TOKENS = ("chosen_ids", "rejected_ids")  # DPOTrainer wants to find columns of these names
REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")


@dataclass(frozen=True)
class Collator:
    """Pads the examples of a batch at their ends, and masks that padding."""

    filler: int  # the token to pad with

    def __call__(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        columns = {name: [example[name] for example in examples] for name in examples[0]}
        if PAIR_TOKENS[0] in columns:
            return self._pairs(columns)
        batch: dict[str, Any] = {name: self._joined(name, rows) for name, rows in columns.items()}
        if POSITIONS in batch:  # rows stay apart only without a mask and a cache
            return batch | {"use_cache": False}
        for name in columns.keys() & {TOKENS, SOUND}:
            batch["attention_mask"] = _mask(columns[name])
        if len({len(row) for row in columns.get(FEATURES, ())}) > 1:  # time is their first axis
            batch["attention_mask"] = _mask(columns[FEATURES])
        return batch

    def _pairs(self, columns: dict[str, list[Tensor]]) -> dict[str, Tensor]:
        """Return all chosen rows, and below them all rejected ones."""
        tokens = [row for name in PAIR_TOKENS for row in columns[name]]
        labels = self._joined(LABELS, [row for side in PAIR for row in columns[side + LABELS]])
        return {
            TOKENS: self._joined(TOKENS, tokens),
            "attention_mask": _mask(tokens),
            "completion_mask": (labels != IGNORED).long(),
        } | {name: torch.stack(columns[name]) for name in REFERENCE if name in columns}

    def _joined(self, name: str, rows: list[Any]) -> Any:
        if not torch.is_tensor(rows[0]) or all(row.shape == rows[0].shape for row in rows):
            return default_collate(rows)
        padded = Shaper(pad={TOKENS: self.filler, LABELS: IGNORED}.get(name, 0))(Ragged.of(rows))
        assert isinstance(padded, Padded)
        return padded.values


def _mask(rows: list[Tensor]) -> Tensor:
    lengths = torch.tensor([*map(len, rows)])
    return (torch.arange(int(lengths.max())) < lengths[:, None]).long()
