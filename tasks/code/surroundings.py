"""What code may read of its process: environment variables and the command line."""

import os
import re
import sys

_READS_ARGUMENTS = {"argv", "parse_args", "parse_known_args"}
_READS_VARIABLES = {"environ", "getenv", "expandvars"}
_PLACEHOLDER = re.compile(r"\{\w*\}|%[sd]")
SURROUNDINGS = _READS_ARGUMENTS | _READS_VARIABLES


def environment(words: list[str]) -> dict[str, str]:
    """Those that the code's words name: whole, in pieces, as $NAME, or by a start such as APP_."""
    found = {}
    if _READS_VARIABLES.intersection(words):
        pieces = {piece for word in words for piece in _PLACEHOLDER.split(word)}
        pieces |= {name for word in words for name in re.findall(r"\$\{?(\w+)", word)}
        if "upper" in words:
            pieces |= {piece.upper() for piece in pieces}
        starts = tuple(word for word in words if word.endswith("_") and word.isupper())
        found = {
            n: ascii(v)
            for n, v in os.environ.items()
            if n.startswith(starts) or _is_spelled(n, pieces)
        }
    if _READS_ARGUMENTS.intersection(words):
        found["the command line"] = ascii(sys.argv[1:])
    return found


def _is_spelled(name: str, pieces: set[str]) -> bool:
    """Whether pieces and digits add up to it. The shell's `_` differs with each launcher."""
    ends = {0}
    for end in range(1, len(name) + 1):
        if any(name[start:end] in pieces or name[start:end].isdecimal() for start in ends):
            ends.add(end)
    return len(name) in ends and name != "_"
