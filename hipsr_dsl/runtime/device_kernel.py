"""A kernel that is loaded on a GPU."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from hipsr_dsl.artifact import Artifact
from hipsr_dsl.errors import DeviceError
from hipsr_dsl.launcher_abi import GpuCode
from hipsr_dsl.runtime.gpu import Driver
from hipsr_dsl.runtime.kernel_arguments import ArgumentPacker, Grid, Values

MAX_ARGUMENT_BYTES = 4096


class _LaunchParameters(ctypes.Structure):
    """A launch's `extra`: five words that point at the packed arguments and at their size."""

    _fields_ = [
        ("words", ctypes.c_uint64 * 5),
        ("size", ctypes.c_size_t),
        ("arguments", ctypes.c_ubyte * MAX_ARGUMENT_BYTES),
    ]


class _ThreadBuffer(threading.local):
    """The runtime reads the arguments without the GIL, so each thread has a buffer of its own."""

    def __init__(self, end_mark: int) -> None:
        self.parameters = _LaunchParameters()
        self.address = start = ctypes.addressof(self.parameters)
        arguments, size = start + _LaunchParameters.arguments.offset, start + _LaunchParameters.size.offset
        self.parameters.words[:] = [1, arguments, 2, size, end_mark]
        self.arguments = memoryview(self.parameters.arguments).cast("B")


_thread_buffer = functools.cache(_ThreadBuffer)


class DeviceLog(NamedTuple):
    """Reading and writing both wait for the stream."""

    driver: Driver
    device: int
    address: int
    stream: int
    on_host: bool = False

    def write(self, words: np.ndarray) -> None:
        self.driver.write(self.device, self.address, words.tobytes(), self.stream)

    def read(self, count: int) -> np.ndarray:
        return np.frombuffer(self.driver.read(self.device, self.address, 8 * count, self.stream), np.int64)


class DeviceKernel:
    def __init__(self, driver: Driver, artifact: Artifact, device: int) -> None:
        self.driver, self._artifact, self._device = driver, artifact, device
        self._packer = ArgumentPacker(artifact.parameters)
        if (size := self._packer.layout.size) > MAX_ARGUMENT_BYTES:
            raise ValueError(
                f"{artifact.name}() has {size} bytes of arguments; a GPU takes {MAX_ARGUMENT_BYTES}"
            )
        self._threads = artifact.resources["threads"]
        self._largest_grid = driver.largest_grid(self._threads)
        self._buffer = _thread_buffer(driver.end_of_parameters)
        with self._blamed("loading"), driver.using(device):
            self._module = driver.load_module(artifact.binary, device)
            self._function, self._dynamic_lds = driver.load_function(self._module, artifact)

    def launch(self, grid: Grid, values: Values, stream: int, keep_alive: tuple[object, ...] = ()) -> None:
        """Queue the kernel on `stream`. `keep_alive` is held until a later call finds it finished."""
        driver, buffer, (x, y, z), limits = self.driver, self._buffer, grid, self._largest_grid
        if x > limits[0] or y > limits[1] or z > limits[2]:
            raise ValueError(
                f"the grid {grid} of {self._artifact.name}() exceeds this GPU's limit of {limits}"
            )
        if not (x and y and z):
            return
        previous = driver.enter(self._device)
        try:
            driver.release_finished()
            packed = self._packer.pack(values)
            buffer.parameters.size = size = len(packed)
            buffer.arguments[:size] = packed
            shape = x, y, z, self._threads, 1, 1, self._dynamic_lds
            driver.call(driver.launch_kernel, self._function, *shape, stream, None, buffer.address)
            if keep_alive:
                driver.hold(keep_alive, self._device, stream)
        except DeviceError as error:
            raise self._blame("launching", error) from None
        finally:
            if previous is not None:
                driver.leave(previous)

    @functools.cached_property
    def native(self) -> GpuCode:
        """For the dispatcher, which repeats launches on PyTorch's current stream."""
        driver, torch = self.driver, sys.modules["torch"]
        library = ctypes.CDLL(driver.library)
        self._current_stream = functools.partial(torch._C._cuda_getCurrentRawStream, self._device)
        return GpuCode(
            launch=ctypes.cast(library[driver.launch_kernel], ctypes.c_void_p),
            get_current=ctypes.cast(library[driver.get_current], ctypes.c_void_p),
            current=driver.current_for(self._device),
            current_stream=id(self._current_stream),
            function=int(self._function),
            threads=self._threads,
            dynamic_lds=self._dynamic_lds,
            largest_grid=self._largest_grid,
        )

    def log(self, stream: int) -> DeviceLog:
        driver = self.driver
        with self._blamed("loading"), driver.using(self._device):
            address, _ = driver.call(driver.prefix + "ModuleGetGlobal", self._module, b"hipsr_log")
        return DeviceLog(driver, self._device, int(address), stream)

    @contextmanager
    def _blamed(self, action: str) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            raise self._blame(action, error) from None

    def _blame(self, action: str, error: DeviceError) -> DeviceError:
        return DeviceError(f"{action} {self._artifact.name}() on GPU {self._device}: {error}")
