"""The arrays that a traced function takes and makes: NumPy's, or PyTorch's on any device."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hipsr_dsl import dtypes
from hipsr_dsl.frontend.tracing.call import Memory
from hipsr_dsl.runtime.tensors import as_tensor, is_torch_tensor

_KEPT_POOL_BYTES = 1 << 28
_ALIGNMENT = 64
_pools = threading.local()


def describe(name: str, value: Any) -> Memory | None:
    if isinstance(value, np.generic) or (tensor := as_tensor(name, value)) is None:
        return None
    if is_torch_tensor(value):
        if wants_gradient(value):
            raise ValueError(
                f"`{name}` requires a gradient, which a traced function does not give; "
                "detach it, or call under torch.no_grad()"
            )
    elif tensor.gpu:
        raise TypeError(
            f"`{name}` is on a GPU, where a traced function takes PyTorch tensors; use torch.from_dlpack"
        )
    elif not isinstance(value, np.ndarray):
        value = np.from_dlpack(value)
    elif type(value) not in (np.ndarray, np.memmap):
        raise TypeError(
            f"`{name}` is a {type(value).__name__}, whose own rules would be lost; pass np.asarray({name})"
        )
    return Memory(
        value, dtypes.numpy_dtype(tensor.dtype.array_name), tensor.shape, tensor.strides, tensor.extent
    )


def wants_gradient(tensor: Any) -> bool:
    return tensor.requires_grad and sys.modules["torch"].is_grad_enabled()


def allocator(device: Any, shape: Sequence[int], dtype: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A function, and the arguments with which it makes a new array: PyTorch's if there is a `device`."""
    if device is None:
        return np.empty, (tuple(shape), dtypes.numpy_dtype(dtype))
    torch = sys.modules["torch"]
    element = getattr(torch, dtype)
    return lambda: torch.empty(shape, dtype=element, device=device), ()


def host_pool(size: int) -> np.ndarray:
    """This thread's pool, grown to `size` bytes. A very large one is not kept for the next call."""
    pool = getattr(_pools, "memory", None)
    if pool is None or len(pool) < size:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        pool = memory[-memory.ctypes.data % _ALIGNMENT :]
        if size <= _KEPT_POOL_BYTES:
            _pools.memory = pool
    return pool


def as_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    bits = torch.from_numpy(np.array(array).view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def assign(destination: Any, source: Any) -> None:
    if is_torch_tensor(destination):
        destination.copy_(source if is_torch_tensor(source) else as_torch(source))
    else:
        np.copyto(destination, source.numpy() if is_torch_tensor(source) else source)
