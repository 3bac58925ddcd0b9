"""The versions of installed libraries."""

import re
from importlib import metadata


def installed_version(name: str) -> str:
    """Return what `metadata.version` does, without parsing the library's whole description.

    Every run asks for over a dozen, even one with nothing to do.
    """
    found = metadata.distribution(name)
    line = re.search(r"(?m)^Version: (.+)", found.read_text("METADATA") or "")
    return line[1] if line else found.version
