"""Prefect and the calling process carry out one body, and draw one graph."""

import subprocess
import sys
from contextlib import suppress

import pytest
from rich.console import Console

import tensorprep as tp
from tensorprep.errors import TransientError
from tensorprep.flows import flow, prefect_flow
from tensorprep.flows.execute import engine
from tensorprep.flows.execute.engine import Engine, NeedsPrefect
from tensorprep.flows.execute.executor import CACHED, Errand
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tests.helpers import assert_same, small, write_photos

QUIET = Console(quiet=True)


def test_both_ways_give_the_same_version_and_the_same_graph(server, photos):
    def brightness(images):
        return images.float().mean((1, 2, 3))

    branch = {"brightness": {"use": brightness, "input": "load"}}
    pipeline = small(photos, **branch, scaled={"use": "normalise", "input": "embed"})
    for start in (24, 28, None):  # a first run, an increment, and a run without work
        if start:
            write_photos(photos, 4, start=start)
        by_prefect = tp.run(pipeline, quiet=True)
        run = RunState(Job.of(pipeline, Options(store="here")))
        record = flow.prepare(run, here := Engine(run), QUIET)

        assert record.summary["flow_run_id"] is None
        assert_same(by_prefect, tp.open("photos", store="here"))
        flow_run = by_prefect.summary["flow_run_id"]
        states = {t.title: "Cached" if t.kind == CACHED else "Completed" for t in here.graph}
        assert server.tasks(flow_run) == states
        assert server.edges(flow_run) == {(a.title, t.title) for t in here.graph for a in t.above}


@pytest.mark.slow
def test_tp_run_calls_the_flow_of_deployments_and_its_named_tasks(server, photos):
    flow_run = tp.run(small(photos, same=lambda batch: batch), quiet=True).summary["flow_run_id"]
    server.tasks(flow_run)
    functions = {
        task["task_key"].partition("-")[0] for task in server.of_run("task_runs", flow_run)
    }
    assert functions == {"scan", "load", "normalise", "embed", "step", "build_loaders"}
    assert flow.preprocess is prefect_flow.preprocess
    shown = server.get(f"/flow_runs/{flow_run}")
    assert shown["flow_version"] == flow.preprocess.version
    assert shown["parameters"].keys() == {"target", "store", "name", "pipeline"}


@pytest.mark.parametrize("stats", ["model", "fit"])
@pytest.mark.parametrize("tasks", range(1, 6))
def test_a_run_that_is_taken_over_at_any_task_computes_and_counts_each_row_once(
    photos, tasks, stats
):
    class Relieved(Engine):
        def is_relieved(self):
            return self.started >= tasks

    def brightness(images):
        return images.mean((1, 2, 3))

    steps = {"normalise": {"stats": stats}, "brightness": {"use": brightness, "input": "normalise"}}
    pipeline = small(photos, **steps)
    run = RunState(Job.of(pipeline, Options(store="here")))
    with run.writing():
        with suppress(NeedsPrefect):
            flow.prepare(run, Relieved(run), QUIET)
        run.hand_over()
        record = flow.prepare(run, second := Engine(run), QUIET)

    assert [step["computed"] for step in record.summary["steps"].values()] == [24] * 4
    assert [run.result.counts[step] for step in ("load", "embed", "brightness")] == [24] * 3
    titles = " ".join(task.title for task in second.graph)
    assert "cached" not in titles
    assert tasks < 3 or "load: 24 rows computed before the flow" in titles
    assert_same(tp.open("photos", store="here"), tp.run(pipeline, quiet=True))


@pytest.mark.parametrize("faults", [3, 4])
def test_the_process_tries_again_as_often_as_prefect(photos, monkeypatch, faults):
    monkeypatch.setattr(engine.time, "sleep", (pauses := []).append)

    def flaky():
        if len(pauses) < faults:
            raise TransientError("Not yet.")
        return "done"

    call = Engine(RunState(Job.of(photos, Options()))).call
    if faults == 3:
        assert call(Errand("load", "flaky", flaky)).result == "done"
    else:
        with pytest.raises(TransientError, match="Not yet"):
            call(Errand("load", "flaky", flaky))
    assert pauses == [1, 2, 4]


@pytest.mark.slow
def test_prefect_leaves_pythons_random_generator_to_the_steps(server, photos):
    """In a new process, since the first ping comes as Prefect connects."""
    script = (
        "import random, tensorprep as tp, tensorprep.flows.prefect_flow\n"
        "before = random.getstate()\n"
        "tp.run(tp.Pipeline(source='photos', steps={'load': {'size': 8}}), quiet=True)\n"
        "assert random.getstate() == before"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
