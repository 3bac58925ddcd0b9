"""Where a loader is in its epochs, and how a saved state restores that."""

from typing import Any, NamedTuple

from tensorprep.errors import UsageError
from tensorprep.tasks.loaders.frameworks import running_trainer
from tensorprep.tasks.loaders.order.own_order import tell_epoch
from tensorprep.tasks.loaders.order.sampler import EpochSampler


class Place:
    """A loader's epoch and batch. Each complete pass moves it on, unless an epoch is asked for."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.epoch = self.batches_done = 0
        self.is_restored = False
        self._resume_at, self._goes_on = 0, False
        self._head_start = 0  # the batches that stand for what other ranks did of this epoch
        self._seen_outside: int | None = None

    def move_to(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.batches_done, self._resume_at = epoch, 0, 0
            if isinstance(self._sampler, EpochSampler):
                self._sampler.earlier = {}
        self._seen_outside = self._outside_epoch()
        if isinstance(self._sampler, EpochSampler):
            self._sampler.epoch, self._sampler.asked_epoch = epoch, None

    @property
    def earlier(self) -> list[tuple[int, int]]:
        """The jobs that began this epoch with other ranks, as in `EpochSampler.earlier`."""
        is_ours = isinstance(self._sampler, EpochSampler)
        return list(self._sampler.earlier.get(self.epoch, ())) if is_ours else []

    @property
    def own_batches(self) -> int:
        """The batches of this epoch that were done with the present number of ranks."""
        return self.batches_done - self._head_start * bool(self.earlier)

    def restore(self, epoch: int, batches_done: int, earlier: list[tuple[int, int]]) -> None:
        self.move_to(epoch)
        self.batches_done = self._resume_at = batches_done
        self.is_restored = self._goes_on = True
        if isinstance(self._sampler, EpochSampler):
            self._sampler.earlier = {epoch: earlier}

    def skip(self, batches: int) -> None:
        """After `restore`, count more batches as done, so that the epoch keeps its length."""
        self._head_start = batches
        self.batches_done = self._resume_at = self._resume_at + batches

    def rewind(self) -> None:
        """Go back to the batch that a new pass starts at."""
        if self._knows_better_than(running_trainer()):
            self._resume_at, self._goes_on = self.batches_done, True
        self.batches_done = self._resume_at
        if not self._goes_on and isinstance(self._sampler, EpochSampler):
            self._sampler.earlier = {}

    def start_pass(self) -> None:
        asked = self._asked_epoch()
        self.move_to(self.epoch if asked is None else asked)
        self.batches_done, self._resume_at, self._goes_on = self._resume_at, 0, False

    def _asked_epoch(self) -> int | None:
        """Return the epoch that a training loop has asked for, or None.

        Loops written for a DistributedSampler, Lightning's among them, tell only the sampler.
        """
        if self._knows_better_than(trainer := running_trainer()):
            is_finished: bool = self._resume_at >= trainer.num_training_batches
            tell_epoch(self._sampler, epoch := self.epoch + is_finished)
            return epoch
        if isinstance(self._sampler, EpochSampler):
            return self._sampler.asked_epoch
        outside = self._outside_epoch()
        return None if outside == self._seen_outside else outside

    def _outside_epoch(self) -> int | None:
        """Return the epoch of the Trainer or of a user's sampler, neither of which tells us."""
        if trainer := running_trainer():
            return int(trainer.current_epoch)
        epoch = getattr(self._sampler, "epoch", None)
        return epoch if isinstance(epoch, int) and hasattr(self._sampler, "set_epoch") else None

    def _knows_better_than(self, trainer: Any) -> bool:
        """Whether to ignore a Trainer's epoch, and go on from where the last pass stopped.

        Resumed under `max_steps`, Lightning counts an epoch that has few batches or none.
        """
        return self.is_restored and trainer is not None and trainer.max_steps != -1


class Resumption(NamedTuple):
    batches: int  # to skip
    earlier: list[tuple[int, int]]  # see `EpochSampler.earlier`
    free: tuple[str, ...]  # the settings that may differ from the saved ones


def read_state(state: dict[str, Any], has_other_ranks: bool, has_own_order: bool) -> Resumption:
    """Work out where to resume a saved state, and which settings may differ from it."""
    saved, batches = state["order"], state["batches"]
    earlier = [(ranks, taken) for ranks, taken in state.get("earlier", ())]
    if has_other_ranks and not (batches or earlier):
        return Resumption(0, [], ("ranks", "batch_size", "shards"))
    if has_other_ranks and has_own_order and saved["seed"] is not None:
        last = saved["ranks"], batches * (saved["batch_size"] or 1)
        return Resumption(0, [*earlier, last], ("ranks", "batch_size"))
    return Resumption(batches, earlier, ())


def require_same_order(
    saved: dict[str, Any], present: dict[str, Any], free: tuple[str, ...]
) -> None:
    for setting in ("mix", "units", "chosen rows", "draws", *present):
        if setting not in free and saved.get(setting) != (value := present.get(setting)):
            raise UsageError(
                f"The state was saved with {setting} {saved.get(setting)}, but this "
                f"loader has {value}. Match it, or start an epoch afresh with set_epoch()."
            )
