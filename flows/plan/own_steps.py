"""Give keys to the steps that may hold the user's own code."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorprep.errors import UsageError
from tensorprep.flows.spec.job import Job
from tensorprep.storage.keys import canonical, digest
from tensorprep.tasks.imports import import_reference
from tensorprep.tasks.models import timm_models
from tensorprep.tasks.models.card import Card
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.spec import AugmentSpec, CodeSpec, CustomSpec, EmbedSpec
from tensorprep.tasks.steps.transforms import build_transforms, in_full

if TYPE_CHECKING:
    from tensorprep.tasks.code.own_code import OwnCode


def custom_fields(job: Job, name: str, spec: CustomSpec, parent: Node) -> dict[str, Any]:
    from tensorprep.tasks.steps.custom import asked_facts

    function, arguments = _resolved(job, spec.use), dict(spec.model_extra or {})
    asks = asked_facts(name, function, arguments)
    code = _own_code(job, name, spec, function, arguments)
    plain = {key: _as_json(value) for key, value in arguments.items()}
    params = code.params(job.store.index) | _default_dtype()
    params["arguments"] = {key: value[0] for key, value in plain.items() if value}
    extras = {"asks": asks, "batch_size": spec.batch_size} | _whereabouts(job, spec, spec.use)
    reads_labels = "labels" in asks and "label" not in parent.mixes
    mixes = (*parent.mixes, "label") if reads_labels else parent.mixes
    return {"kind": "custom", "params": params, "extras": extras, "code": code, "mixes": mixes}


def augment_fields(job: Job, name: str, spec: AugmentSpec, parent: Node) -> dict[str, Any]:
    if parent.epochs not in (0, spec.epochs):
        raise UsageError(
            f"The step '{name}' reads {parent.epochs} epochs. Give it `epochs: {parent.epochs}`."
        )
    given = {"transforms": spec.transforms} | ({"eval": spec.eval} if spec.eval else {})
    given = {part: in_full(name, items, job.pipeline.folder) for part, items in given.items()}
    plain, code = _as_json(given), None
    # Trying the transforms out takes torch, which a plan does without once it has seen them.
    if not (plain and job.store.index.get("transforms", digest(plain))):
        for transforms in given.values():
            build_transforms(name, transforms)
        job.store.index.put("transforms", {digest(plain): True})
    if not plain:
        code = _own_code(job, name, spec, given, {})
    params = code.params(job.store.index) | _default_dtype() if code else plain[0]
    params |= {"seed": spec.seed}
    mixes = parent.mixes if parent.epochs else (*parent.mixes, "epoch")
    fields = {
        "kind": "augment",
        "params": params,
        "code": code,
        "extras": {"eval": bool(spec.eval)},
    }
    return fields | {"mixes": mixes, "epochs": spec.epochs}


def own_network(job: Job, name: str, spec: EmbedSpec) -> tuple[Card, dict[str, Any]]:
    """The card of the user's `nn.Module`, and what its step has to hold."""
    from torch import nn

    from tensorprep.tasks.models.checks import fitting_inputs

    network = _resolved(job, spec.model)
    if not isinstance(network, nn.Module) or spec.weights or spec.revision:
        raise UsageError(
            f"The model of '{name}' must be a name, or an nn.Module that has its weights already. "
            "For a function, use it as a step of its own."
        )
    code = _own_code(job, name, spec, network, {})
    config = getattr(network, "pretrained_cfg", None)  # timm's models say what they expect
    kind, inputs = type(network).__name__, {}
    if isinstance(config, dict):
        inputs = timm_models.inputs(config)
        if not timm_models.is_usual(config) or timm_models.takes_grey(network):
            inputs = fitting_inputs(kind, inputs, timm_models.recipe(network))
    card = Card(kind, "module", digest(code.params(job.store.index)), inputs)
    return card, {"code": code, "extras": _whereabouts(job, spec, spec.model)}


def _default_dtype() -> dict[str, str]:
    """Built-in steps ignore the caller's, but the user's own code may count on it."""
    import torch

    name = str(torch.get_default_dtype()).removeprefix("torch.")
    return {} if name == "float32" else {"default_dtype": name}


def _resolved(job: Job, given: Any) -> Any:
    return import_reference(given, job.pipeline.folder) if isinstance(given, str) else given


def _own_code(
    job: Job, name: str, spec: CodeSpec, target: Any, arguments: dict[str, Any]
) -> "OwnCode":
    from tensorprep.tasks.code.own_code import OwnCode

    return OwnCode(name, target, arguments, job.pipeline.folder, spec.version, spec.files)


def _whereabouts(job: Job, spec: CodeSpec, given: Any) -> dict[str, Any]:
    """How a later process may find the code again, to transform new samples."""
    names = [getattr(given, part, "?") for part in ("__module__", "__qualname__")]
    reference = given if isinstance(given, str) else ":".join(map(str, names))
    settings = {"version": spec.version, "files": [str(path) for path in spec.files]}
    return {"code": {"reference": reference, "folder": str(job.pipeline.folder), **settings}}


def _as_json(value: Any) -> list[Any]:
    """[value] if JSON gives it back as it is, else []."""
    with suppress(TypeError, ValueError):
        if (copy := json.loads(canonical(value))) == value:
            return [copy]
    return []
