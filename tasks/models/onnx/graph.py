"""An ONNX model with one input, whose first axis is the rows."""

import os
import threading
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


class Graph:
    """With `full_range`, its int8 weights use all 8 bits."""

    def __init__(self, content: bytes, *, full_range: bool = False) -> None:
        self.content, self._full_range = content, full_range
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __call__(self, values: Tensor) -> Tensor:
        session = self.session(torch.get_num_threads())  # 1 in a thread of our pool
        inputs = {session.get_inputs()[0].name: values.contiguous().numpy()}
        return torch.from_numpy(session.run(None, inputs)[0])

    def session(self, threads: int) -> Any:
        with self._lock:
            if threads not in self._sessions:
                options = runtime().SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, 3
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")
                if self._full_range:  # else an x86 without VNNI overflows, and gives other values
                    options.add_session_config_entry("session.x64quantprecision", "1")
                self._sessions[threads] = runtime().InferenceSession(
                    self.content, options, providers=["CPUExecutionProvider"]
                )
            return self._sessions[threads]


def is_installed() -> bool:
    return all(map(find_spec, ("onnx", "onnxruntime")))


def runtime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its official builds report by default
    import onnxruntime

    module: ModuleType = onnxruntime
    return module
