"""Three ways to make more training rows: rotation, a pasted patch and adversarial noise.

Usage: python examples/own_steps.py FOLDER_OF_CLASS_FOLDERS
"""

import sys

import timm
import torch
from torch import Tensor
from torchvision.transforms import v2

import tensorprep as tp

classifier = timm.create_model("resnet18.a1_in1k", pretrained=True)
to_model = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@tp.step
def paste_patch(batch: Tensor, seeds: Tensor, side: int = 8) -> Tensor:
    """A white square, at a place that each row's seed decides."""
    for image, seed in zip(batch, seeds.tolist(), strict=True):
        generator = torch.Generator().manual_seed(seed)
        top, left = (torch.randint(n - side + 1, (), generator=generator) for n in image.shape[1:])
        image[:, top : top + side, left : left + side] = 255
    return batch


@tp.step
def fgsm(batch: Tensor, levels: int = 4) -> Tensor:
    """Move each pixel a few levels in the way that most weakens the classifier's answer."""
    images = (batch / 255).requires_grad_()
    logits = classifier(to_model(images))
    loss = torch.nn.functional.cross_entropy(logits, logits.argmax(1), reduction="sum")
    (gradient,) = torch.autograd.grad(loss, images)
    return (batch + levels * gradient.sign()).clamp(0, 255).to(torch.uint8)


def pipeline(folder: str) -> tp.Pipeline:
    steps = {
        "load": {"size": 96},
        "rotated": {"use": "augment", "transforms": v2.RandomRotation(30), "epochs": 3},
        "patched": {"use": paste_patch, "side": 16},
        "adversarial": {"use": fgsm, "input": "load"},
    }
    return tp.Pipeline(source=folder, steps=steps, loaders={"column": "patched"})


if __name__ == "__main__":
    print(tp.run(pipeline(sys.argv[1])))
