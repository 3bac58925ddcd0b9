"""Run a step on a made-up input, its specimen, to see whether a library's upgrade changes it."""

import base64
import io
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np
from PIL import Image

from tensorprep.errors import StaleError
from tensorprep.storage.backend.scratch import joined, spans
from tensorprep.storage.batch import Batch, Values
from tensorprep.storage.format.artifact import children_key
from tensorprep.storage.format.table import NO_LABEL
from tensorprep.storage.index.probes import Probe, Reading, library_versions
from tensorprep.storage.keys import Array, content_key, digest, scramble, text_keys
from tensorprep.storage.ragged import Ragged
from tensorprep.storage.reader import StoredRows
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import compact, dtype_name, to_array, to_numbers, to_tensor
from tensorprep.tasks.core.codec import Codec
from tensorprep.tasks.core.form import TEXT
from tensorprep.tasks.core.node import Node
from tensorprep.tasks.core.operation import Operation, RowInfo
from tensorprep.tasks.core.result import Result
from tensorprep.tasks.core.runtime.devices import Device, own_stream
from tensorprep.tasks.core.runtime.machine import processor
from tensorprep.tasks.core.runtime.numerics import own_generators
from tensorprep.tasks.core.task import Task
from tensorprep.tasks.steps.load.plan import Load
from tensorprep.tasks.worker.applying import as_taken, open_step
from tensorprep.tasks.worker.producer import Producer

_ROWS_AT_ONCE = 1024

_MOST_VALUES = 2**21  # in a specimen
_NUMBERS_KEPT = 512
# Stored probes stand on these and on `_noise`, so neither may change.
_TEXTS = [
    "It's a plain sentence, isn't it? WE'LL see... (or not).",
    "In 1999,  1234567 items cost $3.50 each;   -0.25e10 and 1,000,000 ",
    "def f(x):\n\tif x:\n        return [x,  x]  \n\n\n  2\r\n",
    " e\u0300 Gen\u00e8ve, Stra\u00dfe, \ufb01n, \u0130\u0131, \uff21\u00b2\u00a0\u200b\u2014",
    "\u4f60\u597d\u3002\u3053\u3093 \ud55c\uad6d \u041c\u0438\u0440 \u0633\u0644\u0627\u0645",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0e44\u0e17\u0e22 \U0001f469\u200d\U0001f52c\x01",
    "<s> a</s><unk> [CLS] [MASK]<|endoftext|> http://a.b/c_d?e=1 camelCase",
]


# 24 by 18 pixels. It is kept as it is, since another library would write other bytes.
_JPEG = (
    "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDABsSFBcUERsXFhceHBsgKEIrKCUlKFE6PTBCYFVlZF9VXVtqeJmBanGQc1td"
    "hbWGkJ6jq62rZ4C8ybqmx5moq6T/2wBDARweHigjKE4rK06kbl1upKSkpKSkpKSkpKSkpKSkpKSkpKSkpKSkpKSkpKSk"
    "pKSkpKSkpKSkpKSkpKSkpKSkpKT/wAARCAASABgDASIAAhEBAxEB/8QAFwABAQEBAAAAAAAAAAAAAAAAAAUEAv/EACkQ"
    "AAAFAgQEBwAAAAAAAAAAAAABAgMRBBIFEyOBFCJBoTM0Q1FhscH/xAAXAQADAQAAAAAAAAAAAAAAAAACAwQB/8QAIREA"
    "AgIBAgcAAAAAAAAAAAAAAQMAAjIhQQQREhMzcfD/2gAMAwEAAhEDEQA/ANFO2pp5K1lCSmT2DElE7l2HMTPYdOvaZ8vc"
    "T6ysyrNOZnqAWzu15M0MSLLZcUqdDKFLVMssJQ4uFFMlB+4DCw1xTSXptu6RPwAlsQLETSwVPSNpqe8MxIxL09/wADE5"
    "iScL5B9tKOGeRb3+zAACGZn3DZmZ/9k="
)


