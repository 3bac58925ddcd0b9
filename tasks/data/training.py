"""Choose the columns that a model of transformers takes, and give them its arguments' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, cast

import numpy as np
import torch

from tensorprep.errors import UsageError, some, suggest
from tensorprep.storage.format.table import NO_LABEL
from tensorprep.tasks.core.tokens import LABELS, PAIR, TOKENS, are_labelled, sides_of
from tensorprep.tasks.data.opened import Opened
from tensorprep.tasks.loaders.loader import Loader
from tensorprep.tasks.loaders.order.sampler import EpochSampler
from tensorprep.tasks.loaders.ragged.shaping import Packed
from tensorprep.tasks.loaders.trainer.collating import (
    FEATURES,
    PAIR_TOKENS,
    POSITIONS,
    REFERENCE,
    SOUND,
    Collator,
)
from tensorprep.tasks.loaders.trainer.examples import Example, Examples
from tensorprep.tasks.loaders.windows import WindowDataset
from tensorprep.tasks.steps.text.tokenise import start_tokens
from tensorprep.tasks.steps.text.tokenizer import TokenizerCard

_PIXELS = "pixel_values"
_BY_CONTENT = {"sound": SOUND, "spectrogram": FEATURES, "video": _PIXELS, "volume": _PIXELS}
_OPTIONS = ("target", "classes", "pack", "whole", "mix", "one_of", "transform", "seed", "reference")
_FOR_TRAINING = ("mix", "transform")


@dataclass(frozen=True)
class _Naming:
    """Turns a loader's sample into an example."""

    columns: dict[str, str]  # by the model's argument
    has_labels: bool  # the samples' targets are labels
    skipped: int  # the first tokens of a target, which the model puts there itself

    def __call__(self, inputs: Any, target: Any) -> Example:
        if isinstance(inputs, Packed):
            return {TOKENS: inputs.values, POSITIONS: inputs.positions, LABELS: target}
        is_named = isinstance(inputs, dict)
        example = {name: inputs[c] if is_named else inputs for name, c in self.columns.items()}
        if self.has_labels:
            return example | {LABELS: target[self.skipped :] if self.skipped else target}
        is_plain_text = [*example] == [TOKENS]
        return example | ({LABELS: example[TOKENS]} if is_plain_text else {})


