"""Short training runs under each framework, which note the rows that each epoch gave.

They run in the test's own process, or as one of two ranks: `python -m tests.training STORE`.
"""

import itertools
import math
import os
import pickle
import sys
import traceback
from collections import defaultdict
from functools import partial
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import compare_versions
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data as td

import tensorprep as tp

ROWS = {"train": 51, "val": 11, "test": 7}
EPOCHS = 4
BATCH = 5


class Reversed(td.Sampler):
    """A user's sampler whose order follows `set_epoch`."""

    epoch = 0

    def __len__(self):
        return ROWS["train"]

    def __iter__(self):
        return iter(torch.arange(len(self)).flip(0).roll(self.epoch).tolist())

    def set_epoch(self, epoch):
        self.epoch = epoch


def seeded():
    return torch.Generator().manual_seed(3)


def persistent():
    return {"num_workers": 1, "persistent_workers": True}


OPTIONS = {
    "plain": dict,
    "made before the group": dict,
    "persistent workers": persistent,
    "unsharded": lambda: {"shard": False},
    "balanced": lambda: {"balanced": True},
    "sampler": lambda: {"sampler": Reversed()},
    "random sampler": lambda: {"sampler": td.RandomSampler(range(51), generator=seeded())},
    "generator": lambda: {"generator": seeded(), "shard": False},
    "generator and workers": lambda: {"generator": seeded(), "shard": False} | persistent(),
}

RAGGED = {
    "padded": {"pad": -1, "batch_size": BATCH},
    "bucketed": {"bucket": True, "batch_size": 3},
    "budget": {"pad": -1, "bucket": True, "budget": 20},
    "packed": {"pack": 8, "batch_size": 3},
}

_meetings = itertools.count()


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def start_group():
    """They meet in a file, so that no port is open to other hosts."""
    meeting = Path(f"meeting-{next(_meetings)}").absolute().as_uri()
    dist.init_process_group("gloo", meeting, rank=int(os.environ["RANK"]), world_size=2)


def wait():
    if dist.is_initialized():
        dist.barrier()


def make_loaders(data, case):
    if case in RAGGED:
        return data.loaders("tokens", **RAGGED[case])
    is_early = case == "made before the group" and dist.is_initialized()
    if is_early:
        wait()
        dist.destroy_process_group()
    common = {"batch_size": BATCH, "dtype": torch.float64}
    loaders = data.loaders(**common) | {"train": data.loader("train", **common, **OPTIONS[case]())}
    if is_early:
        start_group()
    return loaders


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = defaultdict(list)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        self.seen["train"].append(batch[0])
        return self.weight * 1

    def on_validation_start(self):
        self.seen["val"].clear()

    def validation_step(self, batch):
        self.seen["val"].append(batch[0])
        self.log("one", 1.0, sync_dist=True, batch_size=1)  # would hang if ranks fell out of step

    def test_step(self, batch):
        self.seen["test"].append(batch[0])

    def predict_step(self, batch):
        self.seen["predict"].append(batch[0])


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    place = {"accelerator": "cpu", "devices": ranks(), "strategy": "ddp" if ranks() > 1 else "auto"}
    length = {"max_epochs": EPOCHS, "enable_checkpointing": "callbacks" in options}
    return lightning.Trainer(**quiet | place | length | options)


def lightning_fit(data, case, folder, *, by_steps=False, **options):
    """What a whole run saw; and for some checkpoints, the steps before and what came after."""
    steps = math.ceil(ROWS["train"] / ranks() / BATCH)
    if case in RAGGED:
        steps = len(make_loaders(data, case)["train"])
    if by_steps:
        options |= {"max_epochs": -1, "max_steps": EPOCHS * steps}

    def fit(checkpoint=None, **changes):
        loaders, model = make_loaders(data, case), Model()
        running = trainer(**options | changes)
        running.fit(model, loaders["train"], loaders["val"], ckpt_path=checkpoint)
        return running, loaders, model

    def saver(name, **when):
        kind = type(name, (ModelCheckpoint,), {})  # Lightning wants them told apart
        return kind(folder, name + "-{step}", save_top_k=-1, auto_insert_metric_name=False, **when)

    running, loaders, model = fit(
        callbacks=[
            saver("batch", every_n_train_steps=2),
            saver("val", save_on_train_epoch_end=False),
            saver("epoch", save_on_train_epoch_end=True),
        ]
    )
    running.test(model, loaders["test"], verbose=False)
    running.predict(model, loaders["test"], return_predictions=False)
    moments = [("batch", 2 * steps - 2), *((name, 2 * steps) for name in ("batch", "val", "epoch"))]
    if by_steps:
        stopped = fit(max_steps=steps + 2)[0]
        stopped.save_checkpoint(f"{folder}/stopped-{steps + 2}.ckpt")
        moments.append(("stopped", steps + 2))
    return model.seen, {
        f"{name}-{done}": (done, fit(f"{folder}/{name}-{done}.ckpt")[2].seen)
        for name, done in moments
    }


