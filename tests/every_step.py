"""Photos with captions, and a pipeline that has each kind of step that shapes a DAG."""

import torch

import tensorprep as tp
from tests.helpers import GPT2, write_photo

TABLES = ["chunk", "tiles", "corners"]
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
    write_photo(photo, picture, (16 + 8 * (picture % 3), 16))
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
    steps = {
        "image": {
            "use": "load",
            **({"size": "native"} if size == 4 else {"size": 16, "buckets": 8}),
        },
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
    fields = {"image": "**/*.png", "caption": "**/*.txt"}
    source = {"path": folder, "fields": fields}
    return tp.Pipeline(source=source, steps=steps, split={"train": 1}, max_rejected=0.9)
