import numpy as np
import pytest
import torch
from PIL import Image

import tensorprep as tp
from tests.helpers import GPT2, command, refused, small, write_lines


def test_it_is_exact_across_blocks(run):
    vectors = torch.randn(5000, 512, generator=torch.Generator().manual_seed(0))
    vectors[7], vectors[8, 0], vectors[4000] = 0, torch.nan, vectors[3] * 2
    data = run(tp.Pipeline(source=vectors, steps={"load": {}}))
    exact = torch.cosine_similarity(vectors.double(), vectors[20:21] + 1).nan_to_num(-2).topk(9)
    for query in (vectors[20] + 1, (vectors[20:21] + 1).numpy(), (vectors[20] + 1).tolist()):
        ids, cosines = zip(*data.nearest(query, k=9), strict=True)
        assert [*map(int, ids)] == exact.indices.tolist()
        assert cosines == pytest.approx(exact.values.tolist(), abs=1e-5)
    assert data.nearest("3", k=1) == [("4000", pytest.approx(1))]
    assert len(data.nearest("3", k=10_000)) == 4998
    np.save("query.npy", vectors[9])
    for query in ("query.npy", str(vectors[9].tolist())):
        assert command("search", "data", query)["rows"][0]["id"] == "9"
    for query, message in [("7", "all zeros"), ("red", "neither a row's id"), ([1, 2], "shape")]:
        with refused(message):
            data.nearest(query)


@pytest.mark.slow
def test_each_query_finds_the_column_of_its_field(run, photos):
    captions = {"cat": "a purring kitten, number", "dog": "a barking puppy, number"}
    for path in photos.glob("*/*.png"):
        path.with_suffix(".txt").write_text(f"{captions[path.parent.name]} {path.stem}")
    steps = {"image": {"use": "load", "size": 32}, "embed": {}}
    steps |= {"caption": {"use": "load"}, "meaning": {"use": "embed"}}
    source = {"path": photos, "fields": {"image": "**/*.png", "caption": "**/*.txt"}}
    data, file = run(tp.Pipeline(source=source, steps=steps)), photos / "dog/0003.png"
    for query in (file, str(file), Image.open(file), file.read_bytes()):
        assert data.nearest(query)[0] == ("dog/0003.png", pytest.approx(1))
    assert data.nearest(file.with_suffix(".txt"))[0] == ("dog/0003.png", pytest.approx(1))
    rows = command("search", "photos", "a small cat", "-k", 12)["rows"]
    assert {row["label"] for row in rows} == {"cat"}
    with refused("neither a row's id nor a file"):
        data.nearest("dog/mistyped.png")
    with refused("Choose from: embed, meaning"):
        data.nearest("dog/0003.png", column="image")


def test_a_tables_row(run):
    lines = [f"{n},{n * n % 7},{'ab'[n % 2]}" for n in range(30)]
    data = run(write_lines("t.csv", ["x,y,kind", *lines]))
    assert data.nearest({"x": 4, "y": 2, "kind": "a"})[0] == ("4", pytest.approx(1))
    assert data.nearest(4) == data.nearest("4")


@pytest.mark.slow
def test_images_by_their_description(run, photos):
    import transformers as hf

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    text = sizes | {"vocab_size": 50257, "eos_token_id": 50256}
    vision = sizes | {"image_size": 32, "patch_size": 16}
    model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision)).eval()
    processor = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    for part in (model, processor):
        part.save_pretrained("clip")
    data = run(small(photos, embed={"model": "./clip"}))
    with refused("tokenizer"):
        data.nearest("a red bird")
    tokenizer = hf.AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")
    tokenizer.save_pretrained("clip")
    data = run(small(photos, embed={"model": "./clip"}))
    tokens = tokenizer([words := "a red bird<|endoftext|>"], return_tensors="pt")
    scores = model(**tokens, pixel_values=data["normalise"][:]).logits_per_text[0]
    best = (scores / model.logit_scale.exp()).max(0)
    expected = data.ids[best.indices], pytest.approx(best.values.item(), abs=1e-4)
    assert data.nearest(words)[0] == expected


def test_children(run):
    @tp.step(expand=True)
    def both(row):
        return [row, -row]

    data = run(tp.Pipeline(source=torch.eye(3) + 1, steps={"load": {}, "both": both}))
    assert {name for name, _ in data.nearest("0#1", k=2, column="both")} == {"1#1", "2#1"}
    with refused("another table"):
        data.nearest("0#1")
