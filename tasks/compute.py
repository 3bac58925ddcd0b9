"""The bodies of the tasks that compute: plain functions, which know nothing of Prefect."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import cast

import numpy as np

from tensorprep.storage.keys import as_keys, find
from tensorprep.storage.writer import Origin, RowWriter, write_params
from tensorprep.tasks.devices import processor
from tensorprep.tasks.numerics import standard_numerics
from tensorprep.tasks.producer import Producer
from tensorprep.tasks.steps.engines import Calibration
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.normalise import Moments
from tensorprep.tasks.steps.operations import normalise_params, tensor_input
from tensorprep.tasks.steps.tabular import TableFit
from tensorprep.tasks.work import Context, Work


def compute_rows(context: Context, work: Work) -> None:
    """Store a step's output for some rows. What is finished is kept, whatever happens."""
    node, ledger = work.node, context.ledger
    with _accounted(context, node):
        work = without_rejected(context, work)
        if node.view:
            if not node.fit and not context.store.catalog.sound(node.kind, node.key, "params"):
                write_params(
                    context.store, _origin(context, node), normalise_params(node, context.store)
                )
            ledger.add(node.name, work.keys())
            return
        # An earlier try, or another run, may have stored some of them since the plan was made.
        work = work[context.store.catalog.locate(node.kind, node.key, work.keys()).files < 0]
        if not len(work):
            return
        producer = Producer(context, work, compute=True)
        writer = RowWriter(context.store, _origin(context, node))
        try:
            with closing(producer.batches()) as batches:
                for done, batch in batches:
                    writer.add(done.keys(), batch)
                    _count(context, producer, done)
        finally:
            writer.flush()


def fit_params(context: Context, work: Work) -> None:
    """Fit a step on the training rows in `work`."""
    node = work.node
    with _accounted(context, node):
        inputs = replace(work, node=cast(Node, node.parent))
        producer, seen = Producer(context, inputs, compute=False), 0
        fit = _fitter(context, node)
        with closing(producer.batches()) as batches:
            for done, batch in batches:
                fit.add(tensor_input(node, batch.values))
                _count(context, producer, done)
                seen += len(done)
        if seen == len(work):  # else rows were rejected just now, and the step has another key
            write_params(
                context.store, _origin(context, node), fit.params(), rows=seen, **fit.facts()
            )


def _fitter(context: Context, node: Node) -> Calibration | TableFit | Moments:
    if node.kind == "embed":
        return Calibration(node, context.store)
    scan = context.scan
    return TableFit(scan.schema["columns"], scan.words) if node.reads_table else Moments()


@contextmanager
def _accounted(context: Context, node: Node) -> Iterator[None]:
    started = time.monotonic()
    try:
        with standard_numerics():
            yield
    finally:
        context.ledger.seconds[node.name] += time.monotonic() - started
        context.ledger.remember_rejections()


def _count(context: Context, producer: Producer, done: Work) -> None:
    for node in producer.steps:
        if not node.view:  # a view's own task counts it
            context.ledger.add(node.name, done.keys(node))


def without_rejected(context: Context, work: Work) -> Work:
    rejected = as_keys(key for load in context.loads for key in context.ledger.rejected(load.key))
    return work[np.less(find(work.source.keys[work.rows], rejected), 0)]


def _origin(context: Context, node: Node) -> Origin:
    parent, card = node.parent, node.extras.get("card", {})
    made_from = f"the output of '{parent.name}'" if parent else f"raw {context.scan.modality}"
    with_model = f" with {card['name']}" if card else ""
    return Origin(
        step={"name": node.name, "kind": node.kind, "key": node.key},
        params=node.params,
        inputs={"step": parent.key if parent else None, "training_rows": node.fit},
        description=f"The {node.kind} step '{node.name}'{with_model}, applied to {made_from}",
        device=str(context.device) if parent else "cpu",
        hub_commit=card.get("commit"),
        flow_run_id=context.flow_run_id,
        processor=processor(),
    )
