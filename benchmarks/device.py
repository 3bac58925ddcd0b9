"""The steps' own rate on the best device here, beside the script's. It does without Prefect."""

import shutil
import statistics
import sys
import time
from argparse import Namespace
from pathlib import Path

import tensorprep as tp
from benchmarks.harness import PEERS, measure, print_table
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tensorprep.tasks.devices import choose_device
from tensorprep.tasks.worker.perform import perform


def main(options: Namespace) -> None:
    device = choose_device("auto")
    script = [sys.executable, PEERS / "script.py", options.photos, device, 2]
    precisions = ["fp32"] if device.type == "cpu" else ["fp32", "bf16", "fp16"]
    rates: dict[str, list[float]] = {name: [] for name in ("script", *precisions)}
    for _ in range(options.rounds + 1):  # the first round loads the model
        rates["script"].append(float(measure(*script).output))
        for precision in precisions:
            rates[precision].append(_rate(options.photos, precision))
    found = {name: statistics.median(measured[1:]) for name, measured in rates.items()}
    rows = [(name, rate, rate / found["script"]) for name, rate in found.items()]
    print_table(f"On {device}", ["tool", "images/s", "times the script"], rows)


def _rate(photos: Path, precision: str) -> float:
    shutil.rmtree(".tensorprep", ignore_errors=True)
    steps = {"load": {"keep": False}, "normalise": {}, "embed": {"precision": precision}}
    run = RunState(Job.of(tp.Pipeline(source=photos, steps=steps), Options()))
    with run.writing():
        plan = run.plan()
        start = time.perf_counter()
        for name in ("normalise", "embed"):
            perform(run.task("compute", plan.steps[name].missing), run.result)
        return len(plan.version.rows) / (time.perf_counter() - start)
