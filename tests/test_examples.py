"""The examples, on public data. Each edit computes what depends on it, and no more."""

import json
import os
import random
import shutil
import sqlite3
import statistics
from itertools import islice
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer

from tests.helpers import GPT2, MINILM, counts, example

pytestmark = pytest.mark.slow
# Embedding all 233 takes a quarter of an hour on two cores.
SPEECHES_EMBEDDED = int(os.environ.get("TENSORPREP_TEST_SPEECHES", "7"))


@pytest.fixture
def coco(real_data):
    """Photos with caption files, and a row of facts for each."""
    rows, source = [], real_data / "annotated/coco"
    Path("coco").mkdir()
    for part in ("train2017", "val2017"):
        facts = json.loads((source / f"annotations/captions_{part}.json").read_text())
        captions = {each["image_id"]: each["caption"].strip() for each in facts["annotations"]}
        for image in facts["images"]:
            photo = Path(shutil.copy(source / part / image["file_name"], "coco"))
            photo.with_suffix(".txt").write_text(caption := captions[image["id"]])
            row = {name: image[name] for name in ("file_name", "width", "height")}
            rows.append(row | {"caption": caption, "label": f"licence {image['license']}"})
    return pd.DataFrame(rows)


def test_text_to_image(run, coco):
    own = example("text_to_image")
    data = run(own.pipeline("coco"))
    assert 0 < data.summary["filtered"] == 33 - len(data) < 25
    assert counts(data) == dict.fromkeys(["image", "sharpness", "sharp"], 33) | dict.fromkeys(
        ["latent", "caption", "captions", "states"], len(data)
    )
    for row in map(data.row, data.ids[:3]):
        caption = Path("coco", row["id"]).with_suffix(".txt").read_text()
        torch.testing.assert_close(row["latent"], own.latent(row["image"], "cpu"))
        states = data.table("captions").row(f"{row['id']}#0")["states"]
        torch.testing.assert_close(states, own.states(caption.strip(), "cpu"))
    batches = [inputs for inputs, _ in data.loader("train")]
    assert sum(len(batch["states"].values) for batch in batches) == data.splits.count("train")
    assert len({batch["latent"].shape[2:] for batch in batches}) > 1

    Path("coco", data.ids[0]).with_suffix(".txt").write_text("A giraffe reads.\nIt is tall.\n")
    assert counts(run(own.pipeline("coco"))) == {"caption": 1, "captions": 1, "states": 2}
    looser = run(own.pipeline("coco", 200))
    assert len(looser) > len(data)
    below = ["latent", "caption", "captions", "states"]
    assert counts(looser) == dict.fromkeys(below, len(looser) - len(data))
    tighter = run(own.pipeline("coco", 1000))
    assert (counts(tighter), len(tighter) < len(data)) == ({}, True)
    assert tighter["sharpness"][:].min() >= 1000


def test_language_model(run, real_data):
    own, tokenizer = example("language_model"), AutoTokenizer.from_pretrained(GPT2)
    shutil.copytree(real_data / "text/speeches", "speeches")
    data = run(own.pipeline("speeches"))
    assert len(data) == 233
    assert [row.tolist() for row in data["tokens"]] == tokenizer(data["load"][:])["input_ids"]

    segments = torch.cat([packed.segments for packed, _ in data.loader("train")])
    assert (segments > 0).sum() == sum(len(row) + 1 for row, _ in data.dataset("train"))
    padding = (segments == 0).float().mean()
    losses = list(own.losses(islice(data.loader("train"), 3)))
    print(f"{segments.shape} slots, {padding:.3%} of them padding; losses {losses}")
    assert padding < 0.02
    assert all(2 < loss < 5 for loss in losses)  # tokens in a wrong order give 8 or more

    Path("speeches/2100_ada_quill_n.txt").write_text("The state of the union is strong.")
    assert counts(run(own.pipeline("speeches"))) == {"load": 1, "tokens": 1}


def test_retrieval(run, real_data):
    own, draws = example("retrieval"), random.Random(0)
    Path("speeches").mkdir()
    for speech in sorted(real_data.glob("text/speeches/*.txt"))[:SPEECHES_EMBEDDED]:
        shutil.copy(speech, "speeches")
    data = run(own.pipeline("speeches"))
    chunks = data.table("chunk")
    assert max(map(len, AutoTokenizer.from_pretrained(MINILM)(chunks["chunk"][:]).input_ids)) <= 256
    is_first = torch.tensor([parent == data.ids[0] for parent in chunks.parents])
    torch.testing.assert_close(data["pool"][0], chunks["embed"][is_first].mean(0))

    embedded = []
    for number in range(9):
        speech = Path("speeches", draws.choice(data.ids))
        sentences = speech.read_text().split(". ")
        added = f"We have planted {number} lemon trees on the moon"
        sentences.insert(draws.randrange(len(sentences)), added)
        speech.write_text(". ".join(sentences))
        made = counts(run(own.pipeline("speeches")))
        embedded.append(made.pop("embed"))
        assert made == {"load": 1, "chunk": 1, "pool": 1}
    print(f"{len(chunks):,} chunks; embedded again after each edit: {embedded}")
    assert statistics.median(embedded) <= 3
    assert "lemon trees" in own.answer("speeches", "Where do the lemon trees grow?")[1]


def test_mixed_table(run, coco):
    own = example("mixed_table")
    coco.to_csv("coco/photos.csv", index=False)
    data = run(own.pipeline("coco/photos.csv"))
    assert data["joined"].shape == (33, 512 + 384 + 2)
    assert data["note"][:] == coco["caption"].tolist()
    assert data.stats("scaled")["features"] == ["width", "height"]
    parts = [data[name][:] for name in ("looks", "meaning", "scaled")]
    assert torch.equal(data["joined"][:], torch.cat(parts, dim=1))

    coco.loc[3, "width"] = 12345
    coco.to_csv("coco/photos.csv", index=False)
    changed = run(own.pipeline("coco/photos.csv"))
    assert counts(changed).keys() == {"numbers", "scaled", "joined"}
    assert changed["joined"][3][-2] > 3


def test_label_by_service(run, real_data, service, monkeypatch):
    own, file = example("label_by_service"), real_data / "text/banking77/test.csv"
    pd.read_csv(file).iloc[::100].to_csv("questions.csv", index=False)
    intents = pd.read_csv("questions.csv")["category"].tolist()
    service.sample = lambda _: json.dumps({"intent": random.choice(intents)})
    for key in ("sk-first", "sk-second"):
        monkeypatch.setenv("OPENAI_API_KEY", key)
        data = run(own.pipeline("questions.csv", service.url, "any"))
        assert service.calls.total() == len(data) == 31
    given = [json.loads(service.answers[text][0])["intent"] for text in data["load"][:]]
    assert data["intent"][:] == given


@pytest.mark.slow
def test_track_genres(run, real_data):
    own = example("track_genres")
    shutil.copyfile(real_data / "tables/chinook/chinook.sqlite", "shop.db")
    data = run(own.pipeline("shop.db"))
    tested = data.where("split = 'test'").labels
    assert own.accuracy(data) > tested.bincount().max() / len(tested) + 0.05
    with sqlite3.connect("shop.db") as database:
        database.execute("update Track set Name = 'Another title' where TrackId = 1")
    assert counts(run(own.pipeline("shop.db"))) == {"title": 1, "meaning": 1, "features": 1}


@pytest.mark.slow
def test_forecasting(run, real_data):
    own = example("forecasting")
    learnt, repeated = own.errors(run(own.pipeline(real_data / "tables/weather/weather.csv")))
    assert learnt < repeated
