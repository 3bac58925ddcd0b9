"""What a loader's saved state means to the loader that loads it."""

from typing import Any, NamedTuple

from tensorprep.errors import UsageError


class Resumption(NamedTuple):
    batches: int  # to skip
    earlier: list[tuple[int, int]]  # see `EpochSampler.earlier`
    free: tuple[str, ...]  # the settings that may differ from the saved ones


def read_state(state: dict[str, Any], has_other_ranks: bool, has_own_order: bool) -> Resumption:
    saved, batches = state["order"], state["batches"]
    earlier = [(ranks, taken) for ranks, taken in state.get("earlier", ())]
    if has_other_ranks and not (batches or earlier):
        return Resumption(0, [], ("ranks", "batch_size", "shards"))
    if has_other_ranks and has_own_order and saved["seed"] is not None:
        last = saved["ranks"], batches * (saved["batch_size"] or 1)
        return Resumption(0, [*earlier, last], ("ranks", "batch_size"))
    return Resumption(batches, earlier, ())


def require_same_order(saved: dict[str, Any], own: dict[str, Any], free: tuple[str, ...]) -> None:
    for setting in ("units", "chosen rows", *own):
        if setting not in free and saved.get(setting) != (value := own.get(setting)):
            raise UsageError(
                f"The state was saved with {setting} {saved.get(setting)}, but this "
                f"loader has {value}. Match it, or start an epoch afresh with set_epoch()."
            )
