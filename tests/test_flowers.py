import shutil
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from PIL import Image

import tensorprep as tp
from tests.helpers import RESNET18, counts, example, probe_accuracy


@pytest.mark.slow
def test_flowers_match_timm_and_train_a_classifier(run, real_data):
    data = run(tp.Pipeline(source={"path": real_data / "flowers", "profiles": False}))
    model = timm.create_model(f"hf-hub:{RESNET18}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = (transform(Image.open(real_data / "flowers" / i).convert("RGB")) for i in data.ids)
    with torch.no_grad():
        expected = torch.cat([model(image[None]) for image in images])
    cosine, accuracy = (
        torch.cosine_similarity(data["embed"][:], expected).min(),
        probe_accuracy(data),
    )
    print(f"lowest cosine {cosine:.6f}, accuracy {accuracy:.3f}")
    assert len(data) == 1000
    assert cosine >= 0.999
    assert accuracy >= 0.80

    for kind in ("zip", "tar"):
        source = {"path": shutil.make_archive(kind, kind, real_data / "flowers"), "profiles": False}
        packed = run(tp.Pipeline(source=source))
        assert (counts(packed), packed.version) == ({}, data.version)


@pytest.mark.slow
def test_the_example_curates_them_from_two_side_tables(run, real_data):
    own, folder = example("curate_flowers"), shutil.copytree(real_data / "flowers", "flowers")
    for path in sorted(Path(folder).glob("*/*.jpg"))[::2]:  # half of them will do
        path.unlink()
    own.write_tables(folder)
    data = run(own.pipeline(folder))
    meta, scores = data.meta.to_pandas(), pd.read_csv("scores.csv")
    assert (len(data), counts(data)) == ((scores["agreement"] > 0.01).sum(), {})
    assert 450 < len(data) < 500
    assert meta["photographer"].notna().all()
    assert meta.groupby("photographer")["split"].nunique().max() == 1
