import json
import shutil
import site
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.helpers import ROOT, write_photos


def sh(*command, **options):
    return subprocess.check_output([*map(str, command)], text=True, **options)


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(["tensorprep", *path.parent.relative_to(base).parts])
        for base, folders in (
            (ROOT, ["flows", "storage", "tasks"]),
            (ROOT / "src/tensorprep", ["."]),
        )
        for folder in folders
        for path in (base / folder).rglob("*.py")
    }
    assert set(listed) == found


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_beside_a_users_flows_and_tasks(server, tmp_path, way):
    checkout = tmp_path / "checkout"
    shutil.copytree(
        ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info")
    )
    if way == "wheel":
        sh(sys.executable, "-m", "build", cwd=checkout)  # builds the wheel from the sdist
        (package,) = checkout.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "all"]):
            sh("git", *command, cwd=checkout)
        package = f"git+file://{checkout}"
    sh(sys.executable, "-m", "venv", "venv")
    sh("venv/bin/pip", "install", "--quiet", "--no-deps", package)
    shutil.rmtree(checkout)
    # Borrow the gigabytes of dependencies. The editable install is a .pth there, and stays unread.
    (packages,) = Path("venv/lib").glob("*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])

    for name in ("flows", "tasks", "storage"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise SystemExit('the wrong package')")
    write_photos(tmp_path / "photos", 6)
    summary = json.loads(sh("venv/bin/tensorprep", "run", "photos", "--json"))
    assert summary["steps"]["embed"]["computed"] == 6
    script = (
        "import tensorprep as t, tensorprep.flows as f; print(t.run('photos').version, f.__file__)"
    )
    version, path = sh("venv/bin/python", "-c", script).split()
    assert version == summary["version"]
    assert Path(path).is_relative_to(tmp_path / "venv")


@pytest.mark.slow
def test_the_demo_leaves_a_users_photos_alone(server, photos):
    before = {path: path.stat().st_ctime_ns for path in photos.rglob("*")}
    shown = sh(sys.executable, ROOT / "examples/demo.py", photos, stderr=subprocess.STDOUT)
    assert all(part in shown for part in ("first run", "cached", "10 new rows", "train accuracy"))
    assert {path: path.stat().st_ctime_ns for path in photos.rglob("*")} == before
