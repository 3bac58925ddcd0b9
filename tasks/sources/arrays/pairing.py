"""Find the inputs, targets and splits among named arrays, such as `data.train.inputs`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorprep.errors import UsageError, some, suggest
from tensorprep.storage.keys import Array
from tensorprep.tasks.codecs.arrays import as_array, as_rows
from tensorprep.tasks.core.remarks import DRAWN, Remarks
from tensorprep.tasks.sources.arrays.rows import Part
from tensorprep.tasks.sources.base.names import SPLIT_OF_WORD, split_in_name, words_of

_ROLES = {
    **dict.fromkeys(("x", "input", "inputs", "data", "image", "images", "features"), "inputs"),
    **dict.fromkeys(("tensor", "samples", "embeddings"), "inputs"),
    **dict.fromkeys(("y", "target", "targets", "label", "labels"), "targets"),
}
_NUMPY_NAMES = {"arr_0": "inputs", "arr_1": "targets"}
_FORMAT_WORDS = re.compile(r"idx\d|ubyte")


def named_arrays(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each array in nested dicts and pairs, by its dotted path."""
    prefix = f"{name}." if name else ""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            if key != "metadata":
                yield from named_arrays(value, prefix + _NUMPY_NAMES.get(key, str(key)))
    elif is_pair(tree):
        yield from ((f"{prefix}inputs", tree[0]), (f"{prefix}targets", tree[1]))
    elif getattr(tree, "ndim", 0) or (isinstance(tree, list | tuple) and tree):
        yield name, tree


def is_pair(value: Any) -> bool:
    if not isinstance(value, tuple | list) or len(value) != 2:
        return False
    inputs, targets = value
    if not getattr(inputs, "ndim", 0) or not hasattr(targets, "__len__"):
        return False
    # A list of two arrays of one shape is two samples.
    return isinstance(value, tuple) or getattr(targets, "shape", None) != inputs.shape


def pair_up(
    arrays: dict[str, Any],
    where: str,
    inputs: str | None,
    targets: str | None,
    remarks: Remarks,
    *,
    whole_files: bool = False,
) -> list[Part]:
    """Return the inputs and targets of each split.

    `inputs` and `targets` name arrays; without a split's word, they name one in each split.
    Arrays that are `whole_files` are all used, as inputs unless their names say otherwise.
    """
    chosen = {"inputs": inputs, "targets": targets}
    by_setting = {role: _matching(arrays, key, where) for role, key in chosen.items() if key}
    is_plain = whole_files or len({split_in_name(name) for name in arrays}) == len(arrays)
    groups: dict[tuple[Any, ...], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in arrays:
        role = next((role for role, names in by_setting.items() if name in names), None)
        if role is None:
            role = role_of(name) or ("inputs" if is_plain else None)
            role = None if role in by_setting else role
        if role:
            groups[split_in_name(name), _rest(name) if whole_files else ()][role].append(name)
    if inputs:
        groups = {group: roles for group, roles in groups.items() if roles.get("inputs")}
    is_clear = all(
        len(r.get("inputs", ())) == 1 >= len(r.get("targets", ())) for r in groups.values()
    )
    if not groups or not is_clear:
        raise UsageError(
            f"It is not clear which arrays of {where} are the inputs and the targets. It has: "
            f"{some(arrays, 12) or 'none'}. Name them with the source's `inputs:` and `targets:`."
        )
    parts = []
    for (split, _), roles in sorted(groups.items(), key=lambda group: group[0][0] or 0):
        part = Part(roles["inputs"][0] or where, split, _array(arrays, roles["inputs"][0], as_rows))
        for name in roles.get("targets", ()):
            part.targets, part.targets_name = _array(arrays, name, _as_targets), name
        parts.append(_with_rows_first(part) if where.lower().endswith(".mat") else part)
    used = {name for roles in groups.values() for names in roles.values() for name in names}
    if not (inputs and targets) and (unused := _left(arrays, used)):
        if held := next((name for name in unused if _may_give_splits(name)), None):
            evidence = (
                f"The array '{held}' of {where} may give splits, but is not used. To keep them, "
                "save the rows as x_train, y_train, x_test and so on."
            )
            remarks.doubts.append((evidence, DRAWN))
        remarks.warnings.append(
            f"These arrays of {where} are not used: {some(unused, 8)}. To use one, or to confirm "
            "the choice, name the source's `inputs:` and `targets:`."
        )
    return parts


def _may_give_splits(name: str) -> bool:
    """Return whether the array has a name such as split, test_idx or val_mask."""
    return bool(split_in_name(name)) or not {"split", "splits"}.isdisjoint(words_of(name))


def _left(arrays: dict[str, Any], used: set[str]) -> list[str]:
    """Return the unused arrays, less the ids that an export has beside its inputs."""
    return [name for name in arrays if name not in used and words_of(name)[-1:] != ["ids"]]


def _with_rows_first(part: Part) -> Part:
    """Move the samples to the first axis, if they lie along the last as in MATLAB."""
    inputs, targets = part.inputs, part.targets
    if targets is None or not isinstance(inputs, np.ndarray) or len(targets) == len(inputs):
        return part
    if inputs.shape[-1] == targets.shape[-1]:
        part.inputs, part.targets = np.moveaxis(inputs, -1, 0), np.moveaxis(targets, -1, 0)
    return part


def _as_targets(value: Any) -> Array:
    """Return the targets. Whole numbers that are Python objects stay the names of classes."""
    numbers = as_rows(value)
    return numbers[:] if numbers.dtype.kind == "f" or hasattr(value, "tocsr") else as_array(value)


def _array(arrays: dict[str, Any], name: str, convert: Callable[[Any], Array]) -> Array:
    try:
        return convert(arrays[name])
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"'{name}' is not one array: {error}. Stack its rows.") from error


def role_of(name: str) -> str | None:
    """Return "inputs" or "targets" by the name's last telling word. `data.ids` is neither."""
    for part in reversed(name.split(".")):
        words = [word for word in words_of(part) if word not in SPLIT_OF_WORD]
        if roles := [_ROLES[word] for word in words if word in _ROLES]:
            return None if {"names", "ids"} & set(words) else roles[-1]
        if words:
            return None
    return None


def _rest(name: str) -> tuple[str, ...]:
    """Return what tells one pair from another of the same split, such as a part's number."""
    words = (word for word in words_of(name) if word not in _ROLES and word not in SPLIT_OF_WORD)
    return tuple(word for word in words if not _FORMAT_WORDS.fullmatch(word))


def _matching(arrays: dict[str, Any], key: str, where: str) -> list[str]:
    def unsplit(name: str) -> str:
        return ".".join(["", *(word for word in words_of(name) if word not in SPLIT_OF_WORD)])

    if key in arrays:
        return [key]
    wanted_split = split_in_name(key)
    names = [
        name
        for name in arrays
        if unsplit(name).endswith(unsplit(key)) and wanted_split in (None, split_in_name(name))
    ]
    if not names:
        raise UsageError(
            f"{where} has no array '{key}', nor is that a file. {suggest(key, arrays)}"
        )
    return names
