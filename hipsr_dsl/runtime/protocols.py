"""Describes an argument by whichever protocol it offers. Nothing is copied."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hipsr_dsl.core import dtypes
from hipsr_dsl.runtime import dlpack, framework
from hipsr_dsl.runtime.drivers import driver_in_use
from hipsr_dsl.runtime.tensors import UNKNOWN_BYTES, Gpu, Tensor, element_type

# Their arrays are immutable, which the capsules that they export cannot say.
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "tensorflow")
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "data_ptr")
# How each spells its default stream.
_DLPACK_GPUS = {dlpack.ROCM: (0, "amd"), dlpack.CUDA: (1, "nvidia"), dlpack.CUDA_MANAGED: (1, "nvidia")}
_DLPACK_NO_WAIT = -1


def as_tensor(name: str, value: Any) -> Tensor | None:
    """Describe the argument for the parameter `name`, or return None if it is no tensor."""
    if isinstance(value, np.ndarray):
        return _from_numpy(name, value)
    if framework.owns(value):
        return framework.describe(name, value)
    if isinstance(value, Tensor):  # An example, for compiling alone.
        return value
    if hasattr(value, "__cuda_array_interface__"):  # Before DLPack, as it names the caller's stream.
        return _from_cuda_interface(name, value)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(name, value)
    if hasattr(value, "data_ptr") and hasattr(value, "dtype"):
        return _from_pointer(name, value)
    return None


def is_tensor(value: object) -> bool:
    """Whether `as_tensor` takes it for one, though it may then refuse it. NumPy's scalars are numbers."""
    return not isinstance(value, np.generic) and any(hasattr(value, name) for name in _PROTOCOLS)


def _from_numpy(name: str, array: np.ndarray) -> Tensor:
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise _masked(name)
    dtype = element_type(name, _numpy_type_name(array.dtype))
    address = array.ctypes.data
    strides = _element_strides(name, address, array.shape, array.strides, dtype)
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    return Tensor(address, dtype, array.shape, strides, _is_writable(array), None, array, root.nbytes)


def _masked(name: str) -> TypeError:
    return TypeError(
        f"`{name}` is a masked array, whose mask a kernel would ignore; pass its data and its mask apart"
    )


def _is_writable(array: np.ndarray) -> bool:
    # `np.broadcast_arrays` returns views that warn when `flags.writeable` is read, and are not to be written.
    writeable, warn_on_write = 0x400, 0x80000000
    return array.flags.num & (writeable | warn_on_write) == writeable


@functools.lru_cache(maxsize=64)
def _numpy_type_name(dtype: np.dtype) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


def _from_pointer(name: str, value: Any) -> Tensor:
    """Triton asks for `data_ptr()` and `dtype` alone. Whatever else the object tells makes better code."""
    address, dtype = operator.index(value.data_ptr()), element_type(name, value.dtype)
    _element_strides(name, address, (), (), dtype)
    inner = _wrapped_tensor(name, value, address)
    shape, strides = _pointer_geometry(value, dtype) or (None, ())
    if shape is None and inner and (inner.address, inner.dtype.itemsize) == (address, dtype.itemsize):
        shape, strides = inner.shape, inner.strides
    if hasattr(value, "ptr_range"):
        storage_bytes = value.ptr_range()
    else:
        storage_bytes = inner.storage_bytes if inner else UNKNOWN_BYTES
    gpu = inner.gpu if inner else _pointer_gpu(name, value, address)
    known = storage_bytes, shape is not None, inner and inner.owner
    return Tensor(address, dtype, shape or (), strides, not inner or inner.writable, gpu, value, *known)


def _wrapped_tensor(name: str, value: Any, address: int) -> Tensor | None:
    """The attribute of `value` whose elements `address` lies among."""
    for held in getattr(value, "__dict__", {}).values():
        with contextlib.suppress(TypeError, ValueError):  # It is something else that the object keeps.
            inner = _from_numpy(name, held) if isinstance(held, np.ndarray) else None
            inner = framework.peek(name, held) if framework.owns(held) else inner
            if inner and inner.extent[0] <= address < inner.extent[1]:
                return inner
    return None


