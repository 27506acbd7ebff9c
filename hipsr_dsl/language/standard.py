"""Library functions that are written in the language, so every back end has them."""

from __future__ import annotations

from typing import Any

import hipsr_dsl.language as tl
from hipsr_dsl.language import core
from hipsr_dsl.language.markers import constexpr_function
from hipsr_dsl.language.registry import method
from hipsr_dsl.source.function import DeviceFunction


def __getattr__(name: str) -> Any:
    """Triton defines many of `tl`'s functions here, and libraries import them by this path."""
    return core.__getattr__(name)


@constexpr_function
def _log2(n: int) -> int:
    """Libraries import this from Triton too, and the next."""
    return max(n.bit_length() - 1, 0)


@constexpr_function
def _is_power_of_two(n: int) -> bool:
    return n > 0 and n & (n - 1) == 0


@method
@DeviceFunction
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`, in float32 for narrower floats."""
    x = tl.to_tensor(x)
    if x.dtype.is_floating() and x.dtype.primitive_bitwidth < 32:
        x = x.to(tl.float32)
    return 1.0 / (1.0 + tl.exp(-x))


@method
@DeviceFunction
def softmax(x: Any, dim: Any = None, keep_dims: Any = None, ieee_rounding: bool = False) -> Any:
    """The softmax along `dim`, which is 0 unless given."""
    weights = tl.exp(x - x.max(dim or 0, keep_dims=True))
    return weights / weights.sum(dim or 0, keep_dims=True)


@DeviceFunction
def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> Any:
    """Renumber row-major (i, j) so that each group of `size_g` rows is visited column by column."""
    group, within = (i * size_j + j) // (size_g * size_j), (i * size_j + j) % (size_g * size_j)
    rows = tl.minimum(size_i - group * size_g, size_g)
    return group * size_g + within % rows, within // rows
