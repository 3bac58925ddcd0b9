"""Training with each trainer, in one process or as one of two ranks: `python -m tests.trainers`."""

import os
import pickle
import sys
from pathlib import Path

import torch.distributed as dist
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import tensorprep as tp

TRAINERS = {
    "plain": (Trainer, TrainingArguments),
    "sft": (SFTTrainer, SFTConfig),
    "dpo": (DPOTrainer, DPOConfig),
}


def trainer_for(kind, model, given, **settings):
    """It does not learn, so that each loss is that of the saved model."""
    trainer, config = TRAINERS[kind]
    usual = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    usual |= {"learning_rate": 0, "per_device_train_batch_size": 2, "disable_tqdm": True}
    usual |= {"dataloader_pin_memory": False, "gradient_checkpointing": False}
    model = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, str) else model
    return trainer(model, args=config("out", **usual | settings), **given)


def batches_trained_on(trainer, **options):
    """The tokens of each step."""
    seen, step = [], trainer.training_step

    def noted(model, inputs, *rest, **named):
        seen.append(inputs["input_ids"].tolist())
        return step(model, inputs, *rest, **named)

    trainer.training_step = noted
    trainer.train(**options)
    return seen


def on_this_rank(model):
    seen = {}
    for kind in TRAINERS:
        given = (
            tp.open("pairs").for_trainer()
            if kind == "dpo"
            else tp.open("chats").for_trainer(pack=128)
        )
        settings = {"num_train_epochs": 2, "ddp_backend": "gloo", "per_device_train_batch_size": 1}
        trainer = trainer_for(
            kind, model, given, dataloader_num_workers=int(kind == "sft"), **settings
        )
        seen[kind] = batches_trained_on(trainer)
    return seen


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    # They meet in a file, so that no port is open to other hosts.
    dist.init_process_group("gloo", Path("meeting").absolute().as_uri(), rank=rank, world_size=2)
    Path(f"rank-{rank}").write_bytes(pickle.dumps(on_this_rank(sys.argv[1])))
    dist.destroy_process_group()
