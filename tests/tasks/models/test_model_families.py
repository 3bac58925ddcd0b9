"""Each family gets the input that its library gives it, or is refused with the reason."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import tensorprep as tp
from tests.helpers import refused, write_photo
from tests.tasks.models.tiny_models import (
    LAYERS,
    SQUARE,
    TEXTS,
    VIT,
    assert_near,
    by_timm,
    embedding,
    opened,
    saved,
    saved_timm,
    shaped_photos,
    text_encoder,
    timm_network,
    vit,
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def pixels(processor, images):
    return processor(images, return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": SQUARE}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
        ("EfficientNet", {"size": SQUARE, "include_top": True}),
        slow("EfficientNet", {"size": SQUARE, "include_top": False, "rescale_offset": True}),
        slow("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": SQUARE, "crop_pct": 0.8}),
        slow("Donut", {"size": SQUARE}),
        slow("Owlv2", {"size": SQUARE}),
        slow("Perceiver", {"size": SQUARE, "crop_size": {"height": 40, "width": 40}}),
        slow("ViT", {"size": SQUARE, "do_rescale": False}),
        slow("ViT", {"size": SQUARE, "rescale_factor": 1 / 127.5}),
        slow("ViT", {"size": SQUARE, "image_mean": 0.4, "image_std": 0.2}),
        slow("CLIP", {"do_resize": False, "crop_size": SQUARE}),
    ],
)
def test_processors(run, family, settings):
    name = saved(model := vit(), getattr(hf, f"{family}ImageProcessor")(**settings))
    data = run(embedding(shaped_photos(), name))
    given = pixels(hf.AutoImageProcessor.from_pretrained(name), opened(data))
    as_rgb = given.flip(1) if family == "MobileViT" else given
    assert_near(data["normalise"][:].flatten(1), as_rgb)
    expected = model(given).pooler_output
    assert_near(data["embed"][:], expected)
    assert_near(data.transform(opened(data)), expected)
    assert data["load"][:].dtype == torch.uint8


def test_a_processor_also_loads_arrays_but_yields_to_a_size(run):
    model = vit()
    processor = hf.LevitImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    name, arrays = saved(model, processor), np.random.default_rng(0).integers(0, 256, (4, 9, 12, 3))
    images = [*map(Image.fromarray, arrays := arrays.astype(np.uint8))]
    expected = model(pixels(processor, images)).pooler_output
    assert_near(run(embedding(arrays, name))["embed"][:], expected)
    assert tp.plan(embedding(arrays, name, {"size": 32}))["steps"]["load"]["computed"] == 0
    assert tp.plan(embedding(arrays, name, {"size": 40}))["steps"]["load"]["computed"] == 4
    with refused("Give it uint8 images, or set `size:`"):
        tp.plan(embedding(arrays.transpose(0, 3, 1, 2).astype(np.float32), name))
    shared = embedding(arrays, name).steps | {
        "other": {"use": "embed", "input": "normalise", "model": saved_timm(timm_network(), "t")}
    }
    with refused("Give it a step of its own"):
        tp.plan(tp.Pipeline(source=arrays, steps=shared))


@pytest.mark.slow
def test_a_processor_that_keeps_each_size(run):
    model, processor = vit(), hf.ViTImageProcessor(size=SQUARE, do_resize=False)
    name = saved(model, processor)
    data = run(embedding(shaped_photos([(32, 32)] * 3), name))
    assert_near(data["embed"][:], model(pixels(processor, opened(data))).pooler_output)
    write_photo("shaped/wide.png", 9, (48, 32))
    write_photo("shaped/strip.png", 9, (500, 2))
    with refused(r"gives wide.png the shape \[3, 32, 48\].* Set `size:`"):
        run(embedding("shaped", name))
    assert len(run(embedding("shaped", name, {"size": 32}))) == 5


def test_a_model_without_a_class_token_is_averaged(run):
    model, processor = hf.IJepaModel(hf.IJepaConfig(**VIT)), hf.ViTImageProcessor(size=SQUARE)
    data = run(embedding(shaped_photos(), saved(model, processor)))
    assert_near(data["embed"][:], model(pixels(processor, opened(data))).last_hidden_state.mean(1))


@pytest.mark.parametrize("runtime", ["torch", slow("auto")])
def test_a_masked_autoencoder_sees_all_patches(run, runtime):
    model, processor = hf.ViTMAEModel(hf.ViTMAEConfig(**VIT)), hf.ViTImageProcessor(size=SQUARE)
    data = run(embedding(shaped_photos(), name := saved(model, processor), runtime=runtime))
    whole = hf.AutoModel.from_pretrained(name, mask_ratio=0.0)
    assert_near(data["embed"][:], whole(pixels(processor, opened(data))).last_hidden_state[:, 0])
    assert torch.equal(data.transform(opened(data)), data.transform(opened(data)))


def test_a_model_that_does_not_repeat_is_refused():
    config = hf.ViTConfig(**VIT)
    name, forward = saved(vit(), hf.ViTImageProcessor(size=SQUARE)), hf.ViTModel.forward

    def noisy(self, pixel_values):
        return forward(self, pixel_values + torch.randn(config.image_size))

    with pytest.MonkeyPatch.context() as patch, refused("another result each time"):
        patch.setattr(hf.ViTModel, "forward", noisy)
        tp.plan(embedding(shaped_photos(), name))


@pytest.mark.slow
def test_a_folder_saved_by_clips_processor(run):
    model = hf.CLIPModel(hf.CLIPConfig(text_config=LAYERS, vision_config=VIT, projection_dim=8))
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    name = saved(model, hf.CLIPProcessor(images, hf.CLIPTokenizer()))
    assert not Path(name, "preprocessor_config.json").exists()
    data = run(embedding(shaped_photos(), name))
    assert_near(
        data["embed"][:], model.get_image_features(pixels(images, opened(data))).pooler_output
    )


def test_siglip2_keeps_each_aspect_ratio(run):
    vision = LAYERS | {"patch_size": 4, "num_patches": 36}
    model = hf.Siglip2Model(hf.Siglip2Config(text_config=LAYERS, vision_config=vision)).eval()
    name = saved(model, hf.Siglip2ImageProcessor(patch_size=4, max_num_patches=36))
    data, processor = run(shaped_photos(), model=name), hf.AutoImageProcessor.from_pretrained(name)
    expected = model.get_image_features(**processor(opened(data), return_tensors="pt"))
    torch.testing.assert_close(data["embed"][:], expected.pooler_output, atol=1e-4, rtol=1e-4)
    with refused("Remove `size` from 'load'"):
        tp.plan(embedding("shaped", name, {"size": 32}))
    steps = {
        "load": {},
        "augment": {"transforms": "RandomHorizontalFlip"},
        "embed": {"model": name},
    }
    with refused("no picture for 'augment' to change"):
        tp.plan(tp.Pipeline(source="shaped", steps=steps))


@pytest.mark.slow
def test_perceivers_and_donuts_encoders(run):
    sizes = {"num_latents": 4, "d_latents": 16, "d_model": 261, "num_blocks": 1}
    config = hf.PerceiverConfig(
        **sizes, num_self_attends_per_block=1, num_cross_attention_heads=1, initializer_range=0.2
    )
    model = hf.PerceiverForImageClassificationFourier(config).eval()
    data = run(embedding(shaped_photos(), saved(model, processor := hf.PerceiverImageProcessor())))
    states = model.perceiver(pixels(processor, opened(data))).last_hidden_state
    assert_near(data["embed"][:], states.mean(1))

    swin = hf.DonutSwinConfig(image_size=32, embed_dim=8, depths=[1], num_heads=[2], window_size=4)
    both = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(swin, hf.BertConfig(**LAYERS))
    model, processor = (
        hf.VisionEncoderDecoderModel(both).eval(),
        hf.DonutImageProcessor(size=SQUARE),
    )
    data = run(embedding("shaped", saved(model, processor, folder="donut")))
    assert_near(data["embed"][:], model.encoder(pixels(processor, opened(data))).pooler_output)


@pytest.mark.parametrize(
    ("expected", "mode"),
    [
        ({"crop_mode": "border"}, "RGB"),
        slow({"crop_pct": 1.15}, "RGB"),
        slow({"in_chans": 1}, "L"),
    ],
)
@pytest.mark.parametrize(
    "given", [saved_timm, slow(lambda network: network)], ids=["folder", "own"]
)
def test_timms_transforms(run, expected, mode, given):
    network = timm_network(**expected)
    data = run(embedding(shaped_photos(), given(network)))
    assert_near(data["embed"][:], by_timm(network, opened(data, mode)))


def test_a_training_checkpoint_gives_its_moving_average(run):
    raw, averaged = timm_network(1), timm_network(2)
    parts = {"state_dict": raw.state_dict(), "state_dict_ema": averaged.state_dict()}
    for flags in ({}, {"args": argparse.Namespace(lr=0.1)}):
        torch.save(parts | flags, "last.pth.tar")
        data = run(embedding(shaped_photos(), saved_timm(raw), weights="last.pth.tar"))
        assert_near(data["embed"][:], by_timm(averaged, opened(data)))


def test_the_key_covers_the_file_that_is_loaded(run):
    name = saved_timm(timm_network())
    Path(name, "model.safetensors").rename(f"{name}/model_ema.safetensors")
    for seed in (1, 2):
        torch.save((network := timm_network(seed)).state_dict(), f"{name}/pytorch_model.bin")
        data = run(embedding(shaped_photos(), name))
        assert_near(data["embed"][:], by_timm(network, opened(data)))


@pytest.mark.parametrize("library", ["timm", "sentence-transformers"])
def test_weights_of_other_names_are_refused(library):
    source = shaped_photos() if library == "timm" else TEXTS
    if library == "timm":
        saved_timm(timm_network())
    else:
        SentenceTransformer(saved(*text_encoder(), folder="plain")).save("model")
    state = {f"student.{k}": v.clone() for k, v in load_file("model/model.safetensors").items()}
    save_file(state, "model/model.safetensors", {"format": "pt"})
    with refused("lacks weights for"):
        tp.plan(source, model="model")


@pytest.mark.slow
def test_the_key_covers_a_routers_folders(run):
    def router(seed):
        encoders = (saved(*text_encoder(s), folder=f"encoder{s}") for s in (0, seed))
        routes = ([modules.Transformer(name), modules.Pooling(16)] for name in encoders)
        return SentenceTransformer(modules=[modules.Router.for_query_document(*routes)])

    for seed in (1, 2):
        (model := router(seed)).save("model")
        assert_near(
            run(TEXTS, model="model")["embed"][:], model.encode(TEXTS, convert_to_tensor=True)
        )


def test_static_embeddings(run):
    static = modules.StaticEmbedding(text_encoder()[1], embedding_dim=8)
    (model := SentenceTransformer(modules=[static])).save("model")
    assert_near(run(TEXTS, model="model")["embed"][:], model.encode(TEXTS, convert_to_tensor=True))


@pytest.fixture
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    (folder := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    return folder


@pytest.mark.slow
def test_a_timm_model_that_is_not_on_the_hub(run, checkpoints):
    network = timm.create_model("gcvit_xxtiny").eval()
    torch.save(network.state_dict(), checkpoints / Path(network.pretrained_cfg["url"]).name)
    network.reset_classifier(0)
    data = run(embedding(shaped_photos(), "timm/gcvit_xxtiny"))
    assert_near(data["embed"][:], by_timm(network, opened(data)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "head"), [("mnasnet0_5", "classifier"), ("vit_b_32", "heads")])
def test_torchvisions_older_checkpoints(run, checkpoints, name, head):
    preset, network = (
        torchvision.models.get_model_weights(name).DEFAULT,
        torchvision.models.get_model(name),
    )
    for layer in network.modules():
        layer.momentum = 1.0
    network(torch.randn(2, 3, 224, 224))  # untrained statistics would shrink all values to nothing
    state = network.state_dict()
    for key in [key for key in state if ".mlp." in key]:
        state[key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2")] = state.pop(
            key
        )
    torch.save(state, checkpoints / Path(preset.url).name)
    network.set_submodule(head, torch.nn.Identity())
    data = run(embedding(shaped_photos(), f"torchvision/{name}"))
    batch = torch.stack([*map(preset.transforms(), opened(data))])
    assert_near(data["embed"][:], network.eval()(batch))
