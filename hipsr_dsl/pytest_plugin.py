"""Turns checked mode on for a test. pytest finds this module by itself once the package is installed."""

from __future__ import annotations

import pytest


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "hipsr_check(level='1'): run kernels with HIPSR_CHECK set to this level"
    )


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if isinstance(item, pytest.Function) and item.get_closest_marker("hipsr_check"):
            item.fixturenames.insert(0, "hipsr_check")


@pytest.fixture
def hipsr_check(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Run this test's kernels in checked mode."""
    marker = request.node.get_closest_marker("hipsr_check", pytest.mark.hipsr_check.mark)
    monkeypatch.setenv("HIPSR_CHECK", str(marker.kwargs.get("level", marker.args[0] if marker.args else "1")))
