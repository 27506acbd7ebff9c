"""Histograms."""

from __future__ import annotations

from typing import Any

import hipsr_dsl.language as tl
from hipsr_dsl.ir_builder import shapes
from hipsr_dsl.language.registry import builtin, method
from hipsr_dsl.source.function import DeviceFunction

_FEW_BINS = 16  # Comparing with each is faster than counting one key at a time.
_LARGEST_COMPARISON = 1 << 14  # Keys times bins, above which they are compared one bin at a time.


@builtin
def _count(keys: Any, bins: int) -> Any:
    return shapes.histogram(keys, bins)


@DeviceFunction
def count_by_comparing(keys: Any, num_bins: int) -> Any:
    bins = tl.arange(0, num_bins)
    if keys.numel * num_bins <= _LARGEST_COMPARISON:
        return tl.sum(keys[:, None] == bins[None, :], 0, dtype=tl.int32)
    counts = tl.zeros([num_bins], tl.int32)
    for key in range(num_bins):
        counts = tl.where(bins == key, tl.sum(keys == key, dtype=tl.int32), counts)
    return counts


@method
@DeviceFunction
def histogram(input: Any, num_bins: int, mask: Any = None) -> Any:
    """How many of the integers equal each of 0 to `num_bins - 1`, among those that `mask` keeps."""
    tl.static_assert(input.dtype.is_int(), "tl.histogram counts integers")
    keys = input if input.dtype.primitive_bitwidth > 32 else input.to(tl.int32)
    if mask is not None:
        keys = tl.where(mask, keys, num_bins)
    keys = keys.ravel()
    if num_bins <= _FEW_BINS:
        return count_by_comparing(keys, num_bins)
    return _count(tl.where((keys >= 0) & (keys < num_bins), keys, num_bins).to(tl.int32), num_bins)
