"""The usual script: ImageFolder, timm's transform, a DataLoader and torch.save."""

import sys
import time

import timm
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

if __name__ == "__main__":
    device, workers = (sys.argv[2], int(sys.argv[3])) if sys.argv[2:] else ("cpu", 2)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval().to(device)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos = ImageFolder(sys.argv[1], transform)
    start = time.perf_counter()
    with torch.inference_mode():
        batches = DataLoader(photos, batch_size=32, num_workers=workers)
        embeddings = torch.cat([model(images.to(device)).cpu() for images, _ in batches])
    torch.save({"inputs": embeddings, "targets": torch.tensor(photos.targets)}, "script.pt")
    print(len(photos) / (time.perf_counter() - start))
