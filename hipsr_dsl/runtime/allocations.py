"""The memory that a tensor is a view of. On the CPU, a kernel's writes stay inside it."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from hipsr_dsl.runtime import framework
from hipsr_dsl.runtime.tensors import UNKNOWN_BYTES, Tensor

_MOST_OWNERS = 64  # An object of the user's may answer `base` with anything, itself included.


def allocation_of(tensor: Tensor) -> tuple[int, int]:
    """The address of its first byte, and that after its last."""
    if tensor.wrapped is not None:
        return memory_behind(tensor.wrapped, tensor.extent)
    if isinstance(tensor.owner, np.ndarray) or framework.owns(tensor.owner):
        return memory_behind(tensor.owner, tensor.extent)
    if tensor.storage_bytes == UNKNOWN_BYTES or not tensor.is_bounded:
        return 0, UNKNOWN_BYTES
    owner = tensor.owner[0] if isinstance(tensor.owner, tuple) else tensor.owner  # DLPack's producer.
    low, high = memory_behind(owner, tensor.extent)
    for held in getattr(owner, "__dict__", {}).values():
        if isinstance(held, np.ndarray) or framework.owns(held):
            low, high = memory_behind(held, (low, high))
    # An object may tell the size of its storage, but not where in that it lies.
    unplaced = max(tensor.storage_bytes - (high - low), 0)
    return max(low - unplaced, 0), high + unplaced


def memory_behind(owner: Any, known: tuple[int, int] | None = None) -> tuple[int, int]:
    """The widest that any in its chain of owners can vouch for. Without `known`, `owner` is an array."""
    low, high = known or byte_bounds(owner)
    for _ in range(_MOST_OWNERS):
        start, stop = _bounds(owner)
        if start <= low and high <= stop:
            low, high = start, stop
        if (owner := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is None:
            break
    return low, high


def is_unshared(tensor: object) -> bool:
    """Whether NumPy or the framework allocated its memory, for this process alone."""
    while type(tensor) is np.ndarray:
        if tensor.flags.owndata:
            return True
        tensor = tensor.base
    return framework.owns(tensor) and framework.is_unshared(tensor)


def _bounds(owner: Any) -> tuple[int, int]:
    # It may have no memory, as a sparse tensor, or no buffer, or one with gaps.
    with contextlib.suppress(RuntimeError, TypeError, ValueError, BufferError):
        if framework.owns(owner):
            return framework.storage_bounds(owner)
        return byte_bounds(owner if isinstance(owner, np.ndarray) else np.frombuffer(owner, np.uint8))
    return 0, 0
