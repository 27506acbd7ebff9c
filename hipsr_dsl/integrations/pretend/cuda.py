"""`torch.cuda` and `torch.accelerator`, for one GPU whose work is done as soon as it is queued."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import inspect
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from hipsr_dsl.core.targets import GpuTarget
from hipsr_dsl.errors import HipsrError
from hipsr_dsl.integrations.pretend.properties import properties_of
from hipsr_dsl.integrations.pretend.tensors import GPU, names_gpu

IS_AVAILABLE = contextvars.ContextVar("is_available", default=True)
_NO_EFFECT = """init _lazy_init synchronize empty_cache ipc_collect reset_peak_memory_stats
reset_accumulated_memory_stats reset_max_memory_allocated set_per_process_memory_fraction"""
_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved"


def _always(value: Any) -> Any:
    return lambda *args, **kwargs: value


def _select(device: Any = None) -> int:
    """Returns the device that was current, as `_exchange_device` does. A negative number selects nothing."""
    if device is not None and not (isinstance(device, int) and device < 0) and not names_gpu(device):
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return 0


def _of_device(answer: Callable[[], Any]) -> Any:
    def ask(device: Any = None) -> Any:
        _select(device)
        return answer()

    return ask


class Event:
    """It times the host."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._seconds: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._seconds - self._seconds) * 1e3

    device, query, wait, synchronize = GPU, _always(True), _always(None), _always(None)


class Stream:
    _numbers = itertools.count()  # The first is the default stream's.

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        _select(device)
        self.cuda_stream = self.stream_id = next(self._numbers)
        self.priority = priority

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.stream_id == other.stream_id

    def __hash__(self) -> int:
        return self.stream_id

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def __enter__(self) -> Stream:
        _CURRENT.streams.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _CURRENT.streams.pop()

    device, device_index, query, is_capturing = GPU, 0, _always(True), _always(False)
    wait_event = wait_stream = synchronize = _always(None)


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: Any = None) -> None:
        super().__init__(device)
        self.cuda_stream = self.stream_id = stream_ptr


class Generator(torch._C.Generator):
    """PyTorch's ops take it for the host's, which it is."""

    device = GPU


_DEFAULT_STREAM = Stream()


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams = [_DEFAULT_STREAM]


_CURRENT = _Current()


def _set_stream(stream: Stream) -> None:
    _CURRENT.streams[-1] = stream


@contextlib.contextmanager
def _device_index(device: int | None) -> Iterator[None]:
    _select(device)
    yield


def _for_any_device(real: type, pretended: type, usual: str) -> type:
    """Stands for a class such as `torch.Stream`, whose first argument is a device."""

    class Either(type):
        def __call__(cls, device: Any = None, **options: Any) -> Any:
            return (
                pretended(**options)
                if names_gpu(usual if device is None else device)
                else real(device or usual, **options)
            )

        def __instancecheck__(cls, value: object) -> bool:
            return issubclass(type(value), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            return cls in other.__mro__ or issubclass(other, (real, pretended))

    return Either(real.__name__, (), {"__module__": "torch"})


def _refuse_graphs(*args: Any, **kwargs: Any) -> NoReturn:
    raise HipsrError("a CUDA graph cannot be captured on a pretended GPU")


def _install(modules: list[object], replacements: dict[str, Any]) -> None:
    """Dynamo knows PyTorch's functions by identity, so no two names may share one."""
    for module, (name, value) in itertools.product(modules, replacements.items()):
        if hasattr(module, name):
            setattr(module, name, _copy(value) if inspect.isroutine(value) else value)


def _copy(function: Any) -> Any:
    return lambda *args, **kwargs: function(*args, **kwargs)


def replace_api(target: GpuTarget) -> None:
    """The GPU draws its random numbers from the host's generator."""
    card, generator = properties_of(target), torch.default_generator
    common = {
        **dict.fromkeys(_NO_EFFECT.split(), _always(None)),
        **dict.fromkeys(_ZERO.split(), _always(0)),
        "is_available": lambda: IS_AVAILABLE.get(),
        "device_count": _always(1),
        "current_stream": _of_device(lambda: _CURRENT.streams[-1]),
        "set_stream": _set_stream,
        "memory_stats": _of_device(lambda: collections.defaultdict(int)),
    }
    cuda = {
        **dict.fromkeys(["is_initialized", "is_bf16_supported"], _always(True)),
        **dict.fromkeys(["manual_seed", "manual_seed_all"], lambda seed: generator.manual_seed(int(seed))),
        **dict.fromkeys(["seed", "seed_all"], generator.seed),
        **dict.fromkeys(["_exchange_device", "_maybe_exchange_device", "set_device"], _select),
        "initial_seed": generator.initial_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state_all": lambda states: generator.set_state(*states),
        "default_generators": (generator,),
        "get_device_properties": _of_device(lambda: card),
        "get_device_name": _of_device(lambda: card.name),
        "get_device_capability": _of_device(lambda: (card.major, card.minor)),
        "memory_summary": _always("No memory is in use: the GPU is pretended."),
        "get_arch_list": _always([target.name]),
        "mem_get_info": _always((card.total_memory, card.total_memory)),
        "Event": Event,
        "Stream": Stream,
        "ExternalStream": ExternalStream,
        "default_stream": _always(_DEFAULT_STREAM),
        "is_current_stream_capturing": _always(False),
    }
    accelerator = {
        "current_accelerator": _always(torch.device("cuda")),
        "current_device_index": _always(0),
        "set_device_index": _select,
        "device_index": _device_index,
    }
    _install([torch.cuda, torch.cuda.memory, torch.cuda.random, torch.cuda.streams], common | cuda)
    _install([torch.accelerator], common | accelerator)
    _install([torch.cuda.nvtx], dict.fromkeys(["range_push", "range_pop", "mark"], _always(0)))
    torch.Generator = _for_any_device(torch.Generator, Generator, "cpu")
    torch.Stream = _for_any_device(torch.Stream, Stream, "cuda")
    torch.Event = _for_any_device(torch.Event, Event, "cuda")
    torch.cuda.CUDAGraph.__new__ = torch.cuda.graph.__init__ = _refuse_graphs
    torch._C._cuda_getCurrentRawStream = lambda device: _CURRENT.streams[-1].cuda_stream
