import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

# With what torch itself needs.
WITH_LITTLE = """
from importlib.machinery import PathFinder
KEPT = "torch torchgen torchvision numpy PIL typing_extensions sympy mpmath filelock fsspec".split()
def find_spec(name, path=None, target=None, find=PathFinder.find_spec):
    spec = find(name, path, target)
    is_other = spec and "site-packages" in str(spec.origin) and name.split(".")[0] not in KEPT
    return None if is_other else spec
PathFinder.find_spec = find_spec
"""


@pytest.mark.slow
def test_make_gpu_needs_only_torch_torchvision_numpy_and_pillow():
    Path("sitecustomize.py").write_text(WITH_LITTLE)
    Path("python").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "$@"\n'
    )  # with no pytest beside it
    Path("python").chmod(0o755)
    env = os.environ | {"PYTHONPATH": os.getcwd()}
    lacking = subprocess.run(["./python", "-c", "import pydantic"], env=env, capture_output=True)
    assert b"No module named 'pydantic'" in lacking.stderr

    command = ["make", "-C", ROOT, "gpu", f"GPU_PYTHON={os.path.abspath('python')}"]
    done = subprocess.run(command, text=True, env=env, capture_output=True)
    assert (done.returncode, "Ran 8 tests" in done.stderr) == (0, True), done.stderr
    (cosine,) = [
        line.split()[-2] for line in done.stdout.splitlines() if line.startswith("| fp32 ")
    ]
    assert float(cosine) > 0.999
