import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from tests.helpers import COMMAND, Trap, cli, cli_json, write_photos


def imported(stderr):
    return {line.rpartition("|")[2].strip() for line in stderr.splitlines()}


@pytest.mark.slow
def test_a_user_without_a_server(photos, tmp_path):
    alone = {"PREFECT_HOME": str(tmp_path / "prefect")}
    offline = alone | {"HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    written = cli_json("init", photos)
    assert written.pop("reading")[1] == "Classes: cat, dog."
    assert written == {"path": "photos.yaml", "notes": [], "warnings": []}
    first = cli_json("run", "photos.yaml", env=alone)
    assert (
        first["steps"]["embed"]["computed"] == first["rows"] == sum(first["splits"].values()) == 24
    )
    assert {"name", "version", "rejected", "ignored", "warnings"} < set(first)

    again = cli("run", photos, "--name", "photos", env=offline)
    assert "No Prefect server was needed" in again.stderr
    assert f"photos@{first['version']}: 24 rows" in again.stdout
    write_photos(photos, 2, start=24)
    Path(".tensorprep/index.sqlite").unlink()
    plan = cli("plan", photos, "--name", "photos", env=offline)
    assert plan.stdout.count("2 new rows") == 3
    assert "numpy" in imported(plan.stderr)
    assert not {"torch", "prefect"} & (imported(again.stderr) | imported(plan.stderr))

    script = "import sys, tensorprep as tp; tp.open('photos').loaders(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "torch" in modules
    assert "prefect" not in modules


@pytest.mark.slow
def test_a_terminal_gets_bars_with_rate_and_time_left(server, tmp_path):
    write_photos(tmp_path / "many", 120)
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen([*COMMAND, "run", "many"], stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ("━", "/120 rows", "/s, ", " left", "first run"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nowhere"], "nowhere does not exist"),
        (["run", "empty"], "holds no data"),
        (["run", "gone.yaml"], "no pipeline file gone.yaml"),
        (["run", "photos", "--device", "tpu"], "Unknown device 'tpu'"),
        (["run", "photos", "--device", "cuda:99"], "'cuda:99' is not available"),
        (["run", "photos", "--name", "../up"], "cannot name a dataset"),
        (["init", "photos", "-o", "photos"], "ends in .yaml"),
        (["inspect", "nothing.pt"], "no file nothing.pt"),
        (["serve", "photos"], "Give one schedule"),
        (["serve", "photos", "--cron", "nightly"], "not a cron expression"),
        (["serve", "photos", "--every", "1h", "--timezone", "Europe/Berlim"], "Europe/Berlin"),
    ],
)
@pytest.mark.slow
def test_mistakes_exit_with_2(photos, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    assert (
        message in cli(*arguments, code=2, env={"PREFECT_HOME": str(tmp_path / "prefect")}).stderr
    )


def test_init_overwrites_nothing(photos):
    Path("photos.yaml").write_text("mine")
    assert "exists already" in cli("init", photos, code=2).stderr
    assert Path("photos.yaml").read_text() == "mine"


@pytest.mark.parametrize("zipped", [True, False])
def test_inspect_shows_any_file_and_runs_none_of_it(zipped):
    content = {
        "a": {"b": torch.zeros(2, 3, dtype=torch.bfloat16)},
        "trap": Trap(),
        "metadata": {"n": 1},
    }
    torch.save(content, "x.pt", _use_new_zipfile_serialization=zipped)
    found = cli_json("inspect", "x.pt")
    assert found["content"]["a"] == {"b": {"dtype": "bfloat16", "shape": [2, 3], "device": "cpu"}}
    assert (found["metadata"], found["needs_code"]) == ({"n": 1}, ["posix.mkdir"])
    assert "b: bfloat16[2, 3]" in cli("inspect", "x.pt").stdout
    assert not os.path.exists("sprung")
    Path("x.pt").write_bytes(Path("x.pt").read_bytes()[:100])
    assert "cut short" in cli("inspect", "x.pt", code=1).stderr