def probe_step(task: Task) -> None:
    """Decide whether the run's libraries may use a step's stored rows, and note that."""
    from tensorprep.tasks.worker.spot_check import check_rows  # it imports torch

    node, store, libraries = task.rows.node, task.store, task.libraries
    probe = store.probes.get(node.key) or Probe()
    is_new = not probe.agreeing
    if (is_new and _is_corrected(task)) or (
        (is_new or len(task.rows)) and _has_untraced_reads(task)
    ):
        store.probes.put(node.key, replace(probe, is_outdated=True))
        return
    try:
        agrees = bool(node.step.own_code) or matches(store, node, probe, task.device)
        producer = check_rows(task) if agrees and not node.step.own_code else None
    except StaleError:
        agrees, producer = False, None
    if not agrees:
        store.probes.put(node.key, replace(probe, differing=[*probe.differing, libraries]))
        return
    if libraries not in probe.agreeing:
        store.probes.put(node.key, replace(probe, agreeing=[*probe.agreeing, libraries]))
    if producer:
        take_probes(task, producer)


def matches(store: Store, node: Node, probe: Probe, device: str) -> bool:
    """Whether the step still gives what it gave for its specimen, if it has one."""
    if not (probe.specimen and probe.reading):
        return True
    operation = open_step(store, node, Device(device))
    return probe.reading.agrees_with(read_specimen(node, operation, probe.specimen, Device(device)))


def require_same_libraries(task: Task) -> None:
    """Raise an error if a worker's libraries would store other values than the run's."""
    if not task.lease or (libraries := library_versions()) == task.libraries:
        return
    for node in task.rows.node.task_nodes[task.is_fitting :]:
        probe = task.store.probes.get(node.key)
        if probe and not (
            libraries in probe.agreeing or matches(task.store, node, probe, task.device)
        ):
            raise StaleError(
                f"The step '{node.name}' gives other values on a worker than those in the store "
                f"({probe.changes(libraries)}). Install the same libraries on every machine."
            )


def take_probes(task: Task, producer: Producer) -> None:
    """Record a probe for each step that has just run, unless it has a complete one."""
    for node, given in [*producer.first_inputs.items()]:
        probe = task.store.probes.get(node.key)
        specimen = None if node.step.own_code else specimen_for(node, given)
        if node.needs.view or (probe and (probe.reading or not specimen)):
            continue
        probe = probe or Probe(agreeing=[task.libraries])
        if specimen:
            with suppress(Exception):  # then only its real rows can be compared
                device = Device(task.device)
                reading = read_specimen(node, producer.operation(node), specimen, device)
                probe = replace(probe, specimen=specimen, reading=reading)
        task.store.probes.put(node.key, probe)


def _has_untraced_reads(task: Task) -> bool:
    """Whether the user's step may have read files for rows that were stored without traces."""
    if all(node.is_traced or not node.step.own_code for node in task.rows.node.task_nodes):
        return False
    if not len(task.rows):
        return True
    with own_generators():
        list(Producer(task, result := Result()).batches())
    return bool(result.rekeyed)


def _is_corrected(task: Task) -> bool:
    """Whether an earlier release gave other values for any stored row, of whatever dataset."""
    node, catalog = task.rows.node, task.store.catalog
    if not (is_affected := node.step.correction()):
        return False
    by_input = children_key(node.key) if node.needs.rows == "expand" else node.key
    if not (entries := catalog.sound(node.step.kind, by_input, "rows")):
        return False
    (given,) = node.inputs
    keys = joined(map(catalog.keys, entries))
    if not catalog.locate(*given.node.address, keys).is_whole:
        return True
    inputs = StoredRows(task.store, *given.node.address, keys, given.output)
    parts = (np.arange(rows.start, rows.stop) for rows in spans(len(keys), _ROWS_AT_ONCE))
    return any(is_affected(inputs.take(rows)) for rows in parts)


