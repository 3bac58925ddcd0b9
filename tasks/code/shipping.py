"""Send the user's code to a worker by value, since the worker need not have its files."""

import functools
import io
import pickle
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # The wrapper of lru_cache would go by its name.
        if isinstance(value, functools._lru_cache_wrapper):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def pack(content: object, by_value: Iterable[str], imported: dict[str, ModuleType]) -> bytes:
    with ExitStack() as stack:
        for name in (
            set(by_value) & sys.modules.keys() - cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(module := sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(file := io.BytesIO()).dump((content, imported))
    return file.getvalue()


@functools.lru_cache(4)  # so that a model stays loaded from one task to the next
def unpack(packed: bytes, _files_digest: str) -> tuple[Any, dict[str, ModuleType]]:
    content, imported = pickle.loads(packed)
    return content, imported


def _cached(function: Any, settings: dict[str, Any]) -> Any:
    return functools.lru_cache(**settings)(function)
