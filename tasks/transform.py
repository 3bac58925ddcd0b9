"""Apply a version's steps, with their fitted values, to new samples."""

import io
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tensorprep.errors import UsageError, explained
from tensorprep.storage.format.version import NO_EPOCH, NO_LABEL
from tensorprep.storage.keys import digest
from tensorprep.storage.reader import read_params
from tensorprep.storage.store import Store
from tensorprep.storage.tensors import Batch, Values
from tensorprep.tasks.code.own_code import OwnCode
from tensorprep.tasks.devices import choose_device, own_stream
from tensorprep.tasks.imports import import_reference
from tensorprep.tasks.numerics import standard_numerics
from tensorprep.tasks.sources.arrays.rows import as_array, as_rows, dtype_of
from tensorprep.tasks.sources.base.scan import Samples, sample_keys
from tensorprep.tasks.sources.base.spec import SourceSpec
from tensorprep.tasks.sources.base.walk import walk
from tensorprep.tasks.sources.pictures.decode import to_rgb
from tensorprep.tasks.sources.pictures.profiles import in_srgb
from tensorprep.tasks.sources.texts import clean_text
from tensorprep.tasks.steps.facts import Facts
from tensorprep.tasks.steps.load import decoding, load
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.operations import operation

_BATCH_ROWS = 256


@standard_numerics()
def apply_steps(
    store: Store, node: Node, code: Mapping[str, Any], given: Any, device: str
) -> Values:
    """As for a test row. `code` has the user's own, by step, if this process ran them."""
    root, *below = reversed(list(node.lineage()))
    if any("label" in step.mixes for step in below):
        raise UsageError(
            f"'{node.name}' depends on labels, which new samples lack. Name a step above it."
        )
    samples = _samples(root, given, _categories(store, root, below))
    if not len(samples):
        raise UsageError("There are no samples to transform.")
    below = [step for step in below if step.kind != "augment" or step.extras["eval"]]
    below = [_with_code(step, code.get(step.name), store) for step in below]
    chosen = choose_device(device)
    operations = [operation(step, store, chosen) for step in below]
    batches = []
    for start in range(0, len(samples), _BATCH_ROWS):
        chunk = samples[start : start + _BATCH_ROWS]
        ids = [f"sample {start + row}" for row in range(len(chunk))]
        values, rejected = load(root, chunk, ids.copy)
        for row, reason in rejected.items():
            raise UsageError(f"Cannot transform {ids[row]}: {reason}.")
        labels, epochs = np.full(len(ids), NO_LABEL), np.full(len(ids), NO_EPOCH)
        facts = Facts(ids.copy, sample_keys(chunk), labels, epochs, lambda *_: None)
        batch = Batch(values)
        with own_stream(chosen):
            for step in operations:
                batch = step.apply(batch, facts)
            batches.append(batch.on_cpu())
    return Batch.join(batches).values


def _with_code(node: Node, code: OwnCode | None, store: Store) -> Node:
    """The very code that made the column, since any other would give other values."""
    place = node.extras.get("code")
    if not place and "code" not in node.params:
        return node
    with suppress(UsageError):
        if code:
            code = code.as_it_is_now()
        elif place:
            folder = Path(place["folder"])
            target, arguments = (
                import_reference(place["reference"], folder),
                node.params.get("arguments", {}),
            )
            code = OwnCode(node.name, target, arguments, folder, place["version"], place["files"])
        now = code.params(store.index) if code else None
        if now and (
            now.items() <= node.params.items() or digest(now) == node.params.get("weights")
        ):
            return replace(node, code=code)
    raise UsageError(
        f"The code of the step '{node.name}' has changed since this version, or cannot be "
        "imported here. Run the pipeline again and use that run, or name a column above the step."
    )


def _categories(store: Store, root: Node, below: list[Node]) -> dict[str, list[str]]:
    """The words of each column of a table that its fit has seen."""
    fit = next((step for step in below if step.reads_table and step.fit), None)
    if fit is None or fit.kind != "normalise":
        return {}
    params, facts = read_params(store, fit.kind, fit.key)
    words: dict[str, list[str]] = {}
    for at, feature in zip(params["hot_columns"].flip(0), facts["features"][::-1], strict=False):
        name = root.params["schema"]["columns"][at][0]
        words.setdefault(name, []).append(feature.removeprefix(f"{name}="))
    return words


def _samples(root: Node, given: Any, categories: dict[str, list[str]]) -> Samples:
    modality = root.extras["modality"]
    if modality == "table":
        return _table_rows(root, given, categories)
    if isinstance(given, str | bytes | os.PathLike | Image.Image):
        raise UsageError("transform() takes a batch. Put a single sample in a list.")
    if modality == "text":
        return [clean_text(text) for text in given]
    if modality == "images":
        return [_image_bytes(image, decoding(root)) for image in given]
    rows, schema = as_array(as_rows(given)[:]), root.params["schema"]
    if list(rows.shape[1:]) != schema["shape"]:
        raise UsageError(f"Rows must have the shape {schema['shape']}, not {list(rows.shape[1:])}.")
    if dtype_of(rows) == schema["dtype"]:
        return rows
    # uint8 is scaled to 0..1 and nothing else is, so it cannot be converted without a guess.
    if schema["dtype"] in ("float32", "float64") and dtype_of(rows) not in ("uint8", "bfloat16"):
        return rows.astype(schema["dtype"])
    raise UsageError(f"Rows must be {schema['dtype']}, as the source's are, not {dtype_of(rows)}.")


def _image_bytes(image: Any, settings: dict[str, Any]) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        rgb = to_rgb(upright, bits=settings.get("bits"))
        (in_srgb(upright, rgb) if settings["profiles"] else rgb).save(file := io.BytesIO(), "PPM")
        return file.getvalue()
    if not isinstance(image, str | os.PathLike):
        raise UsageError(
            f"An image is a path, a file's bytes or a PIL image, not a {type(image).__name__}."
        )
    with explained(f"read {image}"):
        return Path(image).read_bytes()


def _table_rows(root: Node, given: Any, categories: dict[str, list[str]]) -> Samples:
    from tensorprep.tasks.sources.columns.categories import as_in_training
    from tensorprep.tasks.sources.columns.features import read_features
    from tensorprep.tasks.sources.columns.lists import spread_vectors
    from tensorprep.tasks.sources.columns.numbers import NumberReader
    from tensorprep.tasks.sources.table_formats.combined import Combined
    from tensorprep.tasks.sources.table_formats.formats import read_table
    from tensorprep.tasks.sources.table_formats.values import table_of_values

    source = SourceSpec(path=Path(), **root.extras["dialect"])
    if isinstance(given, str | os.PathLike):
        table = read_table(walk(Path(given)).files[0], source)
    elif isinstance(given, Mapping) and any(np.ndim(value) == 0 for value in given.values()):
        raise UsageError("transform() takes a batch. Put a single row in a list.")
    else:
        table = table_of_values("the samples", given)
    for place, reason in table.rejected:
        raise UsageError(f"Cannot transform {place}: {reason}.")
    are_values = not isinstance(given, str | os.PathLike)
    kinds = dict(root.params["schema"]["columns"])
    spread_vectors(table, whole=kinds)
    for name, cells in table.columns.items():
        if kinds.get(name) == "category":
            known = categories.get(name)
            table.columns[name] = as_in_training(name, cells, known, are_values=are_values)
    rows = Combined([table])
    names = [rows.find("transform", name) for name in kinds]
    return read_features(rows, names, kinds, NumberReader(rows, source)).matrix
