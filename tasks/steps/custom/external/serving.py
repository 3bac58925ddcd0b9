"""Ask an external step about new samples, for `transform`. Nothing is recorded."""

import asyncio
from functools import partial

import numpy as np

from tensorprep.errors import TensorprepError
from tensorprep.storage.batch import Batch
from tensorprep.tasks.core.calls import Budget
from tensorprep.tasks.core.operation import RowInfo
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.steps.custom.arguments import Arguments, arguments_of
from tensorprep.tasks.steps.custom.called import CalledStep
from tensorprep.tasks.steps.custom.external.loop import run_on_loop
from tensorprep.tasks.steps.custom.external.replies import Reply, batch_of
from tensorprep.tasks.steps.custom.external.service import NotAsked, Service
from tensorprep.tasks.steps.own import failure


def serve(step: CalledStep, device: Device, batch: Batch, info: RowInfo) -> Batch:
    errors: list[TensorprepError] = []
    service = Service(step, device, Budget(), lambda: bool(errors))
    slots = asyncio.Semaphore(step.run_options.concurrency)

    async def ask(row: int) -> Reply | None:
        try:
            async with slots:
                return (await service.ask(partial(row_arguments, step, batch, info, row, device)))[
                    0
                ]
        except NotAsked:
            errors.append(TensorprepError(f"The step '{step.name}' has reached its `max_calls`."))
        except Exception as error:
            errors.append(failure(step.name, info.ids()[row], error))
            errors[-1].__cause__ = error
        return None

    async def ask_all() -> list[Reply | None]:
        return await asyncio.gather(*map(ask, range(len(batch))))

    replies = [*filter(None, run_on_loop(ask_all()).result())]
    if errors:
        raise errors[0]
    return batch_of(step, replies, {reply.form for reply in replies}, batch, info)


def row_arguments(
    step: CalledStep, batch: Batch, info: RowInfo, row: int, device: Device
) -> Arguments:
    """Return a fresh copy of one row's arguments, since a call that fails may have changed them."""
    return arguments_of(step, batch, info, np.array([row]), device).of_row(0)
