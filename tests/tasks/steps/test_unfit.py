"""Each built-in step below each kind of field: it works, or says that it cannot."""

from pathlib import Path

import pytest

import tensorprep as tp
from tensorprep.tasks.steps.registry import BUILT_IN
from tests.helpers import GPT2, refused, write_lines
from tests.sources import loading, write_source

SETTINGS = {
    "normalise": {},
    "augment": {"transforms": "RandomHorizontalFlip"},
    "embed": {},
    "tokenise": {"model": GPT2},
    "filter": {"min": 0},
    "dedupe": {},
    "decontaminate": {"against": "benchmark.txt"},
    "chat": {"model": GPT2},
    "logprobs": {"model": GPT2},
    "chunk": {"model": GPT2},
    "tiles": {"size": 8},
    "windows": {"seconds": 0.1, "rate": 16000},
    "spectrogram": {"rate": 16000},
    "frames": {},
    "pool": {},
}
# The steps that can use the last field of each source. All others are tried on it.
FITTING = {
    "images": {"normalise", "augment", "embed", "dedupe", "tiles"},
    "sounds": {"normalise", "augment", "embed", "dedupe", "windows", "spectrogram"},
    "videos": {"frames"},
    "volumes": {"normalise", "augment", "dedupe", "tiles"},
    "documents": {"embed", "tokenise", "dedupe", "decontaminate", "chunk"},
    "features": {"normalise", "dedupe"},
    "conversations": {"dedupe", "decontaminate", "chat"},
    "coco": set(),
}


def test_every_step_is_tried():
    assert {step.kind for step in BUILT_IN} == {"load", *SETTINGS}


@pytest.mark.slow
@pytest.mark.parametrize("source", FITTING)
def test_a_step_that_cannot_use_its_input_says_so(source):
    given = loading(write_source(source, Path("set")))
    write_lines("benchmark.txt", [" ".join(map(str, range(20)))])
    wrong = {}
    for use in SETTINGS.keys() - FITTING[source]:
        steps = given.steps | {"mine": {"use": use, **SETTINGS[use]}}
        try:
            tp.run(tp.Pipeline(source=given.source, steps=steps), quiet=True)
            wrong[use] = "it was accepted"
        except Exception as error:
            if (
                getattr(error, "exit_code", 0) != 2
                or "'mine'" not in str(error)
                or "Error" in str(error)
            ):
                wrong[use] = repr(error)
    assert wrong == {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": "a"}, "`where` is a setting right under `source:`"),
        ({"source": {"path": "a", "join": {"path": "b", "key": "c", "where": "d"}}}, "^(?!.*mean)"),
        ({"steps": {"load": {"window": 3}}}, "`window` is a setting under `loaders:`"),
    ],
)
def test_a_misplaced_key_is_told_its_place(settings, message):
    with refused(message):
        tp.Pipeline(**{"source": "a"} | settings)
