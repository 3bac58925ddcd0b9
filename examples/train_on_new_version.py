"""Train a classifier whenever a dataset gets a new version.

Usage: python examples/train_on_new_version.py NAME

First paste the two `export` lines that `tensorprep ui` prints.
"""

import sys

from prefect import flow
from prefect.events import DeploymentEventTrigger
from torch import nn, optim  # `serve` pickles the flow, which fails on the `torch` module itself

import tensorprep as tp


@flow(log_prints=True, flow_run_name="train {name}@{version}")
def train(name: str, version: str, store: str) -> None:
    data = tp.open(name, store=store, version=version)
    loader = data.loader("train")
    model = nn.Linear(next(iter(loader))[0][0].numel(), len(data.classes))
    optimiser = optim.Adam(model.parameters())
    for epoch in range(5):
        for inputs, targets in loader:
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs.flatten(1).float()), targets)
            loss.backward()
            optimiser.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    trigger = DeploymentEventTrigger(
        expect={"tensorprep.version.created"},
        match={"prefect.resource.id": f"tensorprep.dataset.{sys.argv[1]}"},
        parameters={key: f"{{{{ event.payload.{key} }}}}" for key in ("name", "version", "store")},
    )
    train.serve("on-new-version", triggers=[trigger])
