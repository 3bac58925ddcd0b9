"""Give a step its function. If the user gave a class, that is an object, which is made once."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorprep.errors import TensorprepError
from tensorprep.storage.index.traces import Trace
from tensorprep.tasks.code.opened_files import Activity, current_activity, recorded
from tensorprep.tasks.code.own_code import OwnCode
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.core.runtime.numerics import own_generators
from tensorprep.tasks.steps.custom.signatures import Signatures
from tensorprep.tasks.steps.own import CodeStep, failure


class Bound(NamedTuple):
    """A step's function with its arguments, and the files that it was made from."""

    function: Callable[..., Any]
    made_from: Trace


_kept: dict[str, tuple[object, Bound]] = {}  # by step, each with what it stands for


def bound(step: CodeStep, device: Device, *, anew: bool = False) -> Bound:
    """Return a step's function. Call it where the files that the step opens are being recorded."""
    code = step.own_code
    assert isinstance(code, OwnCode)
    if not code.is_class:
        return Bound(partial(code.target, **code.arguments), {})
    if anew:
        return _made(step.name, code, device)
    identity = code.identity, device, step.default_dtype
    was, found = _kept.pop(step.name, (None, None))
    if not (found and was == identity and code.surroundings.holds(found.made_from)):
        del found  # frees the device's memory first
        found = _made(step.name, code, device)
    _kept[step.name] = identity, found
    return found


def _made(step: str, code: OwnCode, device: Device) -> Bound:
    signatures, outer = Signatures.of(step, code.target), current_activity()
    for_making, for_calls = signatures.split(code.arguments)
    if signatures.makes_on_device(code.arguments):
        for_making["device"] = torch.device(device)
    try:
        with own_generators(), recorded(Activity(other_threads=outer.other_threads)) as activity:
            for seed in (torch.manual_seed, np.random.seed, random.seed):
                seed(0)  # so that weights which it draws are the same in each process
            made = code.target(**for_making)
    except TensorprepError:
        raise
    except Exception as error:
        raise failure(step, "being made", error) from error
    for part in (made, *getattr(made, "__dict__", {}).values()):
        if isinstance(part, torch.nn.Module):
            part.eval()
    return Bound(partial(made, **for_calls), _own_files(code, activity, outer))


def _own_files(code: OwnCode, making: Activity, outer: Activity) -> Trace:
    """Return the files that only this object holds, and pass the others on to `outer`.

    A helper of the constructor may have a cache, which outlives the object.
    """
    outer.written |= making.written
    outer.openings += (o for o in making.openings if o.owner and o.owner.co_name != "__init__")
    own = (o for o in making.openings if not o.owner or o.owner.co_name == "__init__")
    return code.surroundings.trace_of(own, making.written)
