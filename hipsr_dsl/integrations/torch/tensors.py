"""PyTorch's tensors, as the runtime sees them."""

from __future__ import annotations

from collections.abc import Callable
from sys import modules
from typing import Any

from hipsr_dsl.integrations.torch.cuda import gpu_of
from hipsr_dsl.runtime.tensors import Tensor, element_type


def is_torch_tensor(value: object) -> bool:
    return "torch" in modules and isinstance(value, modules["torch"].Tensor)


def describe(name: str, tensor: Any, address_method: str = "data_ptr") -> Tensor:
    dtype = element_type(name, tensor.dtype)
    if tensor.layout != modules["torch"].strided or tensor.is_nested:
        raise TypeError(f"`{name}` is a sparse or nested tensor; kernels take dense ones")
    if tensor.is_neg():
        raise ValueError(f"`{name}` is a lazily negated view; pass `{name}.resolve_neg()`")
    gpu = gpu_of(name, tensor.device)
    try:
        address, storage_bytes = getattr(tensor, address_method)(), tensor.untyped_storage().nbytes()
    except RuntimeError:
        address = storage_bytes = 0
    shape = _shape_of(tensor)
    if not (address and storage_bytes) and 0 not in shape:
        raise ValueError(f"`{name}` is a {type(tensor).__name__} that has no memory of its own")
    return Tensor(address, dtype, shape, tensor.stride(), True, gpu, tensor, storage_bytes)


def peek(name: str, tensor: Any) -> Tensor:
    """PyTorch wraps a copy-on-write tensor in a pointer object just so that it is not copied."""
    with modules["torch"]._C.DisableTorchFunctionSubclass():
        return describe(name, tensor, "const_data_ptr" if hasattr(tensor, "const_data_ptr") else "data_ptr")


def storage_bounds(tensor: Any) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def is_unshared(tensor: Any) -> bool:
    """A storage that wraps other memory, such as a file's or NumPy's, cannot be resized."""
    storage = tensor.untyped_storage()
    return storage.resizable() and not storage.is_shared()


def mark_written(tensors: list[Any]) -> None:
    modules["torch"].autograd.graph.increment_version(tensors)


def snapshot(tensor: Any) -> Callable[[], object]:
    clone = tensor.data.clone()
    return lambda: tensor.data.copy_(clone)


def clear(tensor: Any) -> None:
    tensor.data.zero_()


def _shape_of(tensor: Any) -> tuple[int, ...]:
    """In plain integers, where `torch.jit.trace` would give tensors."""
    native = modules["torch"]._C
    if (state := native._get_tracing_state()) is None:
        return tuple(tensor.shape)
    native._set_tracing_state(None)
    try:
        return tuple(tensor.shape)
    finally:
        native._set_tracing_state(state)
