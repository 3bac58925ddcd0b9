import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

# With what torch itself needs.
WITH_LITTLE = """
import runpy
from importlib.machinery import PathFinder
KEPT = "torch torchgen torchvision numpy PIL typing_extensions sympy mpmath filelock fsspec".split()
def find_spec(name, path=None, target=None, find=PathFinder.find_spec):
    spec = find(name, path, target)
    is_other = spec and "site-packages" in str(spec.origin) and name.split(".")[0] not in KEPT
    return None if is_other else spec
PathFinder.find_spec = find_spec
runpy.run_module("benchmarks", run_name="__main__")
"""


@pytest.mark.slow
def test_the_device_suite_needs_only_torch_torchvision_numpy_and_pillow():
    command = [sys.executable, "-c", WITH_LITTLE, "device", "--rounds", "1"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src")])}
    lines = subprocess.check_output(command, text=True, env=env).splitlines()
    (cosine,) = [line.split()[-2] for line in lines if line.startswith("| fp32 ")]
    assert float(cosine) > 0.999