def accelerate_fit(data, case, folder, **configuration):
    """The loop of Accelerate's own examples, which never calls `set_epoch`."""

    def fit(checkpoint=None, first_epoch=0, skipped=0):
        settings = DataLoaderConfiguration(**configuration)
        accelerator, seen = Accelerator(cpu=True, dataloader_config=settings), defaultdict(list)
        train, val, test = accelerator.prepare(*make_loaders(data, case).values())
        done = first_epoch * len(train) + skipped
        if checkpoint:
            accelerator.load_state(f"{folder}/{checkpoint}")
        prefix = f"{folder}/{checkpoint}/" if checkpoint else f"{folder}/"
        for epoch in range(first_epoch, EPOCHS):
            is_partial = skipped and epoch == first_epoch
            batches = accelerator.skip_first_batches(train, skipped) if is_partial else train
            for inputs, _ in batches:
                seen["train"].append(inputs)
                if epoch == 1:
                    accelerator.save_state(f"{prefix}batch-{done + len(seen['train'])}")
            accelerator.save_state(f"{prefix}epoch-{epoch}")
        assert done + len(seen["train"]) == EPOCHS * len(train)
        for split, loader in {"val": val, "test": test}.items():
            if case in RAGGED:  # Accelerate gathers only tensors of one shape
                seen[split] = [inputs for inputs, _ in loader]
                continue
            gathered = [accelerator.gather_for_metrics(inputs) for inputs, _ in loader]
            seen[split] = gathered if accelerator.is_main_process else []
        wait()
        return done, seen

    whole = fit()[1]
    steps = len(whole["train"]) // EPOCHS
    middle = f"batch-{steps + 2}"
    starts = [
        (middle, 1, 2),
        (f"batch-{2 * steps}", 2, 0),
        ("epoch-1", 2, 0),
        (f"{middle}/batch-{steps + 3}", 1, 3),  # saved by a run that had resumed
        (f"{middle}/epoch-1", 2, 0),
    ]
    if "dispatch_batches" in configuration:  # then Accelerate skips too few, of any loader
        starts = starts[1:3]
    # Older versions crash on any loader that has no batches left.
    if case == "plain" and not configuration and compare_versions("accelerate", ">=", "1.16"):
        starts.append((f"batch-{2 * steps}", 1, steps))
    return whole, {start: fit(*start) for start in starts}


def torch_fit(data, case, folder):
    states = []

    def fit(state=None):
        loaders, seen = make_loaders(data, case), []
        train = loaders.pop("train")
        if state:
            train.load_state_dict(state)
        for epoch in range(train.epoch, EPOCHS):
            if case == "sampler":
                train.sampler.set_epoch(epoch)
            for inputs, _ in train:
                seen.append(inputs)
                states.append(train.state_dict())
        return {split: [x for x, _ in loader] for split, loader in loaders.items()} | {
            "train": seen
        }

    whole = fit()
    steps = len(whole["train"]) // EPOCHS
    return whole, {done: (done, fit(states[done - 1])) for done in (steps + 2, 2 * steps)}


def datamodule_fit(data):
    model, module = Model(), data.datamodule(batch_size=BATCH, dtype=torch.float64)
    (running := trainer()).fit(model, module)
    running.test(model, module, verbose=False)
    return model.seen


def tested_on_one_rank(data):
    """What Lightning recommends after a fit on several."""
    model, loaders = Model(), make_loaders(data, "made before the group")
    if dist.get_rank() == 0:
        trainer(devices=1, strategy="auto").test(model, loaders["test"], verbose=False)
    return model.seen


def fabric_epochs(data):
    loaders = make_loaders(data, "made before the group")
    (fabric := lightning.Fabric(accelerator="cpu", strategy="ddp", devices=ranks())).launch()
    train, *others = fabric.setup_dataloaders(*loaders.values())
    seen = {"train": [inputs for _ in range(EPOCHS) for inputs, _ in train]}
    assert len(seen["train"]) == EPOCHS * len(train)
    return seen | {s: [x for x, _ in rest] for s, rest in zip(("val", "test"), others, strict=True)}


# Without a framework, ranks share out only a loader's own order, if it was made in their group.
SHARDED = ("plain", "persistent workers", "balanced")
FITS = {
    **{f"torch, {case}": partial(torch_fit, case=case) for case in OPTIONS},
    **{f"lightning, {case}": partial(lightning_fit, case=case) for case in OPTIONS},
    **{f"accelerate, {case}": partial(accelerate_fit, case=case) for case in OPTIONS},
    "lightning, counting steps": partial(lightning_fit, case="plain", by_steps=True),
    "lightning, counting steps with a sampler": partial(
        lightning_fit, case="sampler", by_steps=True
    ),
    "lightning, reloading": partial(
        lightning_fit, case="sampler", reload_dataloaders_every_n_epochs=1
    ),
    "accelerate, dispatching": partial(accelerate_fit, case="plain", dispatch_batches=True),
    "accelerate, seedable": partial(
        accelerate_fit, case="generator", use_seedable_sampler=True, data_seed=3
    ),
}
# The copy that skips batches draws a number of its own from the generator.
del FITS["accelerate, generator and workers"]
RAGGED_FITS = {
    f"{fit.__name__}, {case}": partial(fit, case=case)
    for fit in (lightning_fit, accelerate_fit)
    for case in RAGGED
}
FITS_ON_RANKS = [
    name
    for name in FITS
    if "generator and workers" not in name
    and (not name.startswith("torch") or name.removeprefix("torch, ") in SHARDED)
]


def main(store):
    start_group()
    data, results = tp.open("data", store=store), {}
    jobs = {name: partial(FITS[name], folder=name) for name in FITS_ON_RANKS}
    jobs |= {name: partial(fit, folder=name) for name, fit in RAGGED_FITS.items()}
    jobs |= {"module": datamodule_fit, "one": tested_on_one_rank, "fabric": fabric_epochs}
    for name, job in jobs.items():
        try:
            results[name] = job(data)
        except Exception:
            results[name] = traceback.format_exc()
        wait()
    Path(f"rank-{dist.get_rank()}").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