def trainer_arguments(
    data: Opened,
    loader: Callable[..., Loader],
    column: str | Mapping[str, str] | None,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Return the datasets and the collator for a trainer, given the way to make a loader."""
    if unknown := options.keys() - {*_OPTIONS}:
        raise UsageError(
            f"for_trainer() takes {some(_OPTIONS, 9)}, but not `{min(unknown)}`. The trainer's own "
            "arguments set the size and the order of batches."
        )
    settings = data._run.loaders
    column = column or _last_chat(data) or data._one_column("train on")
    if ([column] if isinstance(column, str) else [*column.values()]) == data._names(
        settings["column"]
    ):
        options = {n: settings[n] for n in ("target", "pack", "whole") if n in settings} | options
    reference = options.pop("reference", None)
    columns = _arguments_of(data, column, reference) if isinstance(column, str) else dict(column)
    # Named even if unset, or the pipeline's would hold.
    options = {"pack": None, "pad": None, "bucket": False, "budget": None} | options
    options["whole"] = bool(options["pack"] and options.get("whole"))
    names, splits = [*dict.fromkeys(columns.values())], {}
    counts = data._version.table(data._home(names[0])).split_counts()
    for split in ("train", "val") if "val" in counts else ("train",):
        given = {n: v for n, v in options.items() if split == "train" or n not in _FOR_TRAINING}
        shuffle = split == "train" and bool(
            options["pack"] or options.get("mix", settings.get("mix"))
        )
        made = loader(
            split, names if len(names) > 1 else names[0], shuffle=shuffle, shard=False, **given
        )
        sampler = cast(EpochSampler, made.sampler)
        naming = _naming(data, columns, options.get("target"), sampler)
        splits[split] = _kind_of_examples(columns)(sampler, naming)
    return {
        "train_dataset": splits["train"],
        "eval_dataset": splits.get("val"),
        "data_collator": Collator(data._end_token(names[0]) or 0),
    }


def _last_chat(data: Opened) -> str | None:
    steps = data._run.steps.items()
    return next((name for name, step in reversed(steps) if sides_of(step.outputs)), None)


def _arguments_of(data: Opened, column: str, reference: str | None) -> dict[str, str]:
    """Return the column for each of a model's arguments that one step gives."""
    step = data._info(column).name
    column = step if are_labelled(column, data._columns_of(step)) else column  # with its labels
    outputs = {name.removeprefix(f"{column}."): name for name in data._columns_of(column)}
    if sides_of(outputs) == [*PAIR]:
        pairs = zip(PAIR_TOKENS, PAIR, strict=True)
        named = {name: outputs[side + TOKENS] for name, side in pairs}
        named |= {side + LABELS: outputs[side + LABELS] for side in PAIR}
        return named | _reference(data, column, reference)
    if [*outputs] != [column]:
        return outputs
    values, steps = data[column], (last := data._step(step), *last.above)
    if last.model_argument:
        return {last.model_argument: column}
    contents = (above.form.content for above in steps if above.form.dtype or not above.inputs)
    is_float = isinstance(values.dtype, torch.dtype) and values.dtype.is_floating_point
    rank = len(values.shape) - 1
    if values.dtype == torch.int64 and rank == 1:
        return {TOKENS: column}
    if is_float and (name := _BY_CONTENT.get(str(next(contents))) or (rank == 3 and _PIXELS)):
        return {name: column}
    raise UsageError(
        f"for_trainer() cannot tell which of a model's arguments '{column}' is. Name a column of "
        "tokens, of sound, of spectrograms or of normalised images, or give a dict such as "
        f"{{'inputs_embeds': '{column}'}}."
    )


def _reference(data: Opened, pairs: str, asked: str | None) -> dict[str, str]:
    """Return the columns with a reference model's scores for some pairs, if a step has those."""
    sides = [side.rstrip("_") for side in PAIR]
    steps = data._run.steps.items()
    found = [n for n, step in steps if step.references == [pairs] and {*sides} <= {*step.outputs}]
    if asked and asked not in found:
        raise UsageError(f"No step '{asked}' scores '{pairs}'. {suggest(asked, found)}")
    if len(found := [asked] if asked else found) > 1:
        raise UsageError(
            f"The steps {some(found)} all score '{pairs}'. Say which is the reference, as in "
            f"for_trainer('{pairs}', reference='{found[0]}')."
        )
    return {
        name: f"{step}.{side}"
        for step in found
        for name, side in zip(REFERENCE, sides, strict=True)
    }


def _naming(
    data: Opened, columns: dict[str, str], target: str | None, sampler: EpochSampler
) -> _Naming:
    if isinstance(sampler.dataset, WindowDataset):
        return _Naming(columns, True, 0)
    if not target:
        labels = sampler.dataset._labels
        has_labels = LABELS not in columns and PAIR_TOKENS[0] not in columns
        return _Naming(columns, has_labels and bool(np.any(np.asarray(labels) != NO_LABEL)), 0)
    if not torch.is_tensor(first := sampler.dataset[0][1]):
        raise UsageError(
            f"A trainer's labels are one tensor for each row, and '{target}' gives "
            f"{type(first).__name__}. Name a step that gives such, as `tokenise` does."
        )
    card = (
        data._step(target.partition(".")[0]).tokenizer_card
        if FEATURES in columns and not data._is_meta(target)
        else None
    )
    # Whisper's tokenizer starts with the token that its decoder is given as the first.
    return _Naming(columns, True, len(start_tokens(TokenizerCard(**card))[:1]) if card else 0)


def _kind_of_examples(columns: dict[str, str]) -> type[Examples]:
    if not (find_spec("trl") and columns.keys() & {TOKENS, *PAIR_TOKENS}):
        return Examples
    from tensorprep.tasks.loaders.trainer.for_trl import TrlExamples

    return TrlExamples
