"""Call an external step for one row, within its rate, its time-out and its retries."""

import asyncio
import inspect
import math
import random
import time
from bdb import BdbQuit
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, cast

import tenacity
from aiolimiter import AsyncLimiter

from tensorprep.errors import Reject, TensorprepError
from tensorprep.storage.index.traces import Trace
from tensorprep.tasks.code.traces import CallTracer, Surroundings
from tensorprep.tasks.core.calls import Budget
from tensorprep.tasks.core.runtime.devices import Device
from tensorprep.tasks.steps.custom.arguments import Arguments
from tensorprep.tasks.steps.custom.called import CalledStep
from tensorprep.tasks.steps.custom.external.loop import on_own_thread
from tensorprep.tasks.steps.custom.external.replies import Reply, rejection, reply_of
from tensorprep.tasks.steps.custom.instances import bound
from tensorprep.tasks.steps.custom.options import is_async
from tensorprep.tasks.steps.custom.returned import reason_of

FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0  # seconds
_LONGEST_PAUSE = 3600  # a service that asks for more has ended the run
_TOO_MANY = 429
_MAY_PASS = (408, 409, 425, _TOO_MANY)  # of the statuses that blame the request
_SLACK_SECONDS = 0.02  # by which a call may start late without lowering the rate
_SECONDS_BETWEEN_LOOKS = 0.1


class NotAsked(Exception):
    """The run has been stopped, or has used up its calls, before this row got an answer."""


_FINAL = (NotAsked, TensorprepError, NameError, ImportError, BdbQuit)
# These come from reading an answer, which is paid for. It may be malformed, or the code wrong.
_MISREADINGS = (LookupError, TypeError, AttributeError, ValueError)
_MOST_MISREADINGS = 12  # before the first answer


