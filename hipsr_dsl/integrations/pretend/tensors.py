"""Tensors that say they are on the GPU.

Every tensor is really on the CPU. Its storage carries a mark, which a mode passes from each op's arguments to
its results, and from which the mode answers `device` and `is_cuda`. While PyTorch runs an op the mode is off,
so PyTorch's own code sees the truth.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import SharedCache, StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device as default_device

GPU = torch.device("cuda", 0)
# Where a storage is that the mode did not see made: on the host, except in backward passes and compiled code.
UNSEEN_ARE_ON_GPU = contextvars.ContextVar("unseen_are_on_gpu", default=False)

_Tensor = torch.Tensor
_ANSWERS = {
    _Tensor.device.__get__: GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.get_device: 0,
    torch.get_device: 0,
}
_ONLY_NAME_A_DEVICE = (torch.device, torch._C._nn._parse_to)
_MAY_SHARE_HOST_MEMORY = (torch.as_tensor, torch.asarray)
_CONVERSIONS = (torch.tensor, *_MAY_SHARE_HOST_MEMORY)
_MARKED = SharedCache()  # By address, which a weak reference keeps from being reused.


class _Marked(StorageWeakRef):
    """Holds a storage's marks. In PyTorch 2.9, garbage collection may wipe its own attributes."""


def names_gpu(device: Any) -> bool:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError(f"invalid device ordinal {device.index}: one GPU is pretended")
    return device.type == "cuda"


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, _Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def _marks(tensor: Any) -> dict[str, bool] | None:
    """Views share them. A tensor with no memory on the host, as a meta or a fake one, has none."""
    with torch._C.DisableTorchFunction():
        holder = tensor.untyped_storage() if torch._C._has_storage(tensor) else None
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return _marks(torch._C._functorch.get_unwrapped(tensor))
        if holder is None:
            return vars(tensor) if tensor.device.type == "cpu" else None
        return storage_marks(holder) if holder.device.type == "cpu" else None


def storage_marks(storage: Any) -> dict[str, bool]:
    if (held := _MARKED.get(storage._cdata)) is None:
        held = _MARKED[storage._cdata] = _Marked(storage)
    return vars(held)


def settle(tensor: Any, on_gpu: bool) -> bool:
    """Says whether the tensor is on the GPU. If that was not known, it is as `on_gpu` says."""
    return (marks := _marks(tensor)) is not None and marks.setdefault("is_on_gpu", on_gpu)


def any_on_gpu(*values: Any) -> bool:
    places = [settle(tensor, UNSEEN_ARE_ON_GPU.get()) for tensor in tensors_in(values)]
    return any(places)


def placed(result: Any, on_gpu: bool) -> Any:
    for tensor in tensors_in(result):
        settle(tensor, on_gpu)
    return result


def _moved(tensor: Any, on_gpu: bool) -> Any:
    """A tensor that changes devices is copied."""
    is_there = _marks(tensor) is None or settle(tensor, on_gpu) == on_gpu
    return tensor if is_there else placed(tensor.clone(), on_gpu)


