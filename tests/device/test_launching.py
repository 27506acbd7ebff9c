"""Launches through the real hip-python and cuda-bindings, against stand-in runtimes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from device import scenarios, stand_in

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    root = tmp_path_factory.mktemp("runtimes")
    for runtime, directory in ((stand_in.Hip, "rocm/lib"), (stand_in.Cuda, "cuda")):
        (root / directory).mkdir(parents=True)
        (root / directory / runtime.FILE).write_bytes(stand_in.library_for(runtime))
    return {"ROCM_PATH": str(root / "rocm"), "LD_LIBRARY_PATH": str(root / "cuda")}


@pytest.mark.parametrize(("vendor", "name"), [(vendor, run.__name__) for vendor, run in scenarios.SCENARIOS])
def test_scenario(vendor, name, libraries, tmp_path):
    pytest.importorskip({"amd": "rocm.bindings", "nvidia": "cuda.bindings"}[vendor])
    environment = os.environ | libraries | {"PYTHONPATH": f"{TESTS.parent}:{TESTS}"}
    command = [sys.executable, scenarios.__file__, vendor, name]
    result = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    if result.returncode:
        pytest.fail(result.stderr, pytrace=False)
