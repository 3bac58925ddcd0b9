"""Lengths of time as people type them."""

import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
PATTERN = r"^(\d{1,7}|(\d{1,5}[smhdw]){1,5})$"


def seconds_in(text: str) -> int | None:
    """Of 90, 15m or 1h30m; None for anything else."""
    if not re.fullmatch(PATTERN, text):
        return None
    parts = re.findall(r"(\d+)(\D?)", text)
    return sum(int(number) * _SECONDS[unit or "s"] for number, unit in parts)
