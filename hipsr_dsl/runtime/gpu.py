"""Loads and launches kernels on GPUs. HIP mirrors CUDA's driver interface, so most of this serves both."""

from __future__ import annotations

import abc
import collections
import ctypes
import functools
import importlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hipsr_dsl.artifact import Artifact
from hipsr_dsl.errors import DeviceError
from hipsr_dsl.runtime.kernel_arguments import ArgumentPacker, Grid, Values

MAX_ARGUMENT_BYTES = 4096
_EVENT_WITHOUT_TIMING = 2
NO_DEVICE, NOT_READY = 100, 600  # Statuses.


class Device(NamedTuple):
    number: int
    name: str
    target: str
    memory_bytes: int


def loaded_libraries(stem: str) -> list[str]:
    """The paths of this process's copies of a shared library."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return sorted(set(re.findall(rf" (/.*/{stem}(?:-\w+)?\.so[.\d]*)$", maps, re.MULTILINE)))


@functools.cache
def driver_for(vendor: str | None) -> Driver:
    """The driver of "amd" or "nvidia" GPUs, or of whichever are in use. Nothing is opened until needed."""
    if vendor is None:
        vendor = "nvidia" if loaded_libraries("libcuda") and not loaded_libraries("libamdhip64") else "amd"
    return importlib.import_module("hipsr_dsl.runtime." + {"amd": "hip", "nvidia": "cuda"}[vendor]).DRIVER


class Driver(abc.ABC):
    """Every method raises `DeviceError` if there is no runtime or no device, or if a call fails."""

    name: ClassVar[str]
    prefix: ClassVar[str]  # Of the functions that both interfaces have.
    create_event: ClassVar[str]
    launch_kernel: ClassVar[str]
    end_of_parameters: ClassVar[int]

    def __init__(self) -> None:
        self._api: Any = None
        self._process: int | None = None
        self._lock = threading.RLock()
        self._devices: list[Device] = []
        # Modules stay loaded, as captured graphs may need them. HIP does not copy their images.
        self._modules: dict[tuple[bytes, int], Any] = {}
        self._in_flight: dict[tuple[int, int], collections.deque[tuple[Any, object]]] = {}

    @abc.abstractmethod
    def version(self) -> str: ...

    @abc.abstractmethod
    def largest_grid(self, threads: int) -> Grid: ...

    @abc.abstractmethod
    def load_function(self, module: Any, artifact: Artifact) -> tuple[Any, int]:
        """The kernel's handle, and the bytes of LDS that each launch must ask for."""

    @abc.abstractmethod
    def enter(self, device: int) -> Any:
        """Make `device` this thread's own. Returns what `leave` needs, or None if it already was."""

    @abc.abstractmethod
    def leave(self, previous: Any) -> None: ...

    @abc.abstractmethod
    def _open(self) -> Any:
        """The bindings' module, ready for calls."""

    @abc.abstractmethod
    def _find_devices(self) -> list[Device]: ...

    @abc.abstractmethod
    def _find_owner(self, address: int) -> int: ...

    @property
    def api(self) -> Any:
        if self._process != os.getpid():
            self._start()
        return self._api

    def _start(self) -> None:
        if self._process not in (None, os.getpid()):
            raise DeviceError(
                f"{self.name} cannot be used in a process forked from one that has used it. "
                'Start processes with `spawn`: multiprocessing.get_context("spawn")'
            )
        with self._lock:
            if self._process is None:
                self._api = self._open()
                self._process = os.getpid()

    def call(self, function: str, *arguments: Any, tolerate: int = 0) -> Any:
        """Call the runtime and check the status. Returns the outputs, or with `tolerate`, the status."""
        method = getattr(self.api, function)
        try:
            status, *results = method(*arguments)
        except (RuntimeError, ValueError) as error:  # A missing symbol, or a status that the bindings lack.
            raise DeviceError(f"{function} failed: {error}") from None
        if status and status != tolerate:
            raise DeviceError(f"{function} failed with {status.name} ({status.value})")
        return status if tolerate else results[0] if len(results) == 1 else results

    def devices(self) -> list[Device]:
        if not self._devices:
            self._devices = self._find_devices()
        return self._devices

    def device_of(self, address: int) -> int:
        """The GPU whose memory holds `address`."""
        return self._find_owner(address) if len(self.devices()) > 1 else 0

    @contextmanager
    def using(self, device: int) -> Iterator[None]:
        previous = self.enter(device)
        try:
            yield
        finally:
            if previous is not None:
                self.leave(previous)

    def load_module(self, image: bytes, device: int) -> Any:
        with self.using(device), self._lock:
            if (image, device) not in self._modules:
                self._modules[image, device] = self.call(self.prefix + "ModuleLoadData", image)
            return self._modules[image, device]

    def synchronize(self, device: int, stream: int) -> None:
        with self.using(device):
            self.call(self.prefix + "StreamSynchronize", stream)
            self.release_finished()

    def read(self, device: int, address: int, size: int, stream: int) -> bytes:
        data = bytearray(size)
        with self.using(device):
            self.call(self.prefix + "MemcpyDtoHAsync", data, address, size, stream)
            self.synchronize(device, stream)
        return bytes(data)

    def write(self, device: int, address: int, data: bytes, stream: int) -> None:
        with self.using(device):
            self.call(self.prefix + "MemcpyHtoDAsync", address, data, len(data), stream)
            self.synchronize(device, stream)

    def time_ms(self, device: int, stream: int, run: Callable[[], object]) -> float:
        """How long the GPU takes over the work that `run` puts on `stream`."""
        with self.using(device):
            start, stop = events = [self.call(self.create_event, 0) for _ in range(2)]
            try:
                self.call(self.prefix + "EventRecord", start, stream)
                run()
                self.call(self.prefix + "EventRecord", stop, stream)
                self.call(self.prefix + "EventSynchronize", stop)
                return self.call(self.prefix + "EventElapsedTime", start, stop)
            finally:
                for event in events:
                    self.call(self.prefix + "EventDestroy", event)

    def hold(self, owners: object, device: int, stream: int) -> None:
        """Keep `owners` alive until the work now on `stream` is done. `device` must be current."""
        event = self.call(self.create_event, _EVENT_WITHOUT_TIMING)
        self.call(self.prefix + "EventRecord", event, stream)
        with self._lock:
            self._in_flight.setdefault((device, stream), collections.deque()).append((event, owners))

    def release_finished(self) -> None:
        if not self._in_flight:
            return
        released = []  # Their finalisers run once the lock is free and the queues are in order.
        with self._lock:
            for key, queue in list(self._in_flight.items()):
                while queue and self._has_happened(queue[0][0]):
                    released.append(queue.popleft())
                    self.call(self.prefix + "EventDestroy", released[-1][0])
                if not queue:
                    del self._in_flight[key]

    def _has_happened(self, event: Any) -> bool:
        return not self.call(self.prefix + "EventQuery", event, tolerate=NOT_READY)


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
    """A kernel that is loaded on one GPU."""

    def __init__(self, driver: Driver, artifact: Artifact, device: int) -> None:
        self._driver, self._artifact, self._device = driver, artifact, device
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
        driver, buffer, (x, y, z), limits = self._driver, self._buffer, grid, self._largest_grid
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

    def log(self, stream: int) -> DeviceLog:
        driver = self._driver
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
