import os

import pytest


@pytest.fixture(autouse=True, scope="session")
def isolated_environment(tmp_path_factory):
    os.environ["HIPSR_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HIPSR_VERIFY_PASSES"] = "1"
    for name in ("HIPSR_TARGET", "HIPSR_CHECK", "HIPSR_DEBUG"):
        os.environ.pop(name, None)


@pytest.fixture(params=["cpu", "gfx942", "gfx1100"])
def target(request, monkeypatch):
    """Runs a test on the CPU, then on the simulator with 64-lane and 32-lane waves."""
    monkeypatch.setenv("HIPSR_TARGET", request.param)
    return request.param


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache for this test and its subprocesses."""
    monkeypatch.setenv("HIPSR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
