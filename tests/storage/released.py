"""What a release gave for the pipelines in a folder. Run there, with that release, to pin it."""

from pathlib import Path

import torch

import tensorprep as tp


def resumable(data):
    return data.loader("train", batch_size=3, seed=7)


def snapshot(data):
    columns = {name: data[name] for name in data.columns}
    loaders = data.loaders(batch_size=4)
    tables = {} if hasattr(data, "parents") else data._run.summary.get("tables", {})
    return {name: snapshot(data.table(name)) for name in tables} | {
        "facts": [data.version, data.ids, data.splits, data.classes, data.columns],
        "labels": data.labels,
        "columns": {
            name: [column.at_epoch(epoch)[:] for epoch in range(column.epochs or 1)]
            for name, column in columns.items()
        },
        "batches": {split: [*loader, *loader] for split, loader in loaders.items()},
    }


def interrupted(data):
    """A loader's state after one batch of its second epoch, and the batches that follow."""
    list(loader := resumable(data))
    next(batches := iter(loader))
    return {"state": loader.state_dict(), "rest": [*batches, *loader]}


if __name__ == "__main__":
    runs = {path.stem: tp.run(path, store="store") for path in sorted(Path().glob("*.yaml"))}
    pinned = {
        name: interrupted(run) | {"snapshot": snapshot(run), "rejected": run.summary["rejected"]}
        for name, run in runs.items()
    }
    torch.save(pinned, "pinned.pt")
