"""Settle every default of a pipeline's steps, which gives each step its key."""

import math
import os
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tensorprep.errors import UsageError, missing_extra, suggest
from tensorprep.flows.plan.own_steps import augment_fields, custom_fields, own_network
from tensorprep.flows.spec.job import Job
from tensorprep.tasks.models.card import DEFAULT_IMAGE_MODEL, DEFAULT_TEXT_MODEL, Card
from tensorprep.tasks.models.describe import describe
from tensorprep.tasks.models.inputs import side_or_pair
from tensorprep.tasks.steps.forms import loaded_form, row_bytes
from tensorprep.tasks.steps.node import Node
from tensorprep.tasks.steps.spec import (
    AugmentSpec,
    CustomSpec,
    EmbedSpec,
    LoadSpec,
    NormaliseSpec,
    Stats,
    StepSpec,
    width_error,
)

FITTED = "fit"
_IMAGE_DEFAULTS = {"size": 224, "crop": 1.0, "squash": False, "filter": "bicubic"}


def build_graph(job: Job) -> list[Node]:
    """The steps, each after its input. Those to be fitted do not know their rows yet."""
    return _Builder(job).nodes()


class _Builder:
    def __init__(self, job: Job) -> None:
        self._job, self._scan = job, job.scan()
        self._specs = self._with_model_option(dict(job.pipeline.steps or self._default_steps()))
        self._inputs = _inputs_of(self._specs)
        self._networks: dict[str, dict[str, Any]] = {}
        self._cards = {
            name: self._card(name, spec)
            for name, spec in self._specs.items()
            if isinstance(spec, EmbedSpec)
        }

    def nodes(self) -> list[Node]:
        nodes: dict[str, Node] = {}
        for name, spec in self._specs.items():
            parent = nodes.get(self._inputs[name] or "")
            fields: dict[str, Any] = {"keep": spec.keep}
            if parent:
                fields |= {"mixes": parent.mixes, "epochs": parent.epochs}
            if isinstance(spec, LoadSpec):
                fields |= self._load(name, spec)
            elif isinstance(spec, NormaliseSpec) and parent:
                fields |= self._normalise(name, spec, parent)
            elif isinstance(spec, EmbedSpec) and parent:
                fields |= self._embed(name, spec, parent)
            elif isinstance(spec, AugmentSpec) and parent:
                fields |= augment_fields(self._job, name, spec, parent)
            elif isinstance(spec, CustomSpec) and parent:
                fields |= custom_fields(self._job, name, spec, parent)
            if spec.salt is not None:
                fields["params"]["salt"] = spec.salt
            nodes[name] = Node(name, parent=parent, **fields)
        return list(nodes.values())

    def _default_steps(self) -> dict[str, StepSpec]:
        steps: dict[str, StepSpec] = {"load": LoadSpec()}
        if self._scan.modality != "text":
            steps["normalise"] = NormaliseSpec()
        if self._scan.modality in ("images", "text"):
            steps["embed"] = EmbedSpec()
        return steps

    def _with_model_option(self, specs: dict[str, StepSpec]) -> dict[str, StepSpec]:
        model = self._job.options.model
        if model is None or model == "":
            return specs
        if (
            isinstance(model, str | os.PathLike) and Path(model).exists()
        ):  # relative to the caller, not to the pipeline file
            model = str(Path(model).resolve())
        embeds = [name for name, spec in specs.items() if isinstance(spec, EmbedSpec)]
        if not embeds and "embed" not in specs:
            return specs | {"embed": EmbedSpec(model=model)}
        if len(embeds) != 1 and "embed" not in embeds:
            raise UsageError("It is not clear which step --model is for. Set `model:` in the file.")
        name = embeds[0] if len(embeds) == 1 else "embed"
        changes = {"model": model, "weights": None, "revision": None}
        return specs | {name: specs[name].model_copy(update=changes)}

    def _card(self, name: str, spec: EmbedSpec) -> Card:
        if spec.is_own:
            card, self._networks[name] = own_network(self._job, name, spec)
            return card
        if spec.version or spec.files:
            raise UsageError(f"`version` and `files` of '{name}' are for a module of your own.")
        if spec.weights and not spec.model:
            raise UsageError(
                f"The step '{name}' has `weights:`; name their architecture in `model:`."
            )
        base, index = self._job.pipeline.folder, self._job.store.index
        is_text = self._scan.modality == "text"
        default = DEFAULT_TEXT_MODEL if is_text else DEFAULT_IMAGE_MODEL
        if self._scan.modality == "table":
            raise UsageError("A model cannot embed a table's numbers. Name a column with --text.")
        model = spec.model or default
        return describe(model, spec.weights, spec.revision, text=is_text, base=base, index=index)

    def _load(self, name: str, spec: LoadSpec) -> dict[str, Any]:
        scan = self._scan
        dtype, shape = loaded_form(scan)
        has_schema = scan.schema or scan.modality != "images"
        params: dict[str, Any] = {"schema": scan.schema} if has_schema else {}
        wanted = self._processor_inputs(name, spec, dtype, shape)
        if "packed" in wanted:
            params["processor"], dtype = wanted["processor"], "float32"
            shape = [sum(math.prod(form["shape"]) for form in wanted["packed"].values())]
        elif wanted:
            params |= {"processor": wanted["processor"], "size": (size := wanted["size"])}
            shape = [3, *([size, size] if isinstance(size, int) else size)]
        elif scan.modality == "images" or (spec.size and len(shape) == 3):
            params |= self._geometry(name, spec)
            size = params["size"]
            shape = [shape[0], *([size, size] if isinstance(size, int) else size)]
        elif given := [
            setting for setting in _IMAGE_DEFAULTS if getattr(spec, setting) is not None
        ]:
            raise UsageError(
                f"`{given[0]}` of the step '{name}' is for images, and needs `size` for arrays of "
                f"them; these rows are {dtype}{shape}. Remove it."
            )
        if scan.modality == "arrays" and params.get("filter", "bicubic") not in (
            "bilinear",
            "bicubic",
        ):
            raise UsageError("Arrays are resized with `filter: bilinear` or `filter: bicubic`.")
        extras: dict[str, Any] = {"modality": scan.modality, "dtype": dtype, "shape": shape}
        extras |= {"row_bytes": row_bytes(dtype, shape), "dialect": self._job.source.dialect()}
        extras["profiles"] = scan.profiles
        return {"kind": "load", "params": params, "extras": extras}

    def _processor_inputs(
        self, name: str, spec: LoadSpec, dtype: str, shape: list[int]
    ) -> dict[str, Any]:
        """The inputs of the model below, if its library's own processor is to load the images."""
        if not (wishes := self._wishes(name, "processor")):
            return {}
        card = self._cards[next(iter(wishes))]
        given = spec.model_dump(include=set(_IMAGE_DEFAULTS), exclude_none=True)
        given |= {"size": side_or_pair(spec.size)} if spec.size else {}
        takes_rows = dtype == "uint8" and shape[:-2] in ([1], [3])
        is_as_wanted = given.items() <= card.inputs.items() and "any_size" not in card.inputs
        readers = self._wishes(name, "stats")
        is_shared = any(wishes.get(embed) != card.inputs["processor"] for embed in readers)
        if takes_rows and not is_shared and (is_as_wanted or not given):
            return card.inputs
        is_packed = bool(self._wishes(name, "packed"))
        if given and not is_packed:  # the user's own geometry
            return {}
        if is_shared:
            remedy = f"Give it a step of its own, as `{next(iter(wishes))}_load: {{use: load}}`"
        elif not takes_rows:
            remedy = "Give it uint8 images" + ("" if is_packed else f", or set `size:` on '{name}'")
        else:
            remedy = f"Remove `{next(iter(given))}` from '{name}'"
        raise UsageError(f"{card.name} needs its library's own processor in '{name}'. {remedy}.")

    def _geometry(self, name: str, spec: LoadSpec) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for setting, default in _IMAGE_DEFAULTS.items():
            given = getattr(spec, setting)
            params[setting] = self._model_wants(name, setting, default) if given is None else given
        if set(self._wishes(name, "floor").values()) == {True}:
            params["floor"] = True
        return params | {"size": side_or_pair(params["size"])}

    def _normalise(self, name: str, spec: NormaliseSpec, parent: Node) -> dict[str, Any]:
        stats: Any = spec.stats
        if isinstance(stats, Stats):
            stats = stats.model_dump()
        elif stats != FITTED:
            stats = self._model_wants(name, "stats", FITTED)
            if stats == FITTED and spec.stats == "model":
                raise UsageError(
                    f"The step '{name}' has `stats: model`, but no model below it states any. "
                    "Use `stats: fit` or `stats: {mean: [...], std: [...]}`."
                )
        if stats != FITTED and parent.gives_uint8:
            _require_width(name, len(stats["mean"]), parent.root.extras["shape"])
        if stats != FITTED and parent.kind == "load" and self._scan.modality == "table":
            raise UsageError(f"The step '{name}' reads a table, which needs `stats: fit`.")
        # float32 on disk and statistics applied on reading give the same values, so the same key.
        params = {"stats": stats} | ({"float16": True} if spec.save_as == "float16" else {})
        view = spec.save_as is None and parent.gives_uint8
        from_model = stats != FITTED and not isinstance(spec.stats, Stats)
        fields = {"kind": "normalise", "params": params, "view": view}
        if from_model and self._wishes(name, "packed"):  # the processor has done it all
            from_model, fields["keep"] = False, False
        return fields | {"extras": {"freeze": spec.freeze, "from_model": from_model}}

    def _embed(self, name: str, spec: EmbedSpec, parent: Node) -> dict[str, Any]:
        card = self._cards[name]
        params: dict[str, Any] = {"weights": card.digest, "precision": spec.precision}
        # Small arrays are stored as they are, and enlarged on their way into the model.
        if "size" in card.inputs and "size" not in parent.root.params:
            params["resize"] = True
        if "packed" in card.inputs:
            _require_untouched(name, card, parent)
        own = self._networks.get(name, {})
        extras = {"card": asdict(card), "batch_size": spec.batch_size, "runtime": spec.runtime}
        extras |= own.get("extras", {})
        if spec.precision == "int8":
            _require_int8(name, spec, card)
            extras["freeze"] = True
        return {"kind": "embed", "params": params, "extras": extras, "code": own.get("code")}

    def _wishes(self, name: str, setting: str) -> dict[str, Any]:
        """What each model below a step expects of it."""
        return {
            embed: card.inputs[setting]
            for embed, card in self._cards.items()
            if setting in card.inputs and name in self._steps_feeding(embed)
        }

    def _model_wants(self, name: str, setting: str, default: Any) -> Any:
        wishes = self._wishes(name, setting)
        if not wishes:
            return default
        (first, wanted), *others = wishes.items()
        for other, wish in others:
            if wish != wanted:
                raise UsageError(
                    f"The steps '{first}' and '{other}' share '{name}', but their models want "
                    f"{setting} {wanted} and {wish}. Set `{setting}:` on '{name}', or branch:\n"
                    f"  {other}_load: {{use: load}}\n"
                    f"  {other}_normalise: {{use: normalise}}\n"
                    f"  {other}: {{use: embed, model: {self._cards[other].name}}}"
                )
        return wanted

    def _steps_feeding(self, name: str) -> list[str]:
        above = self._inputs[name]
        return [above, *self._steps_feeding(above)] if above and above not in self._cards else []


