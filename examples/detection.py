"""Train torchvision's Faster R-CNN or Mask R-CNN on boxes in COCO's, YOLO's or Pascal VOC's format.

Usage: python examples/detection.py FOLDER coco|yolo|voc [masks]
"""

import sys
from collections.abc import Iterator
from itertools import islice

import torch
from torchvision.models import detection

import tensorprep as tp


def pipeline(folder: str, kind: str, masks: bool = False) -> tp.Pipeline:
    flip = {"transforms": ["RandomHorizontalFlip"], "epochs": 2}
    return tp.Pipeline(
        source={"path": folder, "type": kind},
        steps={
            "image": {"use": "load", "size": "native"},
            "objects": {"use": "load", "masks": masks},
            "augment": {"input": ["image", "objects"], **flip},
        },
        loaders={"column": "augment.image", "target": "augment.objects", "batch_size": 2},
    )


def losses(data, masks: bool = False) -> Iterator[float]:
    build = detection.maskrcnn_resnet50_fpn if masks else detection.fasterrcnn_resnet50_fpn
    small = {"min_size": 160, "max_size": 256, "box_batch_size_per_image": 32}  # for a CPU
    model = build(num_classes=len(data.classes) + 1, weights_backbone=None, **small)
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for images, targets in data.loader("train"):
        optimiser.zero_grad()
        (loss := sum(model(images, targets).values())).backward()
        optimiser.step()
        yield loss.item()


if __name__ == "__main__":
    folder, kind, *masks = sys.argv[1:]
    print(*islice(losses(tp.run(pipeline(folder, kind, bool(masks))), bool(masks)), 10))
