"""Long texts, and the prompts of retrieval models."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import tensorprep as tp
from tensorprep.storage.batch import Batch
from tensorprep.tasks.models.pieces import Pieces, Window
from tests.helpers import counts, refused
from tests.tasks.models.tiny_models import TEXTS, saved, text_encoder

LIMIT = 12
HALVES = [" ".join(["cat"] * 8), " ".join(["dog"] * 8)]
LONG = " ".join(HALVES)
PROMPTS = {"query": "red ", "document": "a a "}
each_runtime = pytest.mark.parametrize("runtime", ["auto", "torch"])


def encoder(*added, **settings):
    model = SentenceTransformer(saved(*text_encoder(), folder="plain"), device="cpu", **settings)
    model.max_seq_length = LIMIT
    model.extend(added)
    model.save("model")
    return model


def embedding(texts, **settings):
    return tp.Pipeline(source=texts, steps={"load": {}, "embed": {"model": "./model"} | settings})


def assert_close(found, expected):
    torch.testing.assert_close(found, torch.as_tensor(expected), atol=1e-5, rtol=1e-4)


@each_runtime
def test_a_long_text_is_the_mean_of_its_pieces_unless_it_is_truncated(run, runtime):
    model, texts = encoder(), [*TEXTS, LONG]
    data = run(embedding(texts, runtime=runtime))
    assert_close(data["embed"][:3], model.encode(TEXTS))
    assert_close(data["embed"][3], model.encode(HALVES).mean(0))
    assert_close(data.transform(texts[::-1]), data["embed"][:].flip(0))
    cut = run(embedding(texts, runtime=runtime, truncate=True))
    assert counts(cut) == {"embed": 4}
    assert_close(cut["embed"][:], model.encode(texts))
    assert_close(cut.transform([LONG]), model.encode([LONG]))


def test_unit_vectors_stay_unit_vectors(run):
    mean = encoder(modules.Normalize()).encode(HALVES, convert_to_tensor=True).mean(0)
    assert_close(run(embedding([LONG], runtime="torch"))["embed"][0], mean / mean.norm())


@pytest.mark.parametrize("text", ["x" * 100, "a few words, " * 30, "y" * 90 + " z", "\u732b" * 41])
def test_pieces_fit_and_leave_nothing_out(text):
    pieces = Pieces(["short", text], Window(10, lambda texts: [len(t) + 2 for t in texts]))
    assert max(map(len, pieces.texts)) <= 8
    assert "".join(pieces.texts[1:]).replace(" ", "") == text.replace(" ", "")
    lengths = torch.tensor([[len(piece) * 10.0] for piece in pieces.texts])
    weighted = lengths[1:].square().sum() / lengths[1:].sum()
    assert_close(torch.tensor(pieces.averaged(lengths)), [[50], [weighted]])


@each_runtime
def test_only_long_texts_count_as_corrected_and_old_versions_truncate(run, runtime):
    model, data = encoder(), run(embedding(TEXTS, runtime=runtime))
    record, is_affected = data._run.steps["embed"], data._step("embed").correction()
    assert record.settings.keys() == {"weights", "precision"}
    fitting = "a " * (LIMIT - 2)
    assert not is_affected(Batch([*TEXTS, fitting]))
    assert is_affected(Batch([*TEXTS, fitting + "a"]))
    details = {name: value for name, value in record.details.items() if name != "in_pieces"}
    data._run.steps["embed"] = replace(record, details=details)
    assert_close(data.transform([LONG]), model.encode([LONG]))
    assert data._step("embed").correction() is None


def test_truncate_is_for_texts(photos):
    with refused("`truncate` is for text models"):
        tp.plan(tp.Pipeline(source=photos, steps={"load": {}, "embed": {"truncate": True}}))


def assert_searches_by(data, query, vector):
    cosines = torch.cosine_similarity(data["embed"][:], torch.as_tensor(vector)[None])
    found = dict(data.nearest(query, k=len(data)))
    assert_close(torch.tensor([found[name] for name in data.ids]), cosines)


@each_runtime
def test_rows_get_the_document_prompt_and_a_search_the_query_prompt(run, runtime):
    model = encoder(prompts=PROMPTS)
    data = run(embedding([*TEXTS, LONG], runtime=runtime))
    assert_close(data["embed"][:3], model.encode_document(TEXTS))
    assert_close(data["embed"][3], model.encode_document(HALVES).mean(0))
    assert_searches_by(data, "cat dog", model.encode_query("cat dog"))
    assert_close(data.transform(TEXTS), model.encode_document(TEXTS))


@pytest.mark.parametrize(
    ("settings", "prompt", "is_rekeyed"),
    [
        ({"prompts": {"query": "red "}}, "", False),
        ({"prompts": PROMPTS, "default_prompt_name": "document"}, "a a ", False),
        ({"prompts": {"query": "red "}, "default_prompt_name": "query"}, "", True),
        ({"prompts": {"query": "red ", "passage": "dog "}}, "dog ", True),
    ],
)
def test_the_key_changes_only_with_the_rows_prompt(run, settings, prompt, is_rekeyed):
    model, data = encoder(**settings), run(embedding(TEXTS, runtime="torch"))
    assert_close(data["embed"][:], model.encode(TEXTS, prompt=prompt))
    assert ("document" in data._run.steps["embed"].settings) == is_rekeyed
    assert_searches_by(data, "cat dog", model.encode_query("cat dog"))


def test_a_prompt_that_is_not_pooled(run):
    encoder(prompts=PROMPTS)
    config = Path("model/1_Pooling/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"include_prompt": False}))
    expected = SentenceTransformer("model").encode_document(TEXTS)
    assert_close(run(embedding(TEXTS))["embed"][:], expected)


@pytest.mark.parametrize("default", ["document", "query"])
def test_a_model_with_an_encoder_for_queries(run, default):
    def route(seed):
        first = modules.Transformer(
            saved(*text_encoder(seed), folder=f"{seed}"), max_seq_length=LIMIT
        )
        return [first, modules.Pooling(16)]

    router = modules.Router.for_query_document(route(1), route(2), default_route=default)
    (model := SentenceTransformer(modules=[router], device="cpu")).save("model")
    data = run(embedding([*TEXTS, LONG], runtime="torch"))
    assert_close(data["embed"][:3], model.encode_document(TEXTS))
    assert_close(data["embed"][3], model.encode_document(HALVES).mean(0))
    assert_searches_by(data, "cat dog", model.encode_query("cat dog"))
