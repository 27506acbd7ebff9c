"""Arithmetic for sizing grids and tiles on the host."""

from __future__ import annotations

import operator
from typing import Any


def cdiv(dividend: Any, divisor: Any) -> Any:
    """Divide and round up."""
    return (dividend + (divisor - 1)) // divisor


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least `n`; 0 for 0, as in Triton."""
    n = operator.index(n)
    return 1 << (n - 1).bit_length() if n > 0 else 0
