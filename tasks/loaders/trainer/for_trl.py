"""Examples that TRL's trainers accept, and leave as they are.

Those trainers take only a `datasets.Dataset`, which they would tokenise and cut with `map`.
"""

from typing import Any, Self

import datasets

from tensorprep.errors import UsageError
from tensorprep.tasks.loaders.frameworks import trl_setup
from tensorprep.tasks.loaders.trainer.collating import POSITIONS, REFERENCE
from tensorprep.tasks.loaders.trainer.examples import Examples

_OF_A_TABLE = ("_data", "_info", "_indices", "_fingerprint", "_format", "_output")  # its attributes


class TrlExamples(Examples, datasets.Dataset):  # type: ignore[misc]
    """Examples that pass for a `datasets.Dataset`, though they hold no Arrow table."""

    format = {"type": None}  # noqa: RUF012
    cache_files = ()
    __reduce_ex__ = object.__reduce_ex__

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_OF_A_TABLE):
            raise _read_only()
        raise AttributeError(name)

    def __del__(self) -> None:
        """Do nothing, where a `datasets.Dataset` would close its table."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    @property
    def column_names(self) -> list[str]:
        return [*self[0]]

    def remove_columns(self, *arguments: Any, **options: Any) -> Self:
        """Keep all, since the collator passes on only what the model and the trainer take."""
        return self

    def map(self, *arguments: Any, **options: Any) -> Self:
        """Skip a step of a trainer's preparation, which the pipeline has done."""
        if not (setup := trl_setup()):
            raise _read_only()
        collator = setup.get("data_collator")
        if POSITIONS in self[0] and (not collator or type(collator).__module__.startswith("trl.")):
            raise UsageError(
                "Under TRL's own collator, packed rows would see each other. Pass the "
                "`data_collator` of for_trainer() too, and leave `packing` and `padding_free` off."
            )
        if "ref_model" in setup:
            _use_cached_reference(setup["self"], setup["args"], setup["ref_model"], self[0])
        return self

    filter = shuffle = map


def _use_cached_reference(trainer: Any, args: Any, ref_model: Any, example: dict[str, Any]) -> None:
    """Have a DPOTrainer that is being set up take the reference's scores from the batches."""
    if REFERENCE[0] not in example or args.ld_alpha is not None:
        if args.precompute_ref_log_probs:
            raise UsageError(
                "`precompute_ref_log_probs` needs a `logprobs` step in the pipeline, and no "
                "`ld_alpha`. Add that step, or remove the setting."
            )
    elif args.precompute_ref_log_probs or (ref_model is None and not args.sync_ref_model):
        args.precompute_ref_log_probs = trainer.precompute_ref_logps = True
        trainer._precompute_ref_logps = lambda dataset, *_: dataset


def _read_only() -> UsageError:
    return UsageError(
        "The examples of for_trainer() are read from the store, and cannot be changed as a "
        "datasets.Dataset can. Add a step to the pipeline, or choose rows with data.where()."
    )
