"""CocoIndex: a memoised component for each file, and a model that loads when it is needed."""

import io
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import cocoindex as coco
from cocoindex.connectors import localfs
from cocoindex.resources.file import PatternFilePathMatcher


@cache
def embedder() -> Callable[[list[bytes]], list[bytes]]:
    import timm
    import torch
    from PIL import Image

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def run(files: list[bytes]) -> list[bytes]:
        images = [transform(Image.open(io.BytesIO(file)).convert("RGB")) for file in files]
        with torch.inference_mode():
            return [row.tobytes() for row in model(torch.stack(images)).numpy()]

    return run


@coco.fn.as_async(batching=True, max_batch_size=32)
def embed(files: list[bytes]) -> list[bytes]:
    return embedder()(files)


@coco.fn(memo=True)
async def process(file: localfs.File) -> None:
    target = Path("work/embeddings", f"{file.file_path.path}.bin")
    localfs.declare_file(target, await embed(await file.read()), create_parent_dirs=True)


@coco.fn
async def everything(folder: Path) -> None:
    images = PatternFilePathMatcher(included_patterns=["**/*.jpg", "**/*.jpeg", "**/*.png"])
    files = localfs.walk_dir(folder, recursive=True, path_matcher=images)
    await coco.mount_each(process, files.items())


if __name__ == "__main__":
    os.environ["COCOINDEX_DB"] = "work/cocoindex"
    coco.App("photos", everything, folder=Path(sys.argv[1])).update_blocking()
