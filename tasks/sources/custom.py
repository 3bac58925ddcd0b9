"""Kinds of source that users add."""

from collections.abc import Callable
from typing import Any, TypeVar

from tensorprep.errors import TensorprepError
from tensorprep.tasks.sources.base.scan import Scan
from tensorprep.tasks.sources.base.spec import SourceSpec

Reader = TypeVar("Reader", bound=Callable[..., Any])

registered: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {}


def source(name: str, *suffixes: str) -> Callable[[Reader], Reader]:
    """Register `reader(path, **options)` as the source `type: name`, and for some suffixes.

    It returns anything that `tp.run` takes from memory, such as a Dataset or a pair of arrays.
    Rows are keyed by what it returns, so its code can change freely.
    """

    def register(reader: Reader) -> Reader:
        registered[name] = reader, tuple(suffix.lower() for suffix in suffixes)
        return reader

    return register


def suffixes() -> dict[str, tuple[str, ...]]:
    return {name: own for name, (_, own) in registered.items()}


def scan_with(reader: Callable[..., Any], spec: SourceSpec) -> Scan:
    from tensorprep.tasks.sources.memory import scan_memory

    try:
        data = reader(spec.path, **spec.options)
    except Exception as error:
        raise TensorprepError(
            f"The source reader {reader.__name__} failed on {spec.path}: {error!r}"
        ) from error
    return scan_memory(data, spec)
