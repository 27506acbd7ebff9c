"""Launches against stand-in runtimes."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from runtime import scenarios, stand_in
from systems import UNDER_QEMU, needs_linux

pytestmark = needs_linux
TESTS = Path(__file__).parents[1]
SCENARIOS = scenarios.every_scenario()


@pytest.fixture(scope="module")
def server_for(tmp_path_factory):
    """A CUDA build of PyTorch loads any `libcuda` that it finds, so only some import it or can find one."""

    @functools.cache
    def start(vendor, *modules):
        root, runtime = tmp_path_factory.mktemp("runtime"), scenarios.VENDORS[vendor][0]
        (root / "lib").mkdir()
        (root / "lib" / runtime.FILE).write_bytes(stand_in.library_for(runtime))
        paths = {"ROCM_PATH": str(root)} if vendor == "amd" else {"LD_LIBRARY_PATH": str(root / "lib")}
        environment = os.environ | paths | {"PYTHONPATH": f"{TESTS.parent}:{TESTS}"}
        command = [sys.executable, "-c", "from runtime import scenarios; scenarios.serve()", *modules]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return servers.enter_context(subprocess.Popen(command, env=environment, **pipes))

    with contextlib.ExitStack() as servers:
        yield start


@pytest.mark.parametrize(
    "number", range(len(SCENARIOS)), ids=[f"{vendor}-{run.__name__}" for vendor, run in SCENARIOS]
)
def test_scenario(number, server_for, tmp_path):
    vendor, run = SCENARIOS[number]
    if uses_pytorch := "pytorch" in run.__name__:
        pytest.importorskip("torch")
    if vendor == "nvidia":
        pytest.importorskip("cuda.bindings")
        if UNDER_QEMU and "comes_into_use" in run.__name__:
            pytest.skip("/proc/self/status counts QEMU's own libraries, not the program's")
    server = server_for(vendor, "torch") if uses_pytorch else server_for(vendor)
    print(number, tmp_path, file=server.stdin, flush=True)
    if status := int(server.stdout.readline()):
        pytest.fail(f"wait status {status}\n{(tmp_path / 'output').read_text()}", pytrace=False)
