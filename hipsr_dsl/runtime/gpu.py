"""Talks to a GPU's runtime. HIP mirrors CUDA's driver interface, so most of this serves both."""

from __future__ import annotations

import abc
import collections
import functools
import importlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from hipsr_dsl.artifact import Artifact
from hipsr_dsl.errors import DeviceError
from hipsr_dsl.runtime.kernel_arguments import Grid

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
    return sorted(set(re.findall(rf" (/.*/{stem}(?:-\w+)?\.so[-.\w]*)$", maps, re.MULTILINE)))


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
    library: str  # How to open the copy that the bindings use.
    get_current: ClassVar[str]  # The function that tells a thread's device or context.

    def __init__(self) -> None:
        self._api: Any = None
        self._process: int | None = None
        self._lock = threading.RLock()
        self._devices: list[Device] = []
        # Modules stay loaded, as captured graphs may need them. HIP does not copy their images.
        self._modules: dict[tuple[bytes, int], Any] = {}
        self._in_flight: dict[tuple[int, int], collections.deque[tuple[Any, object]]] = {}
        # Whether launches may bypass this class. It is a dictionary entry so that native code can test it.
        self.state = {"is_settled": True}
        os.register_at_fork(after_in_child=lambda: self.state.update(is_settled=self._process is None))

    @abc.abstractmethod
    def version(self) -> str: ...

    @abc.abstractmethod
    def largest_grid(self, threads: int) -> Grid: ...

    @abc.abstractmethod
    def load_function(self, module: Any, artifact: Artifact) -> tuple[Any, int]:
        """The kernel's handle, and the bytes of LDS that each launch must ask for."""

    def current_for(self, device: int) -> int:
        """What `get_current` tells a thread that has entered `device`."""
        return device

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
            self.state["is_settled"] = False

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
            self.state["is_settled"] = not self._in_flight

    def _has_happened(self, event: Any) -> bool:
        return not self.call(self.prefix + "EventQuery", event, tolerate=NOT_READY)