def specimen_for(node: Node, given: Batch) -> dict[str, Any] | None:
    """Describe an input like `given`, if a step of this kind can be run on a made-up one."""
    if not node.inputs:
        form, is_alone = _codec(node).form, len(node.needs.samples) == 1 and not node.step.leader
        kinds = {
            "sound": form.content == "sound",
            "picture": form.has_any_size and not form.content,
        }
        kinds["texts"] = form.dtype == TEXT
        return next(({"kind": kind} for kind, fits in kinds.items() if fits and is_alone), None)
    if isinstance(values := given.values, list):
        return {"kind": "texts"} if isinstance(values[0], str) else None
    if given.counts is not None or isinstance(values, dict | tuple):
        return None
    row = values.rows()[0] if isinstance(values, Ragged) else values[0, ...]
    shape = list(row.shape)
    if (size := math.prod(shape)) > _MOST_VALUES and isinstance(values, Ragged):
        shape[-1] = max(shape[-1] * _MOST_VALUES // size, 1)
    kind = "ragged" if isinstance(values, Ragged) else "tensor"
    return {"kind": kind, "dtype": dtype_name(row), "shape": shape}


def read_specimen(
    node: Node, operation: Operation, specimen: dict[str, Any], device: Device
) -> Reading:
    """Run an operation on a specimen, and return what a comparison needs of its output."""
    batch = as_taken(node, Batch(_made(node, specimen)))
    with own_stream(device):
        made = operation.apply(batch, _rows(len(batch))).on_cpu().decoded()
    exact: list[Any] = [None if made.counts is None else made.counts.tolist()]
    numbers, are_pixels = [], []
    for part in made.parts():
        if isinstance(part, list):
            exact.append([content_key(v.encode() if isinstance(v, str) else v).hex() for v in part])
            continue
        flat = compact(part.values if isinstance(part, Ragged) else part).flatten()
        exact += [
            dtype_name(flat),
            part.shapes.tolist() if isinstance(part, Ragged) else part.shape,
        ]
        if (dtype := dtype_name(flat)) == "uint8" or "float" in dtype:
            chosen = np.linspace(0, len(flat) - 1, min(len(flat), _NUMBERS_KEPT)).astype(np.int64)
            some = to_numbers(flat[chosen]).astype(np.float32)
            numbers.append(np.nan_to_num(some, nan=0, posinf=0, neginf=0).tolist())
            are_pixels.append(dtype == "uint8")
        else:
            exact.append(digest("values", to_array(flat)))
    is_full = device.type == "cpu" and not node.needs.low_precision
    return Reading(digest(exact), numbers, are_pixels, processor() if is_full else None)


def _made(node: Node, specimen: dict[str, Any]) -> Values:
    if "shape" in specimen:
        dtype, noise = specimen["dtype"], _noise(specimen["shape"])
        values = np.asarray(noise - 0.5 if "float" in dtype else noise * 128)
        row = to_tensor(values).bfloat16() if dtype == "bfloat16" else values.astype(dtype)
        return Ragged.of([row]) if specimen["kind"] == "ragged" else row[None]
    makers: dict[str, Callable[[], list[Any]]] = {
        "texts": lambda: _TEXTS + [" ".join(_TEXTS * 8)] * (node.needs.rows == "expand"),
        "picture": lambda: [_picture(), base64.b64decode(_JPEG)],
        "sound": lambda: [((_noise([11025]) - 0.5).astype(np.float32), 22050)],
    }
    samples = makers[specimen["kind"]]()
    return cast(Values, samples if node.inputs else _codec(node).as_samples(samples, {}))


def _codec(node: Node) -> Codec:
    """Return the codec of a step that reads the source."""
    return cast(Load, node.step).codec


def _picture() -> bytes:
    pixels = (_noise([30, 40, 3]) * 256).astype(np.uint8).repeat(9, 0).repeat(9, 1)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _noise(shape: list[int]) -> Array:
    bits = scramble(np.arange(math.prod(shape), dtype=np.uint64), "specimen") >> np.uint64(40)
    return (bits / 2**24).reshape(shape)


def _rows(count: int) -> RowInfo:
    ids = [f"specimen {number}" for number in range(count)]
    labels, epochs = np.full(count, NO_LABEL), np.zeros(count, np.int64)
    return RowInfo(ids.copy, text_keys(ids), labels, epochs)
