"""Each answer is paid for once, and kept."""

import dataclasses
import enum
import os
import shutil
import threading
import urllib.request
from collections import namedtuple
from datetime import date
from functools import cache
from pathlib import Path

import httpx
import numpy as np
import pydantic
import pytest
import torch

import tensorprep as tp
from tests.helpers import GPT2, artifacts, command, counts, flip, gc, refused, verify, write_photos

CLIENT = httpx.AsyncClient(trust_env=False)


def post(text):
    with urllib.request.urlopen(os.environ["SERVICE_URL"], text.encode()) as response:
        return response.read().decode()


@tp.step(external=True)
def ask(text, prompt=""):
    return post(prompt + text)


async def ask_async(text):
    return (await CLIENT.post(os.environ["SERVICE_URL"], content=text)).raise_for_status().text


def texts(count, **steps):
    rows = [f"text {n}" for n in range(count)] if isinstance(count, int) else count
    return tp.Pipeline(source=rows, steps={"load": {}} | steps, max_rejected=1, max_removed=1)


def quietly(pipeline, **options):
    return tp.run(pipeline, quiet=True, **options)


@pytest.mark.parametrize("step", [ask, ask_async])
def test_each_row_is_paid_for_once(run, service, step):
    tp.preview(texts(200, ask=step), 5, quiet=True)
    data = run(texts(200, ask=step))
    assert data.summary["steps"]["ask"]["calls"] == 195
    assert data["ask"][:] == [service.answers[text][0] for text in data["load"]]
    assert counts(run(texts(200, ask=step))) == {}
    assert run(texts(210, ask=step)).summary["steps"]["ask"]["calls"] == 10
    assert (len(service.calls), service.calls.total()) == (210, 210)
    assert all(torch.load(path, weights_only=True)["outputs"] for path in artifacts("answers"))
    assert len(artifacts("answers")) < 20


def test_equal_inputs_are_asked_once_whatever_made_them(run, service):
    def first(batch):
        return [text[:6] for text in batch]

    data = run(texts(30, cut=first, ask=ask), foreseen=False)
    assert (service.calls.total(), data["ask"][1] == data["ask"][15]) == (10, True)
    edited = texts(30, cut={"use": first, "salt": "other"}, ask=ask)
    assert run(edited, foreseen=False)["ask"][:] == data["ask"][:]
    assert run(edited, name="other")["ask"][:] == data["ask"][:]
    assert service.calls.total() == 10


def test_an_edit_stops_until_the_user_decides(run, service):
    old = run(texts(20, ask=ask))["ask"][:]
    edited = texts(25, ask={"use": ask, "prompt": "new "})
    message = "about 20 rows with a recorded answer, since its code or its settings have changed"
    assert message in tp.plan(edited)["warnings"][-1]
    with refused(message):
        quietly(edited)
    assert tp.plan(edited, keep_answers=True)["steps"]["ask"]["calls"] == 5
    assert quietly(edited, keep_answers=True)["ask"][:20] == old
    assert service.calls.total() == 25

    again = texts(25, ask={"use": ask, "prompt": "newer "})
    with pytest.raises(tp.TensorprepError, match="reached `max_calls`"):
        quietly(again, yes=True, max_calls=10)
    assert run(again)["ask"][0].startswith("newer ")  # the consent lasts
    assert run(texts(20, ask=ask))["ask"][:] == old
    assert service.calls.total() == 50


def test_an_edit_above_stops_too_even_without_a_version(run, service):
    def pipeline(times):
        return texts(9, more=lambda batch: [text * times for text in batch], ask=ask)

    with pytest.raises(tp.TensorprepError, match="the 5 rows without one"):
        quietly(pipeline(1), max_calls=4)
    with refused("about 4 rows with a recorded answer, since its input has changed"):
        quietly(pipeline(2))
    assert service.calls.total() == 4


def test_other_limits_change_nothing(run, service):
    run(texts(5, ask=ask))
    limits = {"concurrency": 2, "rate": "9/s", "retries": 1, "timeout": 5, "max_calls": 3}
    assert counts(run(texts(5, ask={"use": ask} | limits))) == {}


def test_a_rejection_is_an_answer(run, service):
    @tp.step(external=True)
    def judge(text):
        if post(text) and text == "text 3":
            raise tp.Reject("it is rude")
        return {"text 4": None, "text 5": float("nan")}.get(text, 1.5)

    for _ in range(2):
        rejected = quietly(texts(64, judge=judge)).summary["rejected"]
        assert [row["reason"][:28] for row in rejected] == [
            "it is rude",
            "the step 'judge' returned No",
            "the step 'judge' gives NaN o",
        ]
        gc()
    assert service.calls.total() == 64


