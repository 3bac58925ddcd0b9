"""Curate photos from two side tables: their credits, and a model's doubts about their labels.

Usage: python examples/curate_flowers.py FOLDER    (flower_photos, with its LICENSE.txt)
"""

import csv
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import tensorprep as tp


def write_tables(folder: str) -> None:
    """Write credits.csv from the licence, and scores.csv from a linear model's predictions."""
    licence = Path(folder, "LICENSE.txt").read_text()
    credits = re.findall(r"(\S+) CC-BY .*flickr.com/(?:people|photos)/([^/\s]+)", licence)
    _write("credits.csv", ["file", "photographer"], credits)

    data = tp.run(folder)
    model, labels = LogisticRegression(max_iter=1000), data.labels.numpy()
    chances = cross_val_predict(model, data["embed"].numpy(), labels, method="predict_proba")
    stems = [Path(name).stem for name in data.ids]  # a key needs neither folder nor suffix
    scores = zip(stems, chances[range(len(data)), labels].round(4), strict=True)
    _write("scores.csv", ["file", "agreement"], scores)


def pipeline(folder: str) -> tp.Pipeline:
    source = {
        "path": folder,
        "join": [{"path": "credits.csv", "key": "file"}, {"path": "scores.csv", "key": "file"}],
        "group": "photographer",  # nobody's photos are in both train and test
        "where": "agreement > 0.01",
    }
    return tp.Pipeline(name="curated", source=source)


def _write(path: str, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


if __name__ == "__main__":
    write_tables(sys.argv[1])
    data = tp.run(pipeline(sys.argv[1]))  # it computes nothing
    doubtful = data.where("label = 'roses' AND agreement < 0.5")
    print(f"{len(doubtful)} roses are still worth a look, such as:")
    print(*doubtful.meta.select(["id", "photographer", "agreement"]).to_pylist()[:3], sep="\n")
