import json
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import tensorprep as tp
from tests.helpers import COMMAND, Api, assert_same, background, cli, write_photos

STEPS = "{load: {size: 32}, normalise: {}, embed: {}, mine: {use: 'steps:mine'}}"


@pytest.mark.slow
def test_each_change_gives_a_flow_run(run, server, photos):
    Path("steps.py").write_text("def mine(batch):\n    print('noise')\n    return batch")
    Path("p.yaml").write_text(f"source: photos\nsteps: {STEPS}\n")
    with background([*COMMAND, "watch", "p.yaml", "--json"], stdout=subprocess.PIPE) as watch:

        def outcome():
            return json.loads(watch.stdout.readline())

        def computed():
            summary = outcome()
            assert server.tasks(summary["flow_run_id"])["build loaders"] == "Completed"
            assert summary["rejected"] == []
            return [step["computed"] for step in summary["steps"].values()]

        assert computed() == [24] * 4
        content = (write_photos(Path("new"), 1, start=24) / "cat/0024.png").read_bytes()
        with (photos / "cat/slow.png").open("wb", buffering=0) as file:
            for at in range(20):  # as from a slow upload
                file.write(content[at * len(content) // 20 : (at + 1) * len(content) // 20])
                time.sleep(0.05)
        assert computed() == [1] * 4
        Path("steps.py").write_text("def mine(batch) return 2 * batch")
        assert "Importing 'steps' failed" in outcome()["error"]
        Path("steps.py").write_text("def mine(batch): return 2 * batch")
        assert computed() == [0, 0, 0, 25]
        Path("out.txt").write_text("cat/0000.png")
        Path("p.yaml").write_text(f"source: photos\nsteps: {STEPS}\nexclude: out.txt")
        assert outcome()["rows"] == 24
        Path("out.txt").write_text("cat/0000.png\ndog/0001.png")
        assert outcome()["rows"] == 23
    assert watch.returncode == 0
    assert_same(tp.open("p"), run("p.yaml", store="fresh"))


@pytest.mark.slow
def test_it_outlives_mistakes_and_its_server_and_ignores_its_own_log(photos, tmp_path):
    Path("p.yaml").write_text("source: photos\nsteps: {load: {size: 8}, mine: {use: 'steps:mine'}}")
    command, env = (
        [*COMMAND, "watch", "p.yaml", "--json", "--port", "0"],
        {"PREFECT_HOME": str(tmp_path / "home")},
    )
    with (
        (photos / "watch.log").open("w") as log,
        background(command, env, stdout=subprocess.PIPE, stderr=log) as watch,
    ):
        assert "Put steps.py in" in json.loads(watch.stdout.readline())["error"]
        Path("steps.py").write_text("def mine(batch): return batch")
        assert json.loads(watch.stdout.readline())["rows"] == 24
        (own_server,) = psutil.Process(watch.pid).children()
        own_server.kill()
        time.sleep(2)  # in which the log would have started a run
        (photos / "cat/0000.png").unlink()
        summary = json.loads(watch.stdout.readline())
        assert summary["rows"] == 23
        (found,) = (tmp_path / "home").glob("tensorprep-server@*.json")
        address = json.loads(found.read_text())["address"]
        password = tmp_path / "home/tensorprep-server.password"
        second = Api({"api": f"{address}/api", "ui": address, "password_file": password})
        assert second.tasks(summary["flow_run_id"])["build loaders"] == "Completed"


@pytest.mark.slow
def test_what_cannot_be_watched():
    assert "does not exist" in cli("watch", "nowhere", code=2).stderr
    assert "use `serve`" in cli("watch", "s3://bucket/photos", code=2).stderr
