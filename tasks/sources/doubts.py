"""Stop where a source can be read in two ways, and give the lines to paste for each."""

import json
from typing import Any

from tensorprep.errors import UsageError
from tensorprep.tasks.sources.base.remarks import Doubt
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec

# The reading for whatever only looks like splits.
DRAWN = {"That means no splits: draw them, from all rows.": {"resplit": True}}


class UnclearError(UsageError):
    """A reader cannot go on without the answer. One that can adds to its scan's `doubts`."""

    def __init__(self, doubt: Doubt) -> None:
        super().__init__(doubt)
        self.doubt = doubt

    def __str__(self) -> str:
        return question(self.doubt, {})


def require_one_reading(scan: Scan, source: SourceSpec) -> None:
    """Raise for the scan's first open doubt."""
    if source.resplit and scan.splits is not None:
        raise UsageError(
            f"{source.place} has its own splits, from {scan.splits_from or 'its files'}. "
            "Remove `resplit`, which is for names that only look like splits."
        )
    are_splits_settled = source.resplit or scan.splits is not None
    for evidence, readings in scan.doubts:
        if not (are_splits_settled and DRAWN.keys() <= readings.keys()):
            raise UnclearError((evidence, readings))


def question(doubt: Doubt, given: dict[str, Any]) -> str:
    """The message for a doubt. Its lines keep what the `given` settings list already."""
    evidence, readings = doubt
    request = "Put one of these" if len(readings) > 1 else "Or put this"
    lines = [f"{evidence} {request} under `source:` in the pipeline, beside its `path:`."]
    for meaning, settings in readings.items():
        lines.append(f"  # {meaning}")
        for name, value in settings.items():
            if isinstance(value, list):
                value = [*given.get(name, ()), *value]
            elif isinstance(value, dict):
                value = given.get(name, {}) | value
            lines.append(f"  {name}: {json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines)
