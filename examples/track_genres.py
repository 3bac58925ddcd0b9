"""Predict a track's genre from a query on a music shop's database.

Usage: python examples/track_genres.py DATABASE    (Chinook, as a SQLite file)
"""

import sys

import torch
from torch import Tensor, nn

import tensorprep as tp

TRACKS = """
    select TrackId as track, AlbumId as album, Genre.Name as genre,
        Track.Name || coalesce(', by ' || Composer, '') as title, Milliseconds as length
    from Track join Genre using (GenreId)
    where GenreId in (select GenreId from Track group by GenreId having count(*) > 100)
    order by TrackId
"""


@tp.step
def side_by_side(meaning: Tensor, numbers: Tensor) -> Tensor:
    return torch.cat([meaning, numbers], dim=1)


def pipeline(database: str) -> tp.Pipeline:
    source = {
        "path": f"sqlite:///{database}",
        "query": TRACKS,
        "id": "track",
        "label": "genre",
        "group": "album",  # the tracks of an album would give each other away
        "fields": {"title": "title", "numbers": ["length"]},
    }
    steps = {
        "title": {"use": "load"},
        "meaning": {"use": "embed"},
        "numbers": {"use": "load"},
        "scaled": {"use": "normalise"},
        "features": {"use": side_by_side, "input": ["meaning", "scaled"]},
    }
    return tp.Pipeline(source=source, steps=steps, split={"train": 0.7, "test": 0.3})


def accuracy(data, epochs: int = 3) -> float:
    """Train a linear classifier, and return the share of test tracks that it gets right."""
    torch.manual_seed(0)
    model, loader = nn.Linear(data["features"].shape[1], len(data.classes)), data.loader("train")
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for inputs, genres in loader:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(inputs), genres).backward()
            optimiser.step()
    hits = [model(inputs).argmax(1) == genres for inputs, genres in data.loader("test")]
    return torch.cat(hits).float().mean().item()


if __name__ == "__main__":
    data = tp.run(pipeline(sys.argv[1]))
    tested = data.where("split = 'test'").labels
    commonest = tested.bincount().max() / len(tested)
    print(f"Accuracy {accuracy(data):.2f}; the commonest genre has {commonest:.2f}.")
