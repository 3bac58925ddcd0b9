"""Take the values that code captures apart, without pickling them: pickles vary."""

import asyncio
import copyreg
import enum
import gc
import inspect
import random
import threading
from collections.abc import Iterator
from functools import _lru_cache_wrapper, cached_property
from types import BuiltinFunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch
from aiolimiter import AsyncLimiter
from torch import Tensor, nn

from tensorprep.storage.keys import content_key, digest
from tensorprep.storage.tensors import compact, dtype_name, to_array

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_KNOWN_BY_TEXT = (
    complex, range, type(...), torch.dtype, torch.device, torch.layout, torch.memory_format,
    np.dtype, np.ufunc,
)  # fmt: skip
_WITHOUT_EFFECT = (
    type(threading.Lock()), type(threading.RLock()), asyncio.Lock, asyncio.Semaphore,
    asyncio.AbstractEventLoop, AsyncLimiter,
)  # fmt: skip


class UnhashableError(Exception):
    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.path: list[str] = []  # the names that lead to the value


def leaf(value: Any) -> Any:
    """Return a JSON description of a value that holds no others, or None for any other value."""
    if isinstance(value, Tensor):
        try:
            plain = compact(value.dequantize() if value.is_quantized else value.to_dense())
            return [type(value).__name__, digest(dtype_name(plain), to_array(plain))]
        except (RuntimeError, TypeError, ValueError) as error:
            raise UnhashableError(f"it reaches a tensor that cannot be read ({error})") from None
    if isinstance(value, np.ndarray | np.generic) and _is_plain_array(value):
        return ["array", digest([str(value.dtype), value.shape], np.asarray(value))]
    if isinstance(value, bytes | bytearray):
        return ["bytes", content_key(bytes(value)).hex()]
    if isinstance(value, _KNOWN_BY_TEXT):
        return ["text", repr(value)]
    if isinstance(value, _WITHOUT_EFFECT):
        return ["lock"]
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | None):
        return ["built-in", value.__module__, value.__qualname__]
    if inspect.isgetsetdescriptor(value) or inspect.ismemberdescriptor(value):
        return ["slot", value.__name__]
    return None


def parts(value: Any, *, is_users: bool) -> Any:
    """Return what an object is made of, apart from its class."""
    if isinstance(value, _GENERATORS):
        raise UnhashableError(
            "it reaches a random generator, whose draws depend on the rows before. "
            "Take a `seeds` argument, and make a generator from each row's seed"
        )
    if isinstance(value, enum.Enum):
        return [value.name, value.value]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, cached_property):
        return value.func
    if isinstance(value, MappingProxyType):
        return dict(value)
    if isinstance(value, _lru_cache_wrapper):
        return [value.__wrapped__, _remembered(value)]
    if isinstance(value, nn.Module):
        return _network(value)
    reduced = _reduced(value)
    if isinstance(reduced, str):  # it stands for itself
        return [reduced, getattr(value, "__wrapped__", None)]
    # A class of the user's may leave out of its pickle what it still depends on.
    return [*reduced, getattr(value, "__dict__", None) if is_users else None]


def _is_plain_array(value: Any) -> bool:
    return not value.dtype.hasobject and not hasattr(value, "mask")


def _network(module: nn.Module) -> dict[str, Any]:
    """Return a module's attributes, without its mode and without the ids of its hooks.

    Those ids count up through the process, and a step always runs in eval mode.
    """
    return {
        name: list(item.values()) if "_hooks" in name and isinstance(item, dict) else item
        for name, item in sorted(vars(module).items())
        if name not in ("training", "_compiled_call_impl")
    }


def _remembered(cached: Any) -> list[Any]:
    """Return the entries of an `lru_cache`, which only the garbage collector can list.

    They count because the function goes on returning them, whatever has changed since.
    """
    held = [part for part in gc.get_referents(cached) if part is not vars(cached)]
    held = [item for part in held for item in (part.items() if type(part) is dict else [(part,)])]
    return [
        part
        for item in held
        for part in item
        if not isinstance(part, type) and type(part).__name__ not in ("object", "_lru_list_elem")
    ]


def _reduced(value: Any) -> Any:
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # each class refuses in its own way
        raise UnhashableError(f"it reaches a {type(value).__name__}") from None
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
