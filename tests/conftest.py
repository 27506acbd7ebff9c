import os
import zlib

import pytest


@pytest.fixture(autouse=True, scope="session")
def isolated_environment(tmp_path_factory):
    os.environ["HIPSR_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HIPSR_VERIFY_PASSES"] = "1"
    for name in ("HIPSR_TARGET", "HIPSR_CHECK", "HIPSR_DEBUG"):
        os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption("--only-target", metavar="NAME", help="run the kernel tests alone, all on this target")


def pytest_collection_modifyitems(config, items):
    """One kernel test in twelve runs on NVIDIA's code, unless --only-target asks for them all."""

    def is_wanted(item):
        is_kernel_test = hasattr(item, "callspec") and item.get_closest_marker("kernel_test")
        if chosen := config.getoption("--only-target"):
            return is_kernel_test and item.callspec.params["target"] == chosen
        is_sampled = is_kernel_test and item.callspec.params["target"] == "sm_90"
        return not is_sampled or zlib.crc32(item.name.encode()) % 12 == 0

    items[:] = filter(is_wanted, items)


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    if "target" in metafunc.fixturenames and not any("target" in mark.args[0] for mark in marks):
        chosen = metafunc.config.getoption("--only-target")
        names = [chosen] if chosen else ["cpu", "gfx942", "gfx1100", "sm_90"]
        targets = [pytest.param(name, marks=pytest.mark.kernel_test) for name in names]
        metafunc.parametrize("target", targets, indirect=True)


def pytest_configure(config):
    config.addinivalue_line("markers", "kernel_test: runs on each target of the `target` fixture")


@pytest.fixture
def target(request, monkeypatch):
    """Runs a test on the CPU, then on the simulator with 64-lane and 32-lane waves."""
    monkeypatch.setenv("HIPSR_TARGET", request.param)
    return request.param


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache for this test and its subprocesses."""
    monkeypatch.setenv("HIPSR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