class Service:
    """One external step at work. All of its coroutines run on the loop of `loop.py`."""

    def __init__(
        self, step: CalledStep, device: Device, budget: Budget, is_stopped: Callable[[], bool]
    ) -> None:
        assert step.own_code and isinstance(step.own_code.surroundings, Surroundings)
        self._step, self._options, self._is_stopped = step, step.run_options, is_stopped
        self._budget, self._tally = budget, budget.tallies[step.name]
        self._tracer, self._is_async = (
            CallTracer(step.own_code.surroundings),
            is_async(step.own_code.target),
        )
        with self._tracer.call():  # anew, since a client may hold a key that has been replaced
            self._function, self._made_from = bound(step, device, anew=True)
        self._limiter, self._paused_until, self._answers = None, 0.0, 0
        self._misreadings = 0
        if rate := self._options.rate:
            burst = 1 + rate * _SLACK_SECONDS
            self._limiter = AsyncLimiter(burst, burst / rate)

    @property
    def is_spent(self) -> bool:
        return self._budget.calls_left(self._step.name, self._options.max_calls) <= 0

    @property
    def is_broken(self) -> bool:
        """Whether the step has failed on so many answers, and read none, that its code is wrong."""
        return not self._answers and self._misreadings >= _MOST_MISREADINGS

    async def ask(self, arguments: Callable[[], Arguments]) -> tuple[Reply, Trace]:
        """Return a row's reply and the files that it depends on, or raise its last error."""
        overdue: list[asyncio.Future[tuple[Reply, Trace]]] = []
        failures, answers_before = 0, self._answers

        def gives_up(state: tenacity.RetryCallState) -> bool:
            nonlocal failures, answers_before
            # To be told to slow down is no fault of the row, so long as others get through.
            is_busy = _status(_error_of(state)) == _TOO_MANY and self._answers > answers_before
            failures, answers_before = failures + (not is_busy), self._answers
            return failures > self._options.retries or self.is_broken

        retrying = tenacity.AsyncRetrying(
            sleep=self._sleep,
            stop=gives_up,
            wait=self._wait,
            retry=tenacity.retry_if_exception(_may_pass),
            reraise=True,
        )
        try:
            async for attempt in retrying:
                with attempt:
                    if not any(map(_has_answer, overdue)):
                        await self._wait_for_turn()
                        self._tally.retried += attempt.retry_state.attempt_number > 1
                    return await self._attempt(arguments, overdue)
        finally:
            for call in overdue:
                call.cancel()
        raise AssertionError("tenacity raises the last error")

    async def _wait_for_turn(self) -> None:
        while True:
            await self._sleep(self._paused_until - time.monotonic())
            if self._limiter:
                turn = asyncio.ensure_future(self._limiter.acquire())
                while not (turn.done() or self._is_stopped() or self.is_spent):
                    await asyncio.wait([turn], timeout=_SECONDS_BETWEEN_LOOKS)
                turn.cancel()
            if self._is_stopped() or self.is_spent:
                raise NotAsked
            if self._paused_until <= time.monotonic():
                self._tally.made += 1
                return

    async def _attempt(
        self,
        arguments: Callable[[], Arguments],
        overdue: list["asyncio.Future[tuple[Reply, Trace]]"],
    ) -> tuple[Reply, Trace]:
        """Make one call. A thread cannot be ended, so an `overdue` one may still answer."""
        if not any(map(_has_answer, overdue)):
            overdue.append(call := asyncio.ensure_future(self._call(arguments())))
            call.add_done_callback(_has_answer)  # or asyncio would log an error that nobody read
            self._tally.in_flight += 1
            await asyncio.wait([call], timeout=self._options.timeout)
            self._tally.in_flight -= 1
        if answered := next(filter(_has_answer, overdue), None):
            self._answers += 1
            return answered.result()
        if call.cancelled():
            raise RuntimeError("the call was cancelled")
        if call.done():
            self._misreadings += isinstance(call.exception(), _MISREADINGS)
            return call.result()
        if self._is_async:
            call.cancel()
        raise TimeoutError(f"no answer came within {self._options.timeout:g} s")

    async def _call(self, arguments: Arguments) -> tuple[Reply, Trace]:
        call = partial(self._function, *arguments.inputs, **arguments.filled_in)
        with self._tracer.call() as activity:
            try:
                result = call() if self._is_async else await on_own_thread(partial(_whole, call))
                reply = reply_of(self._step, await _awaited(result))
            except Reject as error:
                reply = rejection(reason_of(self._step.name, error))
            except SystemExit as error:  # it would end the loop for the whole process
                raise TensorprepError(f"The step '{self._step.name}' called exit.") from error
        return reply, self._made_from | self._tracer.trace_of(activity)

    def _wait(self, state: tenacity.RetryCallState) -> float:
        """Return the seconds before a row's next try. A `Retry-After` holds back all rows."""
        if (asked := _retry_after(_error_of(state))) is not None:
            self._paused_until = max(self._paused_until, time.monotonic() + asked)
            return asked
        seconds = tenacity.wait_exponential(FIRST_WAIT, _LONGEST_WAIT)(state)
        return seconds * random.SystemRandom().uniform(0.5, 1)

    async def _sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and not (self._is_stopped() or self.is_spent):
            await asyncio.sleep(min(left, _SECONDS_BETWEEN_LOOKS))


def _whole(call: Callable[[], Any]) -> Any:
    return [*result] if inspect.isgenerator(result := call()) else result


async def _awaited(result: Any) -> Any:
    if inspect.isasyncgen(result):
        return [item async for item in result]
    return await result if isinstance(result, Awaitable) else result


def _has_answer(call: "asyncio.Future[Any]") -> bool:
    return call.done() and not call.cancelled() and call.exception() is None


def _error_of(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _may_pass(error: BaseException) -> bool:
    """Whether another try could end otherwise. A refused request or a misspelt name cannot."""
    if not isinstance(error, Exception) or isinstance(error, _FINAL):
        return False
    if (_retry_after(error) or 0) > _LONGEST_PAUSE:
        return False
    return (status := _status(error)) is None or status >= 500 or status in _MAY_PASS


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status in an error of openai, httpx, requests, aiohttp or urllib."""
    holders = error, getattr(error, "response", None)
    found = (getattr(each, name, None) for each in holders for name in ("status_code", "status"))
    return next((status for status in found if isinstance(status, int) and status >= 400), None)


def _retry_after(error: Any) -> float | None:
    for holder in (error, getattr(error, "response", None)):
        with suppress(AttributeError, TypeError, ValueError):
            text = cast(Any, holder).headers.get("Retry-After").strip()
            is_date = text[:1].isalpha()
            seconds = (
                parsedate_to_datetime(text).timestamp() - time.time() if is_date else float(text)
            )
            return max(seconds, 0) if math.isfinite(seconds) else None
    return None
