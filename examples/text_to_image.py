"""What a text-to-image model trains on: the latents of sharp photos, and their captions' states.

Usage: python examples/text_to_image.py FOLDER    (each NAME.jpg has captions in NAME.txt)
"""

import sys

import timm
import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import tensorprep as tp

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, text_encoder = (auto.from_pretrained(TEXT_MODEL) for auto in (AutoTokenizer, AutoModel))
# It stands where a diffusion model has its VAE, and also shrinks each side eightfold.
encoder = timm.create_model("resnet18.a1_in1k", True, features_only=True, out_indices=[2]).eval()


@tp.step(per_row=True)
def sharpness(image: Tensor) -> Tensor:
    """The variance of the Laplacian."""
    laplacian = torch.tensor([[[[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]]])
    return torch.conv2d(image.float().mean(0, keepdim=True), laplacian).var()


@tp.step(per_row=True)
@torch.no_grad()
def latent(image: Tensor, device: torch.device) -> Tensor:
    return encoder.to(device)(image[None] / 127.5 - 1)[0][0]


@tp.step(expand=True)
def captions(given: str | list[str]) -> list[str]:
    """Each line of a text is a caption, as is each item of a list."""
    lines = given.splitlines() if isinstance(given, str) else given
    return [line.strip() for line in lines if line.strip()]


@tp.step(per_row=True)
@torch.no_grad()
def states(caption: str, device: torch.device) -> Tensor:
    tokens = tokenizer(caption, truncation=True, return_tensors="pt").to(device)
    return text_encoder.to(device)(**tokens).last_hidden_state[0]


def pipeline(folder: str, least_sharpness: float = 500) -> tp.Pipeline:
    return tp.Pipeline(
        source={"path": folder, "fields": {"image": "**/*.jpg", "caption": "**/*.txt"}},
        steps={
            "image": {"use": "load", "size": 256, "buckets": 32},
            "sharpness": {"use": sharpness},
            "sharp": {"use": "filter", "min": least_sharpness},
            "latent": {"use": latent, "input": "image"},
            "caption": {"use": "load"},
            "captions": {"use": captions},
            "states": {"use": states},
        },
        loaders={
            "column": ["latent", "states"],
            "one_of": "captions",
            "bucket": "latent",
            "pad": {"states": 0},
            "batch_size": 8,
        },
    )


if __name__ == "__main__":
    inputs, _ = next(iter(tp.run(pipeline(sys.argv[1])).loader("train")))
    print(inputs["latent"].shape, inputs["states"].values.shape)
