"""The steady rates of resnet18 and of MiniLM in a run, beside the bare models'."""

import csv
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorprep as tp
from benchmarks.harness import interleaved, print_table, server
from benchmarks.photos import copy_photos
from tensorprep.storage.store import Store
from tensorprep.tasks.core.card import Card
from tensorprep.tasks.core.runtime.machine import usable_cores
from tensorprep.tasks.core.runtime.threads import map_in_order
from tensorprep.tasks.data.data import Data
from tensorprep.tasks.models.card import DEFAULT_TEXT_MODEL
from tensorprep.tasks.models.onnx.images import exported

MANY, FEW, TEXTS = 1000, 12, 5000
WAYS = {"fp32": {}, "fp32 in torch": {"runtime": "torch"}, "int8": {"precision": "int8"}}
if torch.cpu._is_avx512_bf16_supported():
    WAYS["bf16"] = {"precision": "bf16"}


def main(options: Namespace) -> None:
    with server():
        _images(options)
        if options.texts:
            _texts(options)


def _images(options: Namespace) -> None:
    """A run of a few photos has a run's fixed cost, so the difference is the steady work."""
    for count in (MANY, FEW):
        copy_photos(options.photos, Path(str(count)), count)
    first = _anew("fp32", str(FEW))
    images = first["normalise"][:4].contiguous()
    graph = exported(Card(**first._run.steps["embed"].model), images)
    work = {(way, n): partial(_anew, way, str(n)) for way in WAYS for n in (MANY, FEW)}
    batches = [images] * ((MANY - FEW) // len(images))
    bare = {"bare": lambda: [*map_in_order(graph, batches, usable_cores())]}
    seconds = interleaved(bare | work, options.rounds)
    rates = {way: (MANY - FEW) / (seconds[way, MANY] - seconds[way, FEW]) for way in WAYS}
    rates["the model alone"] = (MANY - FEW) / seconds["bare"]

    made = {way: _anew(way, str(MANY)) for way in WAYS}
    others = sorted(options.media.glob("annotated/**/*.jpg")) if options.media else []
    embeddings = {
        way: [data["embed"][:], *([data.transform(others)] if others else [])]
        for way, data in made.items()
    }
    rows: list[list[Any]] = []
    for way, rate in rates.items():
        rows.append([way, rate, f"{rate / rates['the model alone']:.0%}"])
        if own := embeddings.get(way):
            cosines = map(torch.cosine_similarity, own, embeddings["fp32 in torch"])
            rows[-1].append("; ".join(f"{c.mean():.4f}, {c.min():.4f}" for c in cosines))
            rows[-1].append(f"{_accuracy(own[0], made[way].labels):.1%}")
    cosine = f"mean and worst cosine; on {len(others)} other photos"
    print_table("resnet18", ["way", "images/s", "of the model alone", cosine, "classifier"], rows)


def _anew(way: str, source: str) -> Data:
    """The export and int8's calibration stay, since they are paid for once."""
    catalog = Store(store := f"{way} {source}").catalog
    for entry in [entry for of_step in catalog.by_step().values() for entry in of_step]:
        if entry.holds == "rows":
            catalog.remove(entry)
    steps = {"load": {}, "normalise": {}, "embed": WAYS[way]}
    return tp.run(tp.Pipeline(source=source, steps=steps), store=store, quiet=True)


def _accuracy(embeddings: torch.Tensor, labels: torch.Tensor) -> float:
    """Five-fold, since a test split of a hundred rows cannot tell one point."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score

    return cross_val_score(LogisticRegression(max_iter=2000), embeddings, labels).mean()


def _texts(options: Namespace) -> None:
    from sentence_transformers import SentenceTransformer

    with (options.texts / "banking77/train.csv").open(newline="") as file:
        texts = [*dict.fromkeys(row["text"].strip() for row in csv.DictReader(file))][:TEXTS]
    model, made = SentenceTransformer(DEFAULT_TEXT_MODEL, device="cpu"), {}

    def ours() -> None:
        shutil.rmtree("texts", ignore_errors=True)
        made["ours"] = tp.run(texts, store="texts", quiet=True)["embed"][:]

    def theirs() -> None:
        made["theirs"] = model.encode(texts, convert_to_tensor=True)

    seconds = interleaved({"a whole run": ours, "encode": theirs}, options.rounds)
    rows = [(name, len(texts) / own, seconds["encode"] / own) for name, own in seconds.items()]
    title = f"MiniLM; worst cosine {torch.cosine_similarity(*made.values()).min():.6f}"
    print_table(title, ["way", "texts/s", "times encode"], rows)
