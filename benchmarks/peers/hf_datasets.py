"""Hugging Face datasets: an image folder, and a batched map with its cache."""

import sys

import datasets
import timm
import torch

model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def embed(batch: dict) -> dict:
    images = torch.stack([transform(image.convert("RGB")) for image in batch["image"]])
    with torch.inference_mode():
        return {"embedding": model(images).numpy()}


if __name__ == "__main__":
    files = {"train": f"{sys.argv[1]}/**"}
    photos = datasets.load_dataset("imagefolder", data_files=files, cache_dir="work/datasets")
    # Its hash of a model differs between processes, so the cache needs a name to be of use.
    train = photos["train"]
    fingerprint = f"resnet18-{train._fingerprint}"
    train.map(
        embed, batched=True, batch_size=32, remove_columns="image", new_fingerprint=fingerprint
    )
