"""Calls stay within their limits, and get over a service's troubles."""

import asyncio
import os
import re
import time
from email.utils import formatdate

import httpx
import numpy as np
import pytest

import tensorprep as tp
from tensorprep.flows.explain.progress import Progress
from tensorprep.flows.explain.terminal import make_console
from tensorprep.tasks.core.calls import Tally
from tests.helpers import refused
from tests.tasks.steps.external.test_answers import ask, ask_async, post, quietly, texts

BOTH = pytest.mark.parametrize("step", [ask, ask_async])


def limited(count, step=ask, **limits):
    return texts(count, ask={"use": step} | limits)


@BOTH
def test_concurrency(service, step):
    service.latency = 0.05
    quietly(limited(36, step, concurrency=12))
    assert service.most_in_flight == 12


def test_rate(service):
    quietly(limited(30, rate="3,000/min"))
    assert service.times[-1] - service.times[0] > 27 / 50


@BOTH
def test_troubles_pass(service, step):
    troubles = {"text 1": [500, 503], "text 2": [429], "text 3": [5.0]}
    service.trouble = lambda text, call: [*troubles.get(text, []), None][call - 1]
    summary = quietly(limited(9, step, timeout=0.3)).summary["steps"]["ask"]
    assert (summary["computed"], summary["calls"], summary["retried"]) == (9, 13, 4)


def test_a_late_answer_is_taken(service):
    service.trouble = lambda text, call: [0.3, 9.0][call - 1]
    data = quietly(limited(1, timeout=0.2, retries=1))
    assert data["ask"][:] == service.answers["text 0"]


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_holds_all_rows_back(service, is_date):
    def trouble(text, call):
        when = formatdate(time.time() + 1.5, usegmt=True) if is_date else 0.5
        return (429, {"Retry-After": when}) if len(service.times) == 3 else None

    service.trouble, service.latency = trouble, 0.05
    quietly(limited(12, ask_async, concurrency=3))
    assert np.diff(service.times[:7]).max() > 0.4


def test_being_slowed_down_is_no_failure_while_others_get_through(service):
    def trouble(text, call):
        is_held = text == first.setdefault(0, text) and call < 4
        return (429, {}) if is_held else None

    first = {}
    service.trouble, service.latency = trouble, 0.01
    assert len(quietly(limited(60, retries=1))) == 60


@pytest.mark.parametrize(("status", "tries"), [(500, 3), (400, 1)])
def test_a_row_that_keeps_failing_is_the_only_one_asked_next_time(service, status, tries):
    service.trouble = lambda text, call: status if text == "text 7" else None
    message = rf"'ask' failed on the row 7: HTTPError: HTTP Error {status}.*only about the 1 row"
    with pytest.raises(tp.TensorprepError, match=message):
        quietly(limited(50, retries=2))
    assert (service.paid.total(), service.calls["text 7"]) == (49, tries)
    assert tp.plan(limited(50))["steps"]["ask"]["calls"] == 1
    service.trouble = lambda text, call: None
    assert (len(quietly(limited(50))), service.paid.total()) == (50, 50)


def test_a_bug_does_not_pay_for_every_row(service):
    parse = tp.step(external=True)(lambda text: int(post(text)))
    with pytest.raises(tp.TensorprepError, match="So many failed in a row"):
        quietly(limited(500, parse))
    assert service.calls.total() <= 12 + 8
    service.calls.clear()
    with refused("it holds a value of the type object"):
        quietly(limited(500, tp.step(external=True)(lambda text: post(text) and object())))
    assert service.calls.total() <= 8


def test_a_call_that_cancels_itself_has_failed():
    async def give_up(text):
        raise asyncio.CancelledError

    with pytest.raises(tp.TensorprepError, match="the call was cancelled"):
        quietly(texts(1, ask={"use": give_up, "retries": 0}))


def test_max_calls_is_shared_by_a_runs_steps(service):
    both = texts(10, ask=ask, other={"use": ask, "prompt": "!", "input": "load"})
    for made in (7, 14):
        with pytest.raises(tp.TensorprepError, match="reached `max_calls`"):
            quietly(both, max_calls=7)
        assert service.calls.total() == made
    assert (len(quietly(both, max_calls=6)), service.calls.total()) == (10, 20)
    with pytest.raises(tp.TensorprepError, match="having made 2"):
        quietly(limited(15, max_calls=2))


def test_independent_steps_call_at_the_same_time(service):
    service.latency = 0.1
    quietly(texts(16, ask=ask, other={"use": ask_async, "input": "load"}))
    assert service.most_in_flight > 8


def test_rows_that_are_rejected_elsewhere_cost_nothing(service):
    @tp.step(per_row=True)
    def picky(text):
        if text.endswith("1"):
            raise tp.Reject("no")
        return 1

    quietly(texts(5, picky=picky, ask={"use": ask, "input": "load"}))
    assert service.calls.total() == 4


def test_a_class_in_a_running_loop(service):
    class Asker:
        def __init__(self, ending):
            self.client, self.ending = httpx.AsyncClient(base_url=os.environ["SERVICE_URL"]), ending

        async def __call__(self, text):
            return (await self.client.post("/", content=text)).text + self.ending

    async def as_in_a_notebook():
        return quietly(limited(3, Asker, ending="!"))

    assert asyncio.run(as_in_a_notebook())["ask"][0] == service.answers["text 0"][0] + "!"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rate": 5}, 'rate=5: write calls and their time, as "600/min"'),
        ({"rate": "5/fortnight"}, "write calls and their time"),
        ({"concurrency": 0}, "concurrency=0: Input should be greater than 0"),
        ({"keep": False}, "No step reads|needs `keep: true`"),
        ({"parallel": True}, "Set `concurrency`, and not `parallel`"),
        ({"use": post, "retries": 2}, "has `retries`, so it must be external"),
        ({"use": ask_async, "external": False}, "is async, so it must be external"),
        ({"concurency": 2}, "cannot be called"),
    ],
)
def test_wrong_settings(settings, message):
    with refused(message):
        tp.plan(texts(2, ask={"use": ask} | settings))


def test_an_argument_keeps_its_name(run):
    data = run(texts(2, scaled={"use": lambda batch, rate: [rate] * len(batch), "rate": 3}))
    assert data["scaled"][0] == 3


def test_answers_on_record_are_no_part_of_the_rate():
    calls = Tally(made=4, answered=4)  # before a flow took the run over
    progress = Progress(lambda step: 0, {"ask": calls}, make_console(quiet=True))
    progress.expect({"ask": 100})
    assert progress.lines() == [f"ask: 4/100 rows ({calls})"]
    calls.answered += 1
    assert re.match(r"ask: 5/100 rows, [\d,.]+/s", progress.lines()[0])
