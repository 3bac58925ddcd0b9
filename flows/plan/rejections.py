"""Remember which rows a step has rejected, so that no later run tries them again."""

from collections.abc import Mapping
from typing import TypeAlias

from tensorprep.storage.index.database import Index

Rejected: TypeAlias = Mapping[str, dict[bytes, str]]  # each reason, by step key and row key

# Raise the number whenever `load` learns to read what it used to reject.
_SPACE = "rejected 2"


def rejections(index: Index, step_key: str, recent: Rejected) -> dict[bytes, str]:
    """With the `recent` ones, which the index may have had no room for."""
    return (index.get(_SPACE, step_key) or {}) | recent.get(step_key, {})


def remember_rejections(index: Index, recent: Rejected) -> None:
    index.put(_SPACE, {step_key: rejections(index, step_key, recent) for step_key in recent})
