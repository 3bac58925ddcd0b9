"""Whatever road a change takes into an own step, the old tensors do not come back."""

import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
from prefect.task_runners import ProcessPoolTaskRunner
from torch.nn.functional import one_hot

import tensorprep as tp
from tests import jobs
from tests.helpers import artifacts, cli, cli_json, computed, refused

# For each road: the files, with {n} for what changes, and whether the key follows it.
ROADS = {
    "sys.path": (
        {
            "lib/far.py": "from farther import GAIN",
            "lib/farther.py": "GAIN = {n}",
            "steps.py": "def mine(b):\n import sys\n"
            " sys.path.insert(0, str(Path(__file__).parent / 'lib'))\n"
            " import far\n return b * far.GAIN",
        },
        True,
    ),
    "plug-in": (
        {
            "base.py": "class Base: pass",
            "plug.py": "import base\nclass P(base.Base):\n gain = {n}",
            "steps.py": "import plug\nfrom base import Base\n"
            "def mine(b): return b * Base.__subclasses__()[0].gain",
        },
        True,
    ),
    "patched function": (
        {
            "patch.py": "import torch\ntorch.nn.functional.relu = lambda b: b * {n}",
            "steps.py": "import patch, torch\ndef mine(b): return torch.nn.functional.relu(b)",
        },
        True,
    ),
    "hidden file": (
        {
            "conf/.gain": "{n}",
            "steps.py": "import tensorprep as tp\n@tp.step(files='conf')\n"
            "def mine(b): return b * int(Path('conf/.gain').read_text())",
        },
        True,
    ),
    "listed folder": (
        {
            "conf/a": "{n}",
            "steps.py": "def mine(b): return b * int(next(Path('conf').iterdir()).read_text())",
        },
        True,
    ),
    "program": (
        {
            "level": "{n}",
            "steps.py": "import subprocess\n"
            "def mine(b): return b * int(subprocess.check_output('cat level', shell=True))",
        },
        False,
    ),
}


def write(files, n):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(
            "from pathlib import Path\n" * name.endswith(".py") + text.format(n=n)
        )


@pytest.fixture
def afresh():
    """Runs `steps:mine` in a new process, and gives its first value."""

    def afresh(**settings):
        with ProcessPoolExecutor(1, jobs.processes) as process:
            return process.submit(jobs.own_step, Path.cwd(), settings).result()

    return afresh


@pytest.mark.slow
@pytest.mark.parametrize("road", ROADS)
def test_a_change_by_any_road(afresh, road):
    files, is_hashed = ROADS[road]
    write(files, 2)
    assert (afresh(), afresh()) == ((2, 8), (2, 0))
    write(files, 3)
    if not is_hashed:
        with refused(r"'mine' now gives other values for the row \d.*files=.*`salt`"):
            afresh()
    assert afresh(**{} if is_hashed else {"salt": "new"}) == (3, 8)


@pytest.mark.slow
def test_random_weights_that_are_made_at_first_use(afresh):
    Path("steps.py").write_text(
        "import functools, torch\n@functools.cache\ndef network():\n torch.seed()\n"
        " return torch.nn.Linear(1, 1)\ndef mine(b): return network()(b)"
    )
    afresh()
    with refused("unseeded weights"):
        afresh()


def gain():
    """Python raises no audit event for this, so no trace has it."""
    return float(os.readlink("gain"))


def set_gain(value):
    Path("gain").unlink(missing_ok=True)
    Path("gain").symlink_to(value)


def scaled(batch):
    return batch * gain()


def rows(count=40, **steps):
    source = torch.arange(1.0, count + 1)[:, None].repeat(1, 3)
    return tp.Pipeline(source=source, steps={"load": {}} | steps)


@pytest.fixture(autouse=True)
def _gain(_own_folder):
    set_gain("1")


@pytest.mark.slow
def test_a_spot_check_costs_a_few_rows_and_leaves_no_trace(run, server):
    def logged(batch):
        with open("log", "a") as log:
            log.write("." * len(batch))
        return batch

    run(rows(mine=logged))
    Path("log").write_text("")
    stored = artifacts("*")
    tp.plan(rows(mine=logged))
    assert Path("log").read_text() == ""
    again = run(rows(mine=logged))
    assert (Path("log").read_text(), computed(again), artifacts("*")) == ("....", [0, 0], stored)
    assert again.summary["steps"]["mine"]["spot_checked"] == 4
    assert "mine: spot check of 4 rows" in server.tasks(again.summary["flow_run_id"])


