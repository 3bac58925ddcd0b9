"""The names of datasets, tags and runs, each of which becomes one file name in the store."""

import re
import secrets
import unicodedata
from datetime import UTC, datetime

from tensorprep.errors import UsageError
from tensorprep.storage.format.version import ID_LENGTH

LATEST, PREVIEW = "latest", "preview"
MAX_NAME_BYTES = 120
VERSION_ID = re.compile(f"[0-9a-f]{{{ID_LENGTH}}}")
RUN_ID = re.compile(r"\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{6}")
ATTACHMENT = re.compile(r"[0-9a-f]{32}\.(json|npy|parquet)")
_RUN_TIME = "%Y%m%dT%H%M%S.%fZ"
UNSAFE_IN_NAMES = re.compile(r"^[.\s-]|[/\\@:\x00-\x1f\x7f\ud800-\udfff]")


def is_safe_name(name: str) -> bool:
    return not UNSAFE_IN_NAMES.search(name) and 0 < len(name.encode()) <= MAX_NAME_BYTES


def checked_name(name: str, of: str) -> str:
    """Return the name of a dataset or a tag in NFC, or refuse it if it is no safe file name."""
    name = unicodedata.normalize("NFC", name)
    if not is_safe_name(name):
        raise UsageError(
            f"{name[:MAX_NAME_BYTES]!r} cannot name a {of}. Choose a name of 1 to "
            f"{MAX_NAME_BYTES} bytes without / \\ @ or : that does not start with a dot or a dash."
        )
    return name


def new_run_id() -> str:
    return f"{datetime.now(UTC):{_RUN_TIME}}-{secrets.token_hex(3)}"


def run_time(run_id: str) -> datetime:
    return datetime.strptime(run_id.partition("-")[0], _RUN_TIME).replace(tzinfo=UTC)


def require_free_tag(tag: str) -> None:
    if tag.casefold() == LATEST or VERSION_ID.fullmatch(tag):
        raise UsageError(f"'{tag}' already means a version. Choose another tag, such as v1.")
