"""Train a segmentation network on images and masks that are flipped and cropped together.

Usage: python examples/segmentation.py FOLDER [MASKS]    (with images/NAME.jpg and MASKS/NAME.png)
"""

import sys
from collections.abc import Iterator

import torch
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

import tensorprep as tp

UNLABELLED = 255


def pipeline(folder: str, masks: str = "masks") -> tp.Pipeline:
    fields = {"image": "images/**/*.jpg", "mask": f"{masks}/**/*.png"}
    return tp.Pipeline(
        source={"path": folder, "fields": fields, "label": "none"},
        steps={
            "image": {"use": "load", "size": 160},
            "mask": {"use": "load"},
            "augment": {
                "input": ["image", "mask"],
                "transforms": ["RandomHorizontalFlip", {"RandomCrop": 128}],
                "eval": [{"CenterCrop": 128}],
                "epochs": 3,
            },
            "normalise": {"input": "augment.image"},
        },
        loaders={
            "column": "normalise",
            "target": "augment.mask",
            "batch_size": 8,
            "drop_last": True,
        },
    )


def losses(data, epochs: int = 3) -> Iterator[float]:
    """The mean of each epoch."""
    model = lraspp_mobilenet_v3_large(num_classes=UNLABELLED, weights_backbone=None)
    optimiser, loader = torch.optim.Adam(model.parameters(), lr=3e-3), data.loader("train")
    criterion = torch.nn.CrossEntropyLoss(ignore_index=UNLABELLED)
    for _ in range(epochs):
        total = 0.0
        for images, masks in loader:
            optimiser.zero_grad()
            (loss := criterion(model(images)["out"], masks)).backward()
            optimiser.step()
            total += loss.item()
        yield total / len(loader)


if __name__ == "__main__":
    print(*losses(tp.run(pipeline(*sys.argv[1:]))))
