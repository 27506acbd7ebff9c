"""The elementwise math of `tl`, under its other name: `tl.math`."""

# ruff: noqa: F401
from typing import Any

from hipsr_dsl.language.elementwise import (
    abs,
    ceil,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    rsqrt,
    sin,
    sqrt,
    sqrt_rn,
    umulhi,
)
from hipsr_dsl.language.extra import libdevice


def __getattr__(name: str) -> Any:
    """Triton 2 kept all of libdevice here."""
    return getattr(libdevice, name)
