import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.services import CREDENTIALS
from tests.helpers import ROOT
from tests.sources import SOURCES, loading, write_source

pytestmark = pytest.mark.cluster


def test_workers_on_hosts_of_their_own_read_every_kind_of_source(run, tmp_path):
    apart = ["unshare", "--net", "--mount"]
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.call([*apart, "true"]):
        pytest.skip("needs iproute2, and the right to make namespaces")
    (tmp_path / "tmp").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env |= CREDENTIALS | {"PREFECT_API_URL": "http://10.77.0.1:4200/api", "no_proxy": "*"}
    env |= {name: str(tmp_path / name) for name in ("PREFECT_HOME", "TENSORPREP_CACHE")}
    env["TMPDIR"] = str(tmp_path / "tmp")
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [env.get("PYTHONPATH")])])
    command = [*apart, sys.executable, "-m", "tests.cluster.hosts"]
    with open("log.txt", "w") as log:
        code = subprocess.call(command, env=env, stdout=log, stderr=log, timeout=900)
    assert code == 0, Path("log.txt").read_text()[-5000:]

    found = json.loads(Path("found.json").read_text())
    assert [*found["sees ours"].values()] == [False, False]
    for name in SOURCES:
        far, near = found["sources"][name], run(loading(write_source(name, f"near/{name}")))
        assert (name, far["version"]) == (name, near.version)
        assert (name, far["here"], bool(far["there"])) == (name, [], True)