@pytest.mark.parametrize(
    "steps",
    [
        {"mine": scaled},
        {"mine": {"use": scaled, "keep": False}, "normalise": {"stats": {"mean": 0, "std": 2}}},
        {"mine": {"use": "augment", "transforms": [scaled], "epochs": 2}},
        {"mine": lambda batch: [str(gain())] * len(batch)},
        {"mine": lambda batch: (batch, batch[:, 0] * gain())},
        {"mine": lambda batch: torch.cat([batch * gain(), batch + 1.7e9], 1)},
        {"mine": lambda batch: (batch + (gain() > 1)).byte()},
        {"mine": lambda batch: one_hot(batch[:, 0].long() + (gain() > 1), 20_000)},
        {"mine": lambda batch: one_hot(batch[:, 0].long() + (gain() > 1), 20_000) - 0.1},
        {"vouched": {"use": lambda b: b + 1, "version": 1, "keep": False}, "mine": scaled},
    ],
)
def test_a_stale_step_stops_the_run_before_it_adds_rows(run, steps):
    first, stored = run(rows(**steps)), artifacts("*")
    set_gain("1.01")
    with refused(r"'mine' now gives other values for the row \d+ "):
        run(rows(50, **steps))
    assert (tp.open("data").version, artifacts("*")) == (first.version, stored)


def test_rows_that_outlive_the_input_that_they_were_made_from(run):
    def pipeline(keep):
        stats = {"mean": 0, "std": 2}
        return rows(mine={"use": scaled, "keep": keep}, normalise={"stats": stats})

    run(pipeline(False))
    set_gain("2")
    for _ in range(2):
        with refused("'mine' now gives other values"):
            run(pipeline(True))
    assert run(pipeline(True), store="new").summary["steps"]["normalise"]["spot_checked"] == 0


def test_own_code_keeps_the_callers_default_dtype_under_a_key_of_its_own(run):
    pipeline = rows(mine=lambda batch: torch.ones(len(batch)) / 3)
    torch.set_default_dtype(torch.float64)
    try:
        assert run(pipeline)["mine"].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert run(pipeline)["mine"].dtype == torch.float32


def test_a_spot_check_leaves_the_callers_random_numbers_alone(run):
    def noise(batch, seeds):
        return torch.stack([torch.manual_seed(seed) and torch.rand(3) for seed in seeds.tolist()])

    run(rows(mine=noise))
    before = torch.manual_seed(0).get_state()
    run(rows(mine=noise))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_row_that_failed_is_checked_again(run):
    pipeline = rows(mine=lambda batch: torch.where(batch <= 3, batch * gain(), batch))
    run(pipeline)
    set_gain("2")
    with refused("other values"):
        for _ in range(100):
            tp.run(pipeline, quiet=True)
    for _ in range(4):
        with refused("other values"):
            tp.run(pipeline, quiet=True)


def test_rounding_passes(run, monkeypatch):
    run(rows(mine=scaled))
    set_gain("1.00001")
    assert computed(run(rows(mine=scaled))) == [0, 0]
    set_gain("1.005")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "another")
    assert computed(run(rows(mine=scaled))) == [0, 0]


def test_the_check_can_be_turned_off_at_no_cost(run):
    def mine(batch):
        return batch * gain()

    versioned = {"use": scaled, "version": 1}
    run(rows(mine=tp.step(mine), vouched=versioned))
    set_gain("2")
    assert computed(run(rows(mine=tp.step(spot_check=False)(mine), vouched=versioned))) == [0] * 3


@pytest.mark.slow
def test_the_check_runs_on_a_worker_and_without_a_server(run, server, tmp_path):
    torch.save(torch.ones(8, 1), "rows.pt")
    write({"steps.py": "import os\ndef mine(b): return b * float(os.readlink('gain'))"}, 0)
    Path("p.yaml").write_text("source: rows.pt\nsteps: {load: {}, mine: {use: 'steps:mine'}}")
    run("p.yaml")
    alone = {"PREFECT_HOME": str(tmp_path / "no server")}
    unchanged = cli_json("run", "p.yaml", env=alone)
    assert (unchanged["flow_run_id"], unchanged["steps"]["mine"]["spot_checked"]) == (None, 4)
    set_gain("2")
    assert "other values" in cli("run", "p.yaml", env=alone, code=2).stderr
    with refused("other values"):
        run("p.yaml", runner=ProcessPoolTaskRunner(max_workers=1))


def test_clutter_in_a_declared_folder_changes_nothing(run):
    Path("conf/.git").mkdir(parents=True)
    pipeline = rows(mine={"use": scaled, "files": ["conf"]})
    run(pipeline)
    for name in (".git/HEAD", ".DS_Store", "._a", ".a.txt.swp"):
        Path("conf", name).touch()
    assert computed(run(pipeline)) == [0, 0]