def test_answers_outlive_gc_and_damage(run, service):
    data = run(texts(20, ask=ask, length=lambda batch: [len(text) for text in batch]))
    old = data["ask"][:]
    flip(artifacts("custom")[0])
    shutil.rmtree(".tensorprep/artifacts/custom")
    assert run(texts(20, ask=ask), foreseen=False)["ask"][:] == old
    del data
    command("rm", "data", "--yes")
    assert (gc()["answers_unused"], artifacts("custom"), verify()["ok"]) == (20, [], True)
    assert quietly(texts(20, ask=ask))["ask"][:] == old
    assert service.calls.total() == 20

    quietly(texts(20, ask={"use": ask, "prompt": "!"}), yes=True)
    assert gc("--drop-answers", grace="1h")["answers_dropped"] == 0
    assert gc("--drop-answers", "--dry-run")["answers_dropped"] == 20
    assert (gc("--drop-answers")["answers_dropped"], gc()["answers_unused"]) == (20, 0)
    shutil.rmtree(".tensorprep/artifacts/custom")
    assert quietly(texts(20, ask={"use": ask, "prompt": "!"})).summary["steps"]["ask"]["calls"] == 0


def test_a_copy_has_the_answers_of_its_own_rows(run, service):
    run(texts(9, ask=ask))
    run(texts(6, ask=ask))
    command("copy", "data", "copy")
    assert sum(len(torch.load(path)["keys"]) for path in artifacts("answers", "copy")) == 6
    with refused("about 6 rows"):
        quietly(texts(6, ask={"use": ask, "prompt": "!"}), store="copy")
    run(texts(2, ask=ask), store="other", name="few")
    with pytest.raises(tp.TensorprepError, match="has recorded other answers"):
        command("copy", "data", "other")


def test_two_runs_at_once_pay_once(service):
    service.latency, found = 0.02, []
    quietly(texts(60))
    runs = [
        threading.Thread(target=lambda n=n: found.append(quietly(texts(60, ask=ask), name=n)))
        for n in "ab"
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in runs:
            action(thread)
    assert (found[0]["ask"][:], service.calls.total()) == (found[1]["ask"][:], 60)


class Verdict(pydantic.BaseModel):
    label: str
    sure: bool = True


Mood = enum.Enum("Mood", {"GLAD": "glad"})
Pair = namedtuple("Pair", "label score")


@dataclasses.dataclass
class Note:
    words: list


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([1, 2], torch.tensor([1, 2])),
        ([1, 0.5], torch.tensor([1, 0.5])),
        ([True, False], torch.tensor([True, False])),
        ([[1, 2], []], [torch.tensor([1, 2]), torch.tensor([], dtype=torch.int64)]),
        ([np.ones(2), torch.zeros(2).double()], torch.tensor([[1.0, 1], [0, 0]]).double()),
        ([b"a", b""], [b"a", b""]),
        (["", "\ud83d!"], ["", "?!"]),
        ([["a"], []], [["a"], []]),
        (["a", 1], ["a", 1]),
        ([{"a": 1}, {"a": None, "b": [{}]}], [{"a": 1}, {"a": None, "b": [{}]}]),
        ([20240101, 0.5], torch.tensor([20240101, 0.5], dtype=torch.float64)),
        ([Mood.GLAD, "sad"], ["glad", "sad"]),
        ([("a", 0.5), {"b"}], [["a", 0.5], ["b"]]),
        (
            [Pair("a", np.float32(1)), {"on": date(2020, 1, 2)}],
            [{"label": "a", "score": 1}, {"on": "2020-01-02"}],
        ),
        (
            [{"x": np.ones(1), "why": "a"}, {"x": np.ones(1), "why": None}],
            [{"x": [1], "why": "a"}, {"x": [1], "why": None}],
        ),
        ([Verdict(label="x"), Note(["y"])], [{"label": "x", "sure": True}, {"words": ["y"]}]),
    ],
)
def test_forms_of_answers(answers, expected):
    @tp.step(external=True, version=1)
    def reply(text):
        return answers[int(text[-1])]

    found = quietly(texts(2, reply=reply))["reply"][:]
    if isinstance(expected[0], torch.Tensor):
        torch.testing.assert_close(found, expected)
    else:
        assert found == expected


@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize(("first", "later"), [(4, 3.5), ("a", {"b": 1}), ([], [1, 2])])
def test_a_later_answer_widens_the_stored_rows(run, service, first, later, expand):
    @tp.step(external=True, expand=expand)
    def reply(text):
        answer = post(text) and (first if text < "text 2" else later)
        return [answer] if expand else answer

    def rows(count, **options):
        steps = {"reply": reply, "text": tp.step(per_row=True)(lambda answer: str(answer))}
        return quietly(texts(count, **steps), **options)

    early = rows(2)
    was, data = early["text"][:], rows(4)
    assert data.summary["steps"]["reply"]["reason"] == "new answers need a wider type"
    assert (service.calls.total(), counts(rows(4)), early["text"][:]) == (4, {}, was)
    assert data["text"][:] == rows(4, store="fresh")["text"][:]


