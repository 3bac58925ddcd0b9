import shutil

import pytest
import timm
import torch
from PIL import Image

import tensorprep as tp
from tests.helpers import RESNET18, counts, probe_accuracy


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
