"""Cheap tests, made at every launch, that what a variant was compiled from is still so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

MISSING: Any = object()


class Guards:
    """Dictionary entries are kept apart from other checks because native code can test those by itself."""

    def __init__(self) -> None:
        self.entries: dict[tuple[int, object], tuple[dict[Any, Any], object, object]] = {}
        self.checks: list[Callable[[], bool]] = []

    def read(self, table: dict[Any, Any], key: object) -> Any:
        """`table[key]` or `MISSING`, which is now watched."""
        value = table.get(key, MISSING)
        self.entries[id(table), key] = table, key, value
        return value

    def watch(self, read: Callable[[], Any]) -> Any:
        """The result of `read`, which is now watched."""
        value = read()
        if read() is value:
            self.checks.append(lambda: read() is value)
        else:  # It is computed afresh each time, as by a property.
            text = repr(value)
            self.checks.append(lambda: repr(read()) == text)
        return value

    def hold(self) -> bool:
        for table, key, value in self.entries.values():
            if table.get(key, MISSING) is not value:
                return False
        return self.checks_hold()

    def checks_hold(self) -> bool:
        for check in self.checks:  # noqa: SIM110  # `all` over a generator takes twice as long.
            if not check():
                return False
        return True
