"""Lend a model to threads, so that no two ever run the same modules."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any

from torch import nn


class SharedModel:
    """Lends a model to one thread at a time, since running may change its tokenizer or caches.

    If it is `parallel`, each thread gets a copy that shares the weights. Otherwise they take turns.
    """

    def __init__(self, model: nn.Module, *, parallel: bool) -> None:
        self._model, self._turn = model, threading.Lock()
        self._idle: SimpleQueue[nn.Module] = SimpleQueue()
        if parallel:
            with suppress(Exception):  # not every model can be copied
                self._idle.put(self._copy())
        self._takes_turns = self._idle.empty()

    @contextmanager
    def borrowed(self) -> Iterator[Any]:
        if self._takes_turns:
            with self._turn:
                yield self._model
            return
        try:
            model = self._idle.get_nowait()
        except Empty:
            model = self._copy()
        try:
            yield model
        finally:
            self._idle.put(model)

    def _copy(self) -> nn.Module:
        kept = {id(weights): weights for weights in self._model.parameters()}
        return copy.deepcopy(self._model, kept)
