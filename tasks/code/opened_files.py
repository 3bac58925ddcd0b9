"""Notice which files the user's code opens, lists or looks for through Python."""

import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from itertools import dropwhile, takewhile
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, TypeAlias

from tensorprep.storage.backend.files import Stamp, stamp
from tensorprep.storage.index.traces import Trace
from tensorprep.tasks.core.runtime.imports import is_library_file
from tensorprep.tasks.core.runtime.numerics import own_turn

Use: TypeAlias = Literal["file", "folder", "exists"]

_EVENTS: dict[str, Use] = {"open": "file", "os.listdir": "folder", "os.scandir": "folder"}
_WRITES = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# What these modules open is code, or a cache of their own.
_HOUSEKEEPERS = (
    "importlib._bootstrap", "importlib.metadata", "zipimport.", "traceback.", "warnings.",
    "inspect.", "bdb.", "pdb.", "logging.", "tempfile.", "filelock.", "huggingface_hub.",
    "torch._dynamo.", "torch._inductor.", "numba.", "triton.",
)  # fmt: skip
# Libraries look for these through Python, and then read them where Python cannot see it.
_WEIGHTS = (".safetensors", ".onnx", ".gguf", ".pt", ".pth")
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
    state: str | None = None  # a hash of what it held then, if that was taken


@dataclass(eq=False)
class Activity:
    """What the code did to files during one call."""

    openings: list[Opening] = field(default_factory=list)
    written: set[str] = field(default_factory=set)  # absolute paths
    held: Trace = field(default_factory=dict)  # what the step's object read when it was made
    other_threads: set[int | None] | None = None  # if it hears the threads that start meanwhile
    state_of: Callable[[Opening], str | None] | None = (
        None  # if files are hashed as they are opened
    )


_own: ContextVar[Activity | None] = ContextVar("activity", default=None)
_under_way: list[Activity] = []
_lock = threading.Lock()
_stat = _stat_before = os.stat


@contextmanager
def file_activity() -> Iterator[Activity]:
    """Record what this thread does to files, and any thread that starts meanwhile."""
    with own_turn():
        others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        with recorded(Activity(other_threads=others)) as activity:
            yield activity


@contextmanager
def recorded(activity: Activity) -> Iterator[Activity]:
    """Record what this thread or asyncio task does to files."""
    global _stat_before
    _install_hook()
    token = _own.set(activity)
    with _lock:
        if not _under_way:
            _stat_before, os.stat = os.stat, _noting_stat
        _under_way.append(activity)
    try:
        yield activity
    finally:
        _own.reset(token)
        with _lock:
            _under_way.remove(activity)
            if not _under_way:
                os.stat = _stat_before


def current_activity() -> Activity:
    """Return the activity that is being recorded here, or else one that nobody reads."""
    return _own.get() or Activity()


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
    if _under_way and event == "os.rename":
        _note(arguments[1], None)
    elif _under_way and event in _EVENTS:
        is_written = event == "open" and arguments[2] & _WRITES
        _note(arguments[0], None if is_written else _EVENTS[event])


def _noting_stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> Any:
    """Stand in for `os.stat`, which `os.path.exists` calls and which raises no audit event."""
    if _under_way and dir_fd is None:
        _note(path, "exists")
    return _stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)


def _note(given: Any, use: Use | None) -> None:
    """Record the use of a path, if it is the step that uses it. A `use` of None means writing."""
    is_path = given is None or isinstance(given, str | bytes | os.PathLike)
    if not is_path or (frames := _calls_by_the_step(sys._getframe(2))) is None:
        return
    if not (activity := _of_this_context() or _starter_of_this_thread(frames)):
        return
    path = os.fsdecode("." if given is None else given)
    if use == "exists" and path.endswith(_WEIGHTS) and os.path.isfile(path):
        use = "file"
    if use is None:
        activity.written.add(os.path.abspath(path))
    elif _is_data(path, use, frames):
        if use == "exists" and _reads_status(frames) and os.path.isfile(path):
            use = "file"
        owner = next((f.f_code for f in frames if not is_library_file(f.f_code.co_filename)), None)
        site = tuple((frame.f_code, frame.f_lineno) for frame in frames)
        opening = Opening(path, use, stamp_at(path), owner, site)
        if activity.state_of:
            opening = opening._replace(state=activity.state_of(opening))
        activity.openings.append(opening)


def _of_this_context() -> Activity | None:
    """Return the context's activity, unless it was copied to an older thread, as to fsspec's."""
    activity = _own.get()
    return (
        None if activity and threading.get_ident() in (activity.other_threads or ()) else activity
    )


def _starter_of_this_thread(frames: list[FrameType]) -> Activity | None:
    """Return the activity that a helper thread works for. Code that has any runs alone."""
    for activity in _under_way[::-1]:
        older = activity.other_threads
        if older is not None and (threading.get_ident() not in older or _is_pool_worker(frames)):
            return activity
    return None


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
