"""Small models with random weights, saved as their libraries save them."""

import json
from pathlib import Path

import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file

import tensorprep as tp
from tests.helpers import write_photo

SQUARE = {"height": 32, "width": 32}
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
LAYERS |= {"num_attention_heads": 2}
VIT = LAYERS | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
TIMM_ARGUMENTS = {"channels": [8] * 4, "stem_width": 4}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog", "red"]
TEXTS = ["a cat", "a red dog", "dog"]


def shaped_photos(sizes=((90, 60), (50, 77), (40, 40), (21, 30))):
    for seed, size in enumerate(sizes):
        write_photo(f"shaped/{seed}.png", seed, size)
    return Path("shaped")


def opened(data, mode="RGB"):
    return [Image.open(f"shaped/{name}").convert(mode) for name in data.ids]


def embedding(source, model, load=None, **settings):
    """In torch, since an export takes longer than such a model's work."""
    embed = {"model": model, "runtime": "torch"} | settings
    return tp.Pipeline(source=source, steps={"load": load or {}, "normalise": {}, "embed": embed})


def assert_near(found, expected):
    """Measured against how far rows lie apart: a random network gives them much in common."""
    expected = expected.detach().flatten(1)
    spread = (expected - expected.mean(0)).norm()
    assert found.shape == expected.shape
    assert (found - expected).norm() < 0.05 * spread


def vit(**changes):
    torch.manual_seed(0)
    return hf.ViTModel(hf.ViTConfig(**VIT | changes)).eval()


def saved(*parts, folder="model"):
    for part in parts:
        part.save_pretrained(folder)
    return f"./{folder}"


def timm_network(seed=0, in_chans=3, **expected):
    torch.manual_seed(seed)
    expected = {"input_size": [in_chans, 32, 32], "crop_pct": 0.9} | expected
    expected = {"mean": [0.4] * in_chans, "std": [0.3] * in_chans} | expected
    return timm.create_model(
        "resnet10t",
        in_chans=in_chans,
        num_classes=0,
        pretrained_cfg_overlay=expected,
        **TIMM_ARGUMENTS,
    ).eval()


def saved_timm(network, folder="model"):
    expected = {k: v for k, v in network.pretrained_cfg.items() if k not in ("hf_hub_id", "url")}
    config = {"architecture": "resnet10t", "model_args": TIMM_ARGUMENTS, "pretrained_cfg": expected}
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), f"{folder}/model.safetensors")
    return f"./{folder}"


def by_timm(network, images):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return network(torch.stack([*map(transform, images)]))


def text_encoder(seed=0):
    torch.manual_seed(seed)
    tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    return hf.BertModel(hf.BertConfig(**LAYERS, vocab_size=len(WORDS))), tokenizer
