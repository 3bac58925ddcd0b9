"""Rows with each kind of field, and a pipeline that has each kind of step that shapes a DAG."""

import numpy as np
import torch

import tensorprep as tp
from tests.helpers import GPT2, write_photo
from tests.media import grey_frames, write_video, write_voc

TABLES = ["chunk", "tiles", "corners", "frames", "windows"]
SENTENCES = [
    "We few.",
    "Once more.",
    "Cry havoc now.",
    "Out, spot.",
    "To be or not.",
    "Exit, bear.",
]


def write_row(photo, picture, caption):
    """`picture` and `caption` are numbers. Captions from 100 on pass all steps."""
    write_photo(photo, picture, size := (16 + 8 * (picture % 3), 16))
    np.save(photo.with_suffix(".npy"), np.eye(*size[::-1], caption % 5, np.uint8))
    boxes = [(f"class {(caption + at) % 7}", [at, 1, 9, 9 + at]) for at in range(caption % 3)]
    write_voc(photo.with_suffix(".xml"), boxes, size)
    frames = grey_frames(2 + picture % 4, caption % 9, (16, 16))
    write_video(photo.with_suffix(".mp4"), frames, hertz=200 + picture)
    own = [SENTENCES[(caption + at) % 6] for at in range(1 + caption % 4)]
    photo.with_suffix(".txt").write_text(
        " ".join(own + [f"Speech {caption} ends."] * (caption > 9))
    )


@tp.step(per_row=True)
def measure(caption):
    if caption.startswith("Out"):
        raise tp.Reject("it is a curse")
    return {"length": len(caption), "codes": torch.tensor([*caption.encode()])}


def sizes(texts, gain):
    return torch.tensor([[len(text), ord(text[0]) * gain] for text in texts]).float()


@tp.step(expand=True)
def corners(image, codes):
    yield from (image[:, :side, :side] for side in range(1, 1 + len(codes) % 3))


@tp.step(per_row=True)
def join(text, tiles, labels):
    return torch.cat([text, tiles.flatten()[:4], labels[None]])


def pipeline(folder, size=4, keep=True, epochs=0, gain=1):
    """The arguments are what a history varies."""
    flips = {"transforms": "RandomHorizontalFlip", "epochs": 1 + epochs}
    steps = {
        "image": {
            "use": "load",
            **({"size": "native"} if size == 4 else {"size": 16, "buckets": 8}),
        },
        "mask": {"use": "load", "keep": keep},
        "objects": {"use": "load"},
        "augment": {"input": ["image", "mask", "objects"], **flips},
        "video": {"use": "load"},
        "frames": {"per_second": 5, "size": size},
        "sound": {"use": "load", "rate": 4000},
        "windows": {"seconds": 0.25},
        "spectrogram": {"mels": 2 + gain},
        "caption": {"use": "load", "keep": keep},
        "measure": {"use": measure},
        "filter": {"input": "measure.length", "min": 7 * epochs + 5},
        "tokenise": {"input": "caption", "model": GPT2},
        "chunk": {"input": "caption", "model": GPT2, "tokens": 8},
        "sizes": {"use": sizes, "gain": gain},
        "text": {"use": "pool"},
        "corners": {"use": corners, "input": ["image", "measure.codes"]},
        "tiles": {"input": "image", "size": 16},
        "pool": {},
        "join": {"use": join, "input": ["text", "pool"]},
        "dedupe": {"similarity": 1},
        "normalise": {},
    }
    fields = {"image": "**/*.png", "caption": "**/*.txt", "mask": "**/*.npy"}
    fields |= {"objects": "**/*.xml", "video": "**/*.mp4"}
    fields["sound"] = {"files": "**/*.mp4", "as": "audio"}
    source = {"path": folder, "fields": fields}
    return tp.Pipeline(source=source, steps=steps, split={"train": 1}, max_rejected=0.9)