def _to(tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    was_on_gpu = any_on_gpu(tensor)
    if args and isinstance(args[0], _Tensor):
        args = (GPU if any_on_gpu(args[0]) else args[0].device, args[0].dtype, *args[1:])
    if args and type(args[0]) is int:
        args = (torch.device("cuda", args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    on_gpu = was_on_gpu if device is None else names_gpu(device)
    layout = memory_format or torch.preserve_format
    return _moved(tensor.to("cpu" if on_gpu else device, dtype, False, copy, memory_format=layout), on_gpu)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **layout: Any) -> Any:
    return _to(tensor, GPU if device is None else device, **layout)


def _pin(tensor: Any, device: Any = None) -> Any:
    if (marks := _marks(pinned := tensor.clone())) is not None:
        marks.update(is_on_gpu=False, is_pinned=True)
    return pinned


def _type(tensor: Any, dtype: Any = None, non_blocking: bool = False) -> Any:
    """A type such as `torch.cuda.FloatTensor` names a device too."""
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda.") if any_on_gpu(tensor) else tensor.type()
    if isinstance(dtype, torch.dtype):
        return _to(tensor, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    any_on_gpu(tensor)  # So that it stays where it is, if the result is itself.
    return _moved(tensor.type(name.replace(".cuda", "")), ".cuda" in name)


def _numpy(tensor: Any, *, force: bool = False) -> Any:
    return (_to(tensor, "cpu") if force else _on_host(tensor)).numpy(force=force)


def _on_host(tensor: Any) -> Any:
    if any_on_gpu(tensor):
        raise TypeError(
            "can't convert cuda:0 device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return tensor


def _attention(*args: Any, **kwargs: Any) -> Any:
    """A program may have turned off all but a GPU's own kernels."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        result = torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)
    return placed(result, any_on_gpu(args, kwargs))


def _histogram(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Routers of experts count integers, which PyTorch does only on a GPU."""
    counted = tensor.double() if any_on_gpu(tensor) and not tensor.is_floating_point() else tensor
    return placed(torch.histc(counted, *args, **kwargs).to(tensor.dtype), any_on_gpu(tensor))


_REPLACED: dict[Any, Callable[..., Any]] = {
    _Tensor.to: _to,
    _Tensor.cuda: _cuda,
    _Tensor.cpu: lambda tensor, **layout: _to(tensor, "cpu", **layout),
    _Tensor.type_as: lambda tensor, other: _to(tensor, other),
    _Tensor.type: _type,
    _Tensor.numpy: _numpy,
    _Tensor.__array__: lambda tensor, *args, **kwargs: _on_host(tensor).__array__(*args, **kwargs),
    torch.nn.functional.scaled_dot_product_attention: _attention,
    _Tensor.histc: _histogram,
    torch.histc: _histogram,
    _Tensor.pin_memory: _pin,
    _Tensor.is_pinned: lambda tensor, device=None: "is_pinned" in (_marks(tensor) or {}),
    _Tensor.record_stream: lambda tensor, stream: None,
}


class Pretence(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # Tracing sets no mark.
            is_marked = func in _ANSWERS and (_marks(args[0]) or {}).get("is_on_gpu")
            return _ANSWERS[func] if is_marked else func(*args, **kwargs)
        if func in _ONLY_NAME_A_DEVICE:
            return func(*args, **kwargs)
        if func in _ANSWERS and any_on_gpu(args[0]):
            return _ANSWERS[func]
        if func in _REPLACED:
            return _REPLACED[func](*args, **kwargs)
        on_gpu, device = any_on_gpu(args, kwargs), kwargs.get("device")
        if device is None and func in default_device._device_constructors():
            device = default_device.CURRENT_DEVICE
            on_gpu = func in _CONVERSIONS and on_gpu and not (args and isinstance(args[0], list | tuple))
        if kwargs.get("pin_memory"):
            return _pin(func(*args, **kwargs | {"pin_memory": False}))
        if device is None:
            return placed(func(*args, **kwargs), on_gpu)
        on_gpu = names_gpu(device)
        result = func(*args, **kwargs | {"device": "cpu" if on_gpu else device})
        if func in _MAY_SHARE_HOST_MEMORY:
            settle(result, False)
        return _moved(result, on_gpu) if isinstance(result, _Tensor) else placed(result, on_gpu)


@contextlib.contextmanager
def out_of_pretence() -> Iterator[None]:
    """The program's own modes stay on."""
    from torch._dynamo.utils import set_torch_function_mode_stack

    modes = _get_current_function_mode_stack()
    set_torch_function_mode_stack([mode for mode in modes if not isinstance(mode, Pretence)])
    try:
        yield
    finally:
        set_torch_function_mode_stack(modes)


def in_pretence(function: Callable[..., Any]) -> Callable[..., Any]:
    """For users' code that runs where the mode is off: inside an op, or in a new thread."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(mode, Pretence) for mode in _get_current_function_mode_stack()):
            return function(*args, **kwargs)
        with Pretence():
            return function(*args, **kwargs)

    return call