def test_answers_become_targets(run, service):
    service.sample = lambda text: "ab"[text < "text 2"]
    number = tp.step(per_row=True)(lambda topic: ["a", "b"].index(topic))
    data = run(texts(4, ask=ask, number=number))
    _, targets = next(iter(data.loader(None, "load", target="number", shuffle=False)))
    assert targets.tolist() == [1, 1, 0, 0]


def test_a_dotted_name_reaches_into_answers(run, service):
    async def describe(text):
        return {"caption": f"of {text}", "tags": [{"score": len(text)}]}

    steps = {
        "describe": describe,
        "chunk": {"input": "describe.caption", "model": GPT2, "tokens": 99},
    }
    steps["score"] = {
        "use": tp.step(per_row=True)(lambda r: r["tags"][0]["score"]),
        "input": "describe",
    }
    data = run(texts(4, **steps), foreseen=False)
    assert (data["chunk"][0], data["score"][0]) == ("of text 0", 6)
    assert data["describe.tags.0.score"][:2] == [6, 6]
    assert next(iter(data.loader(None, "describe", shuffle=False)))[0][1]["caption"] == "of text 1"
    assert data.transform(["new"], "describe.caption") == ["of new"]
    assert data.transform(["new"], "score").tolist() == [3]
    assert '"caption": "of text' in str(command("show", "data", "--rows", 1))
    command("export", "data", "out.pt", "--column", "describe")
    with refused("No record of 'describe' has 'captoin'. Did you mean 'caption'"):
        data["describe.captoin"]


def test_images_labels_outputs_and_children(run, service):
    async def tag(image, labels):
        for side in range(int(labels) + 1):
            yield {"pixel": image[:, side, 0], "name": await ask_async(str(image.sum()))}

    steps = {"load": {"size": 8, "keep": False}, "tag": tp.step(expand=True)(tag)}
    data = run(tp.Pipeline(source=write_photos(Path("photos"), 6), steps=steps), foreseen=False)
    assert (data["tag.pixel"].shape, len(service.calls)) == ((9, 3), 6)


@cache
def prompt_once():
    return Path("prompt.txt").read_text()


def prompt_each_time():
    return Path("prompt.txt").read_text()


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_files_that_a_call_reads_count(run, service, is_cached):
    read_prompt = prompt_once if is_cached else prompt_each_time

    async def with_prompt(text):
        prompt = read_prompt()
        if not (note := Path(f"notes/{text}")).exists():
            raise tp.Reject("it has no note")
        return await ask_async(prompt + note.read_text())

    Path("notes").mkdir()
    Path("prompt.txt").write_text("a")
    for n in range(29):
        Path(f"notes/text {n}").write_text(str(n))
    prompt_once.cache_clear()
    pipeline = texts(30, ask=with_prompt)
    assert len(quietly(pipeline)) == service.calls.total() == 29
    assert counts(quietly(pipeline)) == {}
    Path("notes/text 29").write_text("29")
    Path("notes/text 3").write_text("three")
    with refused("since a file that it reads has changed"):
        quietly(pipeline)
    assert quietly(pipeline, yes=True)["ask"][3].startswith("athree")
    assert service.calls.total() == 31

    Path("prompt.txt").write_text("b")
    with refused("about 30 rows"):
        quietly(pipeline)
    if is_cached:
        with refused("still holds what it read"):
            quietly(pipeline, yes=True)
        prompt_once.cache_clear()
    assert {answer[0] for answer in quietly(pipeline, yes=True)["ask"]} == {"b"}
    assert service.calls.total() == 61


def test_consent_covers_one_edit_of_a_file(service):
    @tp.step(external=True)
    def with_prompt(text):
        prompt = Path("prompt.txt").read_text()
        os.utime("prompt.txt")  # as an editor does that saves it unchanged
        return post(prompt + text)

    Path("prompt.txt").write_text("a")
    pipeline = texts(6, ask=with_prompt)
    assert len(quietly(pipeline)) == service.calls.total() == 6
    Path("prompt.txt").write_text("b")
    with pytest.raises(tp.TensorprepError, match="reached `max_calls`"):
        quietly(pipeline, yes=True, max_calls=5)
    Path("prompt.txt").write_text("c")
    with refused("would ask again"):
        quietly(pipeline)


def test_transform_asks_only_about_its_samples(run, service):
    data = run(texts(9, ask=ask, length=lambda batch: [len(text) for text in batch]))
    assert data.transform(["new"]).tolist() == [len(service.answers["new"][0])]
    assert service.calls.total() == 10