def _require_int8(name: str, spec: EmbedSpec, card: Card) -> None:
    if card.library in ("module", "sentence-transformers") or spec.runtime == "torch":
        raise UsageError(
            f"int8 is for named image models in ONNX Runtime. Give '{name}' another `precision`."
        )
    if not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise missing_extra("`precision: int8`", "onnx onnxruntime", "onnx")


def _require_untouched(name: str, card: Card, parent: Node) -> None:
    for step in parent.lineage():
        is_idle = step.params.get("stats") == card.inputs["stats"] and "float16" not in step.params
        if step.parent and not (step.kind == "normalise" and is_idle):
            raise UsageError(
                f"{card.name} takes the output of its library's processor, which is no picture "
                f"for '{step.name}' to change. Give '{name}' `input: {step.root.name}`."
            )


def _require_width(name: str, given: int, shape: list[int]) -> None:
    width = shape[0] if len(shape) >= 3 else shape[-1]
    if given not in (1, width) and not (width == 1 and len(shape) == 3):  # grey becomes RGB
        raise width_error(name, given, width)


def _inputs_of(specs: dict[str, StepSpec]) -> dict[str, str | None]:
    inputs: dict[str, str | None] = {}
    for name, spec in specs.items():
        if isinstance(spec, LoadSpec):
            if spec.input:
                raise UsageError(f"The step '{name}' reads the source. Remove its `input:`.")
        elif not inputs:
            raise UsageError(f"The first step, '{name}', has no input. Put `load: {{}}` above it.")
        elif spec.input and spec.input not in inputs:
            raise UsageError(
                f"The input of '{name}' must be a step above it, and '{spec.input}' is not. "
                + suggest(spec.input, inputs)
            )
        inputs[name] = None if isinstance(spec, LoadSpec) else spec.input or list(inputs)[-1]
    for name, spec in specs.items():
        if not spec.keep and name not in inputs.values():
            raise UsageError(f"No step reads '{name}', so it needs `keep: true` to be of any use.")
    return inputs
