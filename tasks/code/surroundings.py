"""What code may read of its process: environment variables and the command line."""

import os
import re
import sys

_READS_ARGUMENTS = {"argv", "parse_args", "parse_known_args"}
_READS_VARIABLES = {"environ", "getenv", "expandvars"}
SURROUNDINGS = _READS_ARGUMENTS | _READS_VARIABLES


def environment(words: list[str]) -> dict[str, str]:
    """Those that the code's words name: whole, as $NAME, or by a start such as APP_."""
    found = {}
    if _READS_VARIABLES.intersection(words):
        named = {*words, *(name for word in words for name in re.findall(r"\$\{?(\w+)", word))}
        starts = tuple(word for word in words if word.endswith("_") and word.isupper())
        found = {n: ascii(v) for n, v in os.environ.items() if n in named or n.startswith(starts)}
    if _READS_ARGUMENTS.intersection(words):
        found["the command line"] = ascii(sys.argv[1:])
    return found
