"""An upgrade of a library recomputes the steps whose values it changes, and no others."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import tensorprep as tp
from tensorprep.storage.index import probes
from tensorprep.tasks.steps.text.tokenise import Tokenise
from tests.helpers import (
    GPT2,
    assert_same,
    command,
    counts,
    gc,
    reasons,
    refused,
    small,
    verify,
)

TEXTS = [f"word number {'abcdefgh'[n]}" for n in range(8)]


@contextmanager
def installed(library, version):
    def faked(name, real=probes.installed_version):
        return version if name == library else real(name)

    with patch.object(probes, "installed_version", faked):
        yield


@contextmanager
def another_tokenizer(old, new):
    """As if transformers had been upgraded, and now read `old` as `new`."""
    real = Tokenise.open

    def opened(step, device, state):
        operation = real(step, device, state)

        def apply(batch, rows):
            texts = [text.replace(old, new) for text in batch.values]
            return operation.apply(type(batch)(texts), rows)

        return type(operation)(apply)

    with installed("transformers", "99"), patch.object(Tokenise, "open", opened):
        yield


def tokens(texts=TEXTS, **settings):
    steps = {"load": {}, "tokenise": {"model": GPT2}, "count": lambda b: [len(row) for row in b]}
    return tp.Pipeline(source=texts, steps=steps, **settings)


@pytest.mark.slow
def test_an_upgrade_that_changes_nothing_is_compared_once(run, server, photos):
    first = run(small(photos))
    with installed("torch", "99"):
        second, third = run(small(photos)), run(small(photos))
        assert torch.allclose(
            first.transform([photos / first.ids[0]]), first["embed"][:1], atol=1e-3
        )
    assert (second.version, counts(second)) == (first.version, {})
    probed = [
        [n for n in server.tasks(r.summary["flow_run_id"]) if "probe" in n] for r in (second, third)
    ]
    assert (sorted(probed[0]), probed[1]) == (
        ["embed: probe with 16 rows", "load: probe with 16 rows"],
        [],
    )


@pytest.mark.slow
@pytest.mark.parametrize("change", [("  ", " "), ("number", "No.")], ids=["specimen", "real rows"])
def test_an_upgrade_that_changes_values_gives_the_step_a_new_key(run, change):
    first = run(tokens())
    with another_tokenizer(*change):
        second = run(tokens(), foreseen=False)
        assert (counts(second), reasons(second)[1]) == (
            {"tokenise": 8, "count": 8},
            "an upgrade changed its values",
        )
        fresh = run(tokens(), store="empty")
        assert second.version != first.version
        torch.testing.assert_close(second["tokenise"][:], fresh["tokenise"][:])
        torch.testing.assert_close(second.transform(TEXTS, "tokenise"), second["tokenise"][:])
        with refused("'tokenise' now gives other values .* transformers .* -> 99"):
            tp.open("data", version=first.version).transform(TEXTS, "tokenise")
    back = run(tokens())
    assert (back.version, counts(back)) == (first.version, {})


@pytest.mark.slow
def test_the_new_key_outlasts_gc_and_copy(run):
    run(tokens())
    with another_tokenizer("  ", " "):
        version = run(tokens(), foreseen=False).version
        command("copy", "data", "copy")
        gc()
        for store in (".tensorprep", "copy"):
            again = run(tokens(), store=store)
            assert (again.version, counts(again)) == (version, {})
    assert verify()["ok"]


@pytest.mark.slow
def test_two_stores_do_not_mix_the_values_of_two_libraries(run):
    run(tokens(), store="old")
    with another_tokenizer("  ", " "):
        run(tokens())
        with pytest.raises(tp.TensorprepError, match="other values of 'tokenise'"):
            command("copy", "data", "old")


def test_rounding_in_pixels_passes_and_another_resize_does_not(run, photos):
    pipeline, real = (
        tp.Pipeline(source=photos, steps={"load": {"size": 16}}),
        torch.nn.functional.interpolate,
    )
    first = run(pipeline)
    for shift, expected in ((1, {}), (9, {"load": 24})):

        def shifted(*arguments, shift=shift, **options):
            return real(*arguments, **options).clamp(max=255 - shift) + shift

        with installed("torch", str(shift)), patch("torch.nn.functional.interpolate", shifted):
            assert counts(run(pipeline, foreseen=False)) == expected
    assert_same(run(pipeline), first)


@pytest.mark.slow
def test_a_store_without_probes_adopts_its_first(run):
    version = run(tokens()).version
    shutil.rmtree(".tensorprep/probes")
    again = run(tokens())
    assert (again.version, counts(again)) == (version, {})
    with another_tokenizer("  ", " "):
        assert counts(run(tokens(), foreseen=False))["tokenise"] == 8


@pytest.mark.slow
def test_another_datasets_rows_do_not_vouch_for_this_ones(run):
    run(tokens())
    with another_tokenizer("number", "No."):
        run(tokens(["unaffected"], name="other"))
        assert counts(run(tokens(), foreseen=False))["tokenise"] == 8