def _pointer_geometry(value: Any, dtype: dtypes.dtype) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """A wrapper that changes the element's size may still give the shape of what it wraps."""
    if not (hasattr(value, "shape") and callable(getattr(value, "stride", None))):
        return None
    if hasattr(value, "element_size") and value.element_size() != dtype.itemsize:
        return None
    return tuple(value.shape), tuple(value.stride())


def _pointer_gpu(name: str, value: Any, address: int) -> Gpu | None:
    if framework.owns_device(device := getattr(value, "device", None)):
        return framework.gpu_of(name, device)
    driver = driver_in_use() if address else None
    if driver is None or (memory := driver.locate(address)) is None or memory.kind == "pinned":
        return None
    if framework.vendor_in_use() and memory.kind == "device":
        return framework.current_gpu(memory.device)
    return Gpu(None, None, driver.vendor)


def _from_dlpack(name: str, producer: Any) -> Tensor:
    device_type, index = producer.__dlpack_device__()
    if device_type not in (dlpack.CPU, dlpack.CUDA_HOST, dlpack.ROCM_HOST, *_DLPACK_GPUS):
        raise ValueError(f"`{name}` is on DLPack device type {int(device_type)}, where kernels cannot run")
    gpu, keywords = None, {}
    if device_type in _DLPACK_GPUS:
        gpu = Gpu(None if device_type == dlpack.CUDA_MANAGED else index, *_DLPACK_GPUS[device_type])
        if framework.is_capturing():  # The default stream cannot wait for one that is being captured.
            gpu = gpu._replace(stream=None)
        keywords = {"stream": _DLPACK_NO_WAIT if gpu.stream is None else gpu.stream}
    try:
        capsule = dlpack.export(producer, **keywords)
    except BufferError as error:
        raise ValueError(f"`{name}` cannot be shared through DLPack: {error}") from None
    tensor, writable = dlpack.read(capsule)
    if writable is None:
        writable = type(producer).__module__.partition(".")[0] not in _IMMUTABLE_LIBRARIES
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else _row_major_strides(shape)
    dtype = element_type(name, dlpack.type_name(tensor))
    address = tensor.data + tensor.byte_offset
    return Tensor(address, dtype, shape, strides, writable, gpu, (producer, capsule), _base_bytes(producer))


def _base_bytes(array: Any) -> int:
    """Neither interface tells of the storage. CuPy, like NumPy, names the array that a view is of."""
    return getattr(getattr(array, "base", None), "nbytes", 0)


def _from_cuda_interface(name: str, array: Any) -> Tensor:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise _masked(name)
    element = np.dtype(interface["typestr"])
    if element.kind == "V" and hasattr(array, "dtype"):  # The interface has no spelling for bfloat16 or fp8.
        dtype = element_type(name, array.dtype)
    else:
        dtype = element_type(name, _numpy_type_name(element))
    address, read_only = interface["data"]
    shape = tuple(interface["shape"])
    if byte_strides := interface.get("strides"):
        strides = _element_strides(name, address, shape, byte_strides, dtype)
    else:
        strides = _row_major_strides(shape)
    gpu = Gpu(None, interface.get("stream"))
    return Tensor(address or 0, dtype, shape, strides, not read_only, gpu, array, _base_bytes(array))


def _element_strides(
    name: str, address: int, shape: Sequence[int], byte_strides: Sequence[int], dtype: dtypes.dtype
) -> tuple[int, ...]:
    itemsize = dtype.itemsize
    steps = [stride for size, stride in zip(shape, byte_strides, strict=True) if size > 1]
    if 0 not in shape and math.gcd(address, *steps) % itemsize:
        raise ValueError(f"the elements of `{name}` are not aligned to their {itemsize} bytes; pass a copy")
    return tuple([stride // itemsize for stride in byte_strides])


def _row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
