"""Models that several threads and tasks use, and devices that are short of memory or of float64."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.overrides import TorchFunctionMode

import tensorprep as tp
from tensorprep.storage.tensors import standardise
from tensorprep.tasks.core.runtime.devices import CPU
from tensorprep.tasks.models import loading
from tensorprep.tasks.models.sharing import SharedModel
from tensorprep.tasks.steps import backoff
from tensorprep.tasks.steps.normalise import run as normalising
from tests.tasks.models.tiny_models import saved, text_encoder


@pytest.fixture(autouse=True)
def _no_known_limits(monkeypatch):
    monkeypatch.setattr(backoff, "_limits", {})


def test_threads_share_the_weights_and_nothing_else():
    shared = SharedModel(nn.Sequential(nn.Linear(2, 2)), parallel=True)
    with shared.borrowed() as one, shared.borrowed() as other:
        assert one[0] is not other[0]
        assert one[0].weight is other[0].weight
    with shared.borrowed() as again:
        assert again in (one, other)


def test_a_model_that_cannot_be_copied_is_still_lent():
    (model := nn.Linear(2, 2)).lock = threading.Lock()
    with SharedModel(model, parallel=True).borrowed() as lent:
        assert lent is model


@pytest.mark.slow
def test_no_two_threads_are_in_one_tokenizer(run, monkeypatch):
    (model := SentenceTransformer(saved(*text_encoder(), folder="plain"))).max_seq_length = 8
    model.save("model")
    texts = ["a red dog " * count for count in range(1, 6)]
    steps = {"load": {}, "embed": {"model": "./model", "runtime": "torch"}}
    data = run(tp.Pipeline(source=texts, steps=steps))
    kind, meeting, met = type(model.tokenizer), threading.Barrier(2, timeout=0.5), []
    tokenise = kind.__call__

    def waiting(*arguments, **options):
        try:
            met.append(meeting.wait())
        except threading.BrokenBarrierError:
            met.append(None)
        return tokenise(*arguments, **options)

    monkeypatch.setattr(kind, "__call__", waiting)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(data.transform, [texts] * 2):
            torch.testing.assert_close(found, data["embed"][:])
    assert set(met) == {None}


def test_a_users_module_goes_to_its_device_once_in_a_run(run, monkeypatch):
    copies, network = [], nn.Linear(3, 2)

    def counted(model, **options):
        copies.append(model)
        return SharedModel(model, **options)

    monkeypatch.setattr(loading, "SharedModel", counted)
    rows = torch.rand(600, 3)
    for salt in (1, 2):
        embed = {"model": network, "version": "1", "salt": salt}
        data = run(tp.Pipeline(source=rows, steps={"load": {}, "embed": embed}))
        torch.testing.assert_close(data["embed"][:], network(rows).detach())
        assert len(copies) == salt
        network.bias.data += 1


def test_a_size_that_fits_is_kept_for_later_tasks_of_the_same_work():
    def tried(work, rows):
        sizes = []

        def short_of_memory(piece):
            sizes.append(len(piece))
            if piece.numel() > 8:
                raise torch.OutOfMemoryError
            return piece

        results = backoff.Backoff("step", work, CPU).map(short_of_memory, rows, 8)
        assert torch.equal(torch.cat([*results]), rows)
        return sizes

    assert tried("one", torch.rand(8, 4)) == [8, 4, 2, 2, 2, 2]
    assert tried("one", torch.rand(4, 4)) == [2, 2]
    assert tried("one", torch.rand(8, 1)) == [8]
    assert tried("other", torch.rand(4, 4)) == [4, 2, 2]
    with pytest.raises(tp.TensorprepError, match="with a single row"):
        tried("one", torch.rand(2, 9))


def test_normalise_backs_off(run, photos, monkeypatch):
    data = run(tp.Pipeline(source=photos, steps={"load": {}, "normalise": {}}))

    def short_of_memory(values, *statistics):
        if len(values) > 5:
            raise torch.OutOfMemoryError
        return standardise(values, *statistics)

    monkeypatch.setattr(normalising, "standardise", short_of_memory)
    found = data.transform([photos / name for name in data.ids])
    torch.testing.assert_close(found, data["normalise"][:])


class OnMps(torch.Tensor):
    """Says that it is on Apple's GPU, and like that has no float64."""

    device = torch.device("mps")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


class FakeMps(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and str(args[1]) == "mps":
            result = args[0].as_subclass(OnMps)
        else:
            result = func(*args, **kwargs or {})
        if isinstance(result, OnMps) and result.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64")
        return result


def test_mps_is_never_sent_float64(run):
    rows = torch.rand(8, 3, dtype=torch.float64)
    data = run(tp.Pipeline(source=rows, steps={"load": {}, "wide": lambda rows: rows.double()}))
    mean, std = torch.tensor([[2**40], [2]], dtype=torch.float64)
    with FakeMps():
        for dtype in (None, torch.float16):
            inputs, _ = next(iter(data.loader(None, "wide", device="mps", dtype=dtype)))
            assert (type(inputs), inputs.dtype) == (OnMps, dtype or torch.float32)
        scores = standardise(torch.tensor([2**40 + 4]).to("mps"), mean, std)
    assert (type(scores), scores.tolist()) == (OnMps, [2])


def test_augment_draws_on_the_cpu(run, photos):
    def noise(image):
        assert type(image) is torch.Tensor
        return image + torch.rand_like(image)

    steps = {
        "load": {"size": 8},
        "normalise": {},
        "augment": {"transforms": [noise], "eval": [noise]},
    }
    data = run(tp.Pipeline(source=photos, steps=steps))
    expected = data.transform(paths := [photos / name for name in data.ids])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            normalising,
            "standardise",
            lambda *given: torch.tensor(standardise(*given)).as_subclass(OnMps),
        )
        assert torch.equal(data.transform(paths), expected)
