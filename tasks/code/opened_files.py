"""Notice which files the user's code opens, lists or looks for through Python."""

import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import dropwhile, takewhile
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, TypeAlias

from tensorprep.storage.backend.files import Stamp, stamp
from tensorprep.tasks.core.runtime.imports import is_library_file
from tensorprep.tasks.core.runtime.numerics import generator_lock

Use: TypeAlias = Literal["file", "folder", "exists"]

_EVENTS: dict[str, Use] = {"open": "file", "os.listdir": "folder", "os.scandir": "folder"}
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# What these modules open is code, or a cache of their own.
_HOUSEKEEPERS = (
    "importlib._bootstrap", "importlib.metadata", "zipimport.", "traceback.", "warnings.",
    "inspect.", "bdb.", "pdb.", "logging.", "tempfile.", "filelock.", "huggingface_hub.",
    "torch._dynamo.", "torch._inductor.", "numba.", "triton.",
)  # fmt: skip
_KERNEL = ("/proc/", "/sys/")
# Where libraries keep their settings, credentials and downloads.
_KEPT_BY_LIBRARIES = (
    "/etc/", "/usr/share/", "/usr/lib/", "/run/secrets/", "~/.config/", "~/.netrc", "~/.aws/",
    "~/.ssh/", "~/.prefect/", "~/.cache/huggingface/", "~/.cache/torch/", "~/.cache/matplotlib/",
    "$XDG_CACHE_HOME/huggingface/", "$XDG_CACHE_HOME/torch/", "$HF_HOME/", "$HF_HUB_CACHE/",
    "$TORCH_HOME/",
)  # fmt: skip


class Opening(NamedTuple):
    """One file that was opened for reading or looked for, or one folder that was listed."""

    path: str  # as the code gave it
    use: Use
    seen: Stamp | None  # None if there was no such file
    owner: CodeType | None  # the innermost function of the user's
    site: tuple[tuple[CodeType, int], ...]  # each call that led there


@dataclass
class Activity:
    """What the code did to files during one call."""

    openings: list[Opening] = field(default_factory=list)
    written: set[str] = field(default_factory=set)  # absolute paths
    other_threads: set[int | None] = field(default_factory=set)


_current: Activity | None = None
_stat = os.stat


@contextmanager
def file_activity() -> Iterator[Activity]:
    """Record what this thread does to files, and any thread that starts meanwhile."""
    global _current
    _install_hook()
    with generator_lock:  # the user's steps take turns anyway
        others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        outer, _current = _current, Activity(other_threads=others)
        before, os.stat = os.stat, _noting_stat
        try:
            yield _current
        finally:
            _current, os.stat = outer, before


def stamp_at(path: str) -> Stamp | None:
    with suppress(OSError, ValueError):
        return stamp(_stat(path))
    return None


@cache
def _install_hook() -> None:
    sys.addaudithook(_audit)  # it cannot be removed again
    for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        functions.add(_noting_stat)  # shutil asks


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _current and event == "os.rename":
        _note(_current, arguments[1], None)
    elif _current and event in _EVENTS:
        is_written = event == "open" and arguments[2] & _WRITES
        _note(_current, arguments[0], None if is_written else _EVENTS[event])


def _noting_stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> Any:
    """Stand in for `os.stat`, which `os.path.exists` calls and which raises no audit event."""
    if _current and dir_fd is None:
        _note(_current, path, "exists")
    return _stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)


def _note(activity: Activity, given: Any, use: Use | None) -> None:
    """Record the use of a path, if it is the step that uses it. A `use` of None means writing."""
    is_path = given is None or isinstance(given, str | bytes | os.PathLike)
    if not is_path or (frames := _calls_by_the_step(sys._getframe(2))) is None:
        return
    if threading.get_ident() in activity.other_threads and not _is_pool_worker(frames):
        return
    path = os.fsdecode("." if given is None else given)
    if use is None:
        activity.written.add(os.path.abspath(path))
    elif _is_data(path, use, frames):
        if use == "exists" and _reads_status(frames) and os.path.isfile(path):
            use = "file"
        owner = next((f.f_code for f in frames if not is_library_file(f.f_code.co_filename)), None)
        site = tuple((frame.f_code, frame.f_lineno) for frame in frames)
        activity.openings.append(Opening(path, use, stamp_at(path), owner, site))


def _calls_by_the_step(frame: FrameType | None) -> list[FrameType] | None:
    """Return the frames inside tensorprep's call of the step, or None outside such a call."""
    frames: list[FrameType] = []
    while frame:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith("tensorprep.tasks.steps."):
            return frames or None
        if module.startswith("tensorprep.storage.tensor_files."):  # tp.load
            frames.clear()
        elif module.startswith(("tensorprep.", "prefect.", "distributed.", *_HOUSEKEEPERS)):
            return None
        else:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _is_pool_worker(frames: list[FrameType]) -> bool:
    """Whether an older thread serves a pool, which a step may keep from one call to the next."""
    pools = ("concurrent.futures.thread", "multiprocessing.pool")
    return any(frame.f_globals.get("__name__") in pools for frame in frames)


def _reads_status(frames: list[FrameType]) -> bool:
    """Whether the step has asked for a file's size or the like, and not only whether it exists."""
    helpers = [*takewhile(_is_path_helper, frames)]
    return not helpers or helpers[-1].f_code.co_name in ("stat", "getsize")


def _is_path_helper(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(("pathlib", "genericpath")))


def _is_data(path: str, use: Use, frames: list[FrameType]) -> bool:
    """Whether a path is the step's data, and not a device or a file that belongs to a library."""
    whole = os.path.abspath(path)
    if whole.startswith(_KERNEL) or is_library_file(whole):
        return False
    with suppress(OSError, ValueError):
        if use == "file" and not stat.S_ISREG(_stat(path).st_mode):
            return False
    caller = next(dropwhile(_is_path_helper, frames), None)
    if caller and not is_library_file(caller.f_code.co_filename):
        return True
    kept = (os.path.expanduser(os.path.expandvars(place)) for place in _KEPT_BY_LIBRARIES)
    return use != "exists" and not whole.startswith(tuple(kept))  # libraries look in many places
