"""Stand-ins for `libamdhip64.so` and `libcuda.so.1`, the latter called through the real cuda-bindings.

The library is a row of trampolines into the classes here. They check what a real runtime would trust,
queue each launch on its stream, and run it on the wave simulator when something waits for that stream.
They keep the rules of stream capture, as strictly as either vendor does, and a model of the GPU's clock.
"""

import ctypes
import gc
import itertools
import mmap
import os
import re
import struct
import tempfile
import threading
import time
import traceback
from types import SimpleNamespace

import msgpack
import numpy as np

from hipsr_dsl.core.artifact import Artifact
from hipsr_dsl.host.libraries import symbol_address
from hipsr_dsl.jit.compilation import obtain_simulation
from hipsr_dsl.simulator.running import SimulatedKernel

HANDLER_VARIABLE = "STAND_IN_HANDLER"
MAX_ARGUMENTS = 11
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, NOT_FOUND, NOT_READY, TOO_LARGE = 1, 2, 100, 500, 600, 720
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_UNJOINED, CAPTURE_ISOLATION = 900, 901, 904, 905
PINNED, DEVICE, MANAGED = 1, 2, 3
RELAXED = 2
KERNEL_MS, MEMSET_BYTES_PER_MS, CACHE_BYTES, RESIDENT_PROGRAMS = 0.02, 1 << 30, 64 << 20, 8
ERROR_NAMES = {
    209: b"hipErrorNoBinaryForGpu",
    NOT_FOUND: b"hipErrorNotFound",
    701: b"hipErrorLaunchOutOfResources",
    TOO_LARGE: b"hipErrorCooperativeLaunchTooLarge",
}
MACHINE_FLAGS = {0x4C: "gfx942", 0x41: "gfx1100"}


def library_for(runtime):
    """A shared object whose functions pass their name and arguments to the handler in the environment."""
    from hipsr_dsl.backends.llvm import toolchain
    from hipsr_dsl.backends.llvm.notation import Code, Library
    from hipsr_dsl.core.targets import host_cpu

    module = Library(host_cpu().platform)
    for name in filter(lambda name: re.match("(hip|cu)[A-Z]", name), dir(runtime)):
        code = Code(module, name, [("i64", "", f"word{n}") for n in range(MAX_ARGUMENTS)], "i64", "")
        listed = code.array(MAX_ARGUMENTS)
        for index, argument in enumerate(code.parameters):
            listed[index] = argument
        handler = code.invoke("atol", code.invoke("getenv", code.text(HANDLER_VARIABLE)))
        code.ret(code.invoke(handler, code.text(name), listed))
    machine = toolchain.cpu_machine(host_cpu())
    return toolchain.shared_object(toolchain.parse(str(module), machine), machine)


def put(address, format, *values):
    ctypes.memmove(address, struct.pack(format, *values), struct.calcsize(format))


def get(address, format):
    return struct.unpack(format, ctypes.string_at(address, struct.calcsize(format)))


def low(word):
    """A 32-bit argument. The rest of its register may hold anything."""
    return word & 0xFFFFFFFF


class DeviceArray:
    """Host memory that says it is a GPU's."""

    def __init__(self, runtime, array, device=0, stream=None, kind=DEVICE):
        self.host = array
        runtime.register(array.ctypes.data, array.nbytes, kind, device)
        self.__cuda_array_interface__ = {**array.__array_interface__, "version": 3, "stream": stream}


class Runtime:
    """What HIP and CUDA share. Set `failures[function]` to have it return that status."""

    def __init__(self, *targets):
        self.targets, self.current = targets, 0
        self.calls, self.launches, self.failures, self.memories = [], [], {}, []
        self.captures, self.clocks, self.free_bytes, self.is_cache_warm = {}, {}, 1 << 30, False
        self._thread = threading.local()
        self.handles, self.queues, self._numbers = {}, {}, itertools.count(0x1000, 16)
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
        self._handler = signature(self._dispatch)
        os.environ[HANDLER_VARIABLE] = str(ctypes.cast(self._handler, ctypes.c_void_p).value)

    def _dispatch(self, name, arguments):
        self.calls.append(name := name.decode())
        method = getattr(self, name)
        try:
            return self.failures.get(name) or method(*arguments[: method.__code__.co_argcount - 1]) or 0
        except BaseException:  # ctypes would swallow it.
            traceback.print_exc()
            os._exit(1)

    def array(self, values, dtype=np.float32, **options):
        return DeviceArray(self, np.array(values, dtype), **options)

    def new_stream(self, device=0):
        return self._new(device=device)

    def register(self, address, size, kind=DEVICE, device=0, device_address=None, **more):
        fields = {"kind": kind, "device": device, "device_address": device_address or address}
        self.memories.append(SimpleNamespace(address=address, size=size, **fields, **more))

    def memory_at(self, address, spelling="address"):
        return next(
            (m for m in reversed(self.memories) if 0 <= address - getattr(m, spelling) < m.size), None
        )

    def pinned(self, values):
        """A NumPy array that was pinned after it was made, and so has another address on the GPU."""
        with tempfile.TemporaryFile() as file:
            file.truncate(4096)
            pages = [mmap.mmap(file.fileno(), 4096) for _ in range(2)]
        host, seen_by_gpu = (np.frombuffer(page, np.float32, len(values)) for page in pages)
        host[:] = values
        self.register(host.ctypes.data, host.nbytes, PINNED, 0, seen_by_gpu.ctypes.data, kept=seen_by_gpu)
        return host

    def finish(self):
        for stream in list(self.queues):
            self._drain(stream)

    def capture(self, stream, work):
        """Capture what `work` does, as a user would. Returns a function that replays it."""
        graph = ctypes.c_uint64()
        assert not self.begin_capture(stream)
        work()
        status = self.end_capture(stream, ctypes.addressof(graph))
        assert not status, f"the capture ended with status {status}, after {self.calls[-8:]}"
        return lambda: self.launch_graph(graph.value, stream)

    def _new(self, out=None, **fields):
        self.handles[number := next(self._numbers)] = SimpleNamespace(**fields)
        return put(out, "Q", number) if out else number

    def _enqueue(self, stream, action, milliseconds=0.0):
        """Work starts once the host has queued it and the stream is free."""
        assert stream < 3 or self.handles[stream].device == self.current, "another device's stream"
        if stream in self.captures:
            self.captures[stream].nodes.append((action, milliseconds))
        else:
            self.clocks[stream] = max(self.clocks.get(stream, 0), time.perf_counter() * 1e3) + milliseconds
            self.queues.setdefault(stream, []).append(action)

    def _drain(self, stream, until=None):
        while self.queues.get(stream) and not (until and until.has_happened):
            self.queues[stream].pop(0)()

    def _invalidate(self, captures, status=CAPTURE_UNSUPPORTED):
        for capture in (captures := list(filter(None, captures))):
            capture.is_valid = False
        return status if captures else 0

    def _unsafe(self):
        """For calls that a capture in the global mode forbids to every thread that has not relaxed."""
        return getattr(self._thread, "mode", 0) != RELAXED and self._invalidate(self.captures.values())

    def init(self):
        return 0 if self.targets else NO_DEVICE

    def count_devices(self, out):
        put(out, "i", len(self.targets))
        return self.init()

    def load(self, out, address):
        image, kernels = self.read_image(address)
        artifact = next(
            x for x in gc.get_objects() if type(x) is Artifact and x.binary.rstrip(b"\0") == image
        )
        simulated = SimulatedKernel(obtain_simulation(artifact))
        return self._unsafe() or self._new(
            out, device=self.current, address=address, image=image, kernels=kernels, simulated=simulated
        )

    def find_function(self, out, module, name):
        module = self.handles[module]
        assert module.device == self.current, "the real runtime aborts here"
        if (kernel := module.kernels.get(ctypes.string_at(name).decode())) is None:
            return NOT_FOUND
        return self._new(out, module=module, **kernel)

    def find_global(self, address, size, module, name):
        library = self.handles[module].simulated.library
        put(address, "Q", symbol_address(library, ctypes.string_at(name).decode()))
        put(size, "Q", 8 * 65536)

    def launch(self, function, gx, gy, gz, bx, by, bz, lds, stream, pointers, extra):
        function, grid = self.handles[function], tuple(map(low, (gx, gy, gz)))
        module = function.module
        assert ctypes.string_at(module.address, len(module.image)) == module.image, "the image was freed"
        assert module.device == self.current and all(grid)
        assert tuple(map(low, (bx, by, bz, lds))) == (function.threads, 1, 1, function.dynamic_lds)
        assert not extra
        sizes = {name: place.stop - place.start for name, place in function.arguments.items()}
        values = map(ctypes.string_at, get(pointers, f"{len(sizes)}Q"), sizes.values())
        arguments = dict(zip(sizes, values, strict=True))
        is_native = not any(frame.f_code.co_name == "_queue" for frame, _ in traceback.walk_stack(None))
        seen = {"grid": grid, "stream": stream, "device": self.current, "arguments": arguments}
        self.launches.append(launch := SimpleNamespace(**seen, lds_bytes=low(lds), is_native=is_native))
        for parameter, value in zip(module.simulated._artifact.parameters, arguments.values(), strict=True):
            if parameter.is_tensor and (address := int.from_bytes(value, "little")):
                memory = self.memory_at(address, "device_address")
                assert memory and (memory.kind != DEVICE or memory.device == self.current), (
                    "a fault on the GPU"
                )

        def run():
            launch.found_cache_warm, self.is_cache_warm = self.is_cache_warm, True
            module.simulated.launch(grid, [int.from_bytes(each, "little") for each in arguments.values()])

        self._enqueue(stream, run, KERNEL_MS * grid[0])

    def launch_cooperatively(self, function, gx, gy, gz, bx, by, bz, lds, stream, pointers):
        if low(gx) * low(gy) * low(gz) > RESIDENT_PROGRAMS:
            return TOO_LARGE
        return self.launch(function, gx, gy, gz, bx, by, bz, lds, stream, pointers, 0)

    def create_stream(self, out):
        self._new(out, device=self.current)

    def wait_for(self, stream):
        return self._invalidate([self.captures.get(stream)]) or self._drain(stream)

    def wait_for_device(self):
        return self._invalidate(self.captures.values()) or self.finish()

    def allocate(self, out, size, kind=DEVICE):
        if status := self._unsafe() or (kind == DEVICE and size > self.free_bytes and OUT_OF_MEMORY):
            return status
        memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self.register(memory.ctypes.data, size, kind, self.current, kept=memory)
        if kind == PINNED:
            memory[:] = 0xAB
        return put(out, "Q", memory.ctypes.data)

    def allocate_on_device(self, out, size):
        return self.allocate(out, size)

    def allocate_pinned(self, out, size):
        return self.allocate(out, size, PINNED)

    def free(self, address):
        return self.wait_for_device() or self.memories.remove(self.memory_at(address))

    def fill(self, address, value, size, stream):
        """Only its effect on the cache and on the clock is modelled."""
        assert self.memory_at(address) is self.memory_at(address + size - 1) is not None

        def evict():
            self.is_cache_warm &= size < CACHE_BYTES

        self._enqueue(stream, evict, size / MEMSET_BYTES_PER_MS)

    def copy_to_host(self, host, device, size, stream):
        self._copy(host, device, size, stream, host)

    def copy_to_device(self, device, host, size, stream):
        self._copy(device, host, size, stream, host)

    def _copy(self, destination, source, size, stream, host):
        self._enqueue(stream, lambda: ctypes.memmove(destination, source, size))
        if not self.memory_at(host):
            assert stream not in self.captures, "a graph would outlive this memory"
            self.calls.append("a wait for pageable memory")
            self._drain(stream)

    def create_event(self, out):
        self._new(out, mark=None)

    def record_event(self, event, stream):
        mark = SimpleNamespace(stream=stream, capture=self.captures.get(stream), has_happened=False)
        self._enqueue(stream, lambda: setattr(mark, "has_happened", True))
        mark.time, self.handles[event].mark = self.clocks.get(stream), mark

    def wait_on_stream(self, stream, event):
        mark, capture = self.handles[event].mark, self.captures.get(stream)
        if mark.capture and not capture:
            self.captures[stream] = mark.capture
        elif mark.capture is not capture:
            return self._invalidate([capture], CAPTURE_ISOLATION)
        elif not capture:
            self._enqueue(stream, lambda: self._drain(mark.stream, until=mark))
            self.clocks[stream] = max(self.clocks[stream], mark.time)
        if mark.capture:
            mark.capture.unjoined = (mark.capture.unjoined | {stream} - {mark.capture.origin}) - {mark.stream}
        return 0

    def query_event(self, event):
        mark = self.handles[event].mark
        status = self._unsafe() or self._invalidate([self.captures.get(mark.stream)])
        return status or (0 if mark.has_happened else NOT_READY)

    def time_events(self, out, start, stop):
        start, stop = self.handles[start].mark, self.handles[stop].mark
        assert start.has_happened and stop.has_happened
        put(out, "f", stop.time - start.time)

    def destroy(self, handle):
        del self.handles[handle]

    def exchange_capture_mode(self, address):
        before, (self._thread.mode,) = getattr(self._thread, "mode", 0), get(address, "i")
        put(address, "i", before)

    def is_capturing(self, stream, out):
        put(out, "i", stream in self.captures)

    def begin_capture(self, stream):
        if stream < 3:
            return CAPTURE_UNSUPPORTED
        self.captures[stream] = SimpleNamespace(origin=stream, nodes=[], is_valid=True, unjoined=set())
        return 0

    def end_capture(self, stream, out):
        capture = self.captures[stream]
        self.captures = {other: each for other, each in self.captures.items() if each is not capture}
        if not capture.is_valid:
            return CAPTURE_INVALIDATED
        return CAPTURE_UNJOINED if capture.unjoined else self._new(out, nodes=capture.nodes)

    def instantiate_graph(self, out, graph):
        self._new(out, nodes=self.handles[graph].nodes)

    def launch_graph(self, graph, stream):
        actions, times = zip(*self.handles[graph].nodes, strict=True)
        self._enqueue(stream, lambda: [action() for action in actions], sum(times))


# Both runtimes have these, after their prefix.
SHARED = {
    "EventElapsedTime": Runtime.time_events,
    "EventQuery": Runtime.query_event,
    "EventRecord": Runtime.record_event,
    "GraphInstantiateWithFlags": Runtime.instantiate_graph,
    "GraphLaunch": Runtime.launch_graph,
    "Init": Runtime.init,
    "MemcpyDtoHAsync": Runtime.copy_to_host,
    "MemcpyHtoDAsync": Runtime.copy_to_device,
    "MemsetD8Async": Runtime.fill,
    "ModuleGetFunction": Runtime.find_function,
    "ModuleGetGlobal": Runtime.find_global,
    "ModuleLoadData": Runtime.load,
    "StreamBeginCapture": Runtime.begin_capture,
    "StreamEndCapture": Runtime.end_capture,
    "StreamIsCapturing": Runtime.is_capturing,
    "StreamSynchronize": Runtime.wait_for,
    "StreamWaitEvent": Runtime.wait_on_stream,
    "ThreadExchangeStreamCaptureMode": Runtime.exchange_capture_mode,
    **dict.fromkeys(("EventDestroy", "GraphDestroy", "GraphExecDestroy", "StreamDestroy"), Runtime.destroy),
}


def with_shared_functions(prefix):
    return type(prefix, (Runtime,), {prefix + name: method for name, method in SHARED.items()})


class Hip(with_shared_functions("hip")):
    FILE = "libamdhip64.so"
    version = 70_100_000

    hipGetDeviceCount, hipDeviceSynchronize = Runtime.count_devices, Runtime.wait_for_device
    hipModuleLaunchKernel, hipModuleLaunchCooperativeKernel = Runtime.launch, Runtime.launch_cooperatively
    hipEventCreateWithFlags, hipStreamCreateWithFlags = Runtime.create_event, Runtime.create_stream
    hipMalloc, hipHostMalloc, hipFree = Runtime.allocate_on_device, Runtime.allocate_pinned, Runtime.free

    def hipGetLastError(self):
        return 0

    def hipGetErrorName(self, status):
        return ctypes.cast(ERROR_NAMES.get(low(status), b"hipErrorUnknown"), ctypes.c_void_p).value

    def hipRuntimeGetVersion(self, out):
        put(out, "i", self.version)

    def hipGetDevice(self, out):
        put(out, "i", self.current)

    def hipSetDevice(self, device):
        self.current = low(device)

    def hipGetDevicePropertiesR0600(self, out, device):
        put(out, "256s32xQ", b"Stand-in", 1 << 30)
        put(out + 1160, "256s", f"{self.targets[low(device)]}:sramecc+:xnack-".encode())

    def hipPointerGetAttributes(self, out, address):
        if memory := self.memory_at(address):
            put(out, "iiQ", memory.kind, memory.device, memory.device_address + address - memory.address)
        else:
            put(out, "iiQ", 0, -2, 0)

    def read_image(self, address):
        """Trusts the ELF header for the length, as the real runtime does."""
        magic, abi, version, type, machine, table, flags, count = get(address, "<4s3xBB7xHH20xQI8xH")
        assert (magic, abi, version, type, machine) == (b"\x7fELF", 64, 3, 3, 224), (
            "not a linked v5 code object"
        )
        assert MACHINE_FLAGS[flags & 0xFF] == self.targets[self.current]
        image = ctypes.string_at(address, table + 64 * count)
        note = image.index(struct.pack("<I", 32) + b"AMDGPU\0\0")
        (size,) = struct.unpack_from("<I", image, note - 4)
        kernels = {
            kernel[".name"]: {
                "threads": kernel[".max_flat_workgroup_size"],
                "dynamic_lds": 0,
                "arguments": {
                    item[".name"]: slice(item[".offset"], item[".offset"] + item[".size"])
                    for item in kernel.get(".args", ())
                    if not item[".value_kind"].startswith("hidden")
                },
            }
            for kernel in msgpack.unpackb(image[note + 12 : note + 12 + size])["amdhsa.kernels"]
        }
        return image.rstrip(b"\0"), kernels


class Cuda(with_shared_functions("cu")):
    FILE = "libcuda.so.1"

    cuDeviceGetCount, cuCtxSynchronize = Runtime.count_devices, Runtime.wait_for_device
    cuLaunchKernel, cuLaunchCooperativeKernel = Runtime.launch, Runtime.launch_cooperatively
    cuEventCreate, cuStreamCreate = Runtime.create_event, Runtime.create_stream
    cuMemAlloc, cuMemHostAlloc, cuMemFree = Runtime.allocate_on_device, Runtime.allocate_pinned, Runtime.free

    def cuGetProcAddress_v2(self, name, out):
        function = getattr(ctypes.CDLL(self.FILE), ctypes.string_at(name).decode(), None)
        put(out, "Q", ctypes.cast(function, ctypes.c_void_p).value or 0)

    def cuDriverGetVersion(self, out):
        put(out, "i", 13000)

    def cuDeviceGet(self, out, device):
        put(out, "i", low(device))

    def cuDeviceGetName(self, out):
        put(out, "256s", b"Stand-in")

    def cuDeviceTotalMem(self, out):
        put(out, "Q", 1 << 30)

    def cuDeviceGetAttribute(self, out, attribute, device):
        major, minor = divmod(int(self.targets[low(device)][3:].rstrip("a")), 10)
        shared_kib = {8: 163, 9: 227, 10: 227, 12: 99}[major]
        put(out, "i", {75: major, 76: minor, 97: shared_kib << 10}[low(attribute)])

    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, "Q", 0x100 + low(device))

    def cuCtxGetCurrent(self, out):
        put(out, "Q", 0x100 + self.current)

    def cuCtxSetCurrent(self, context):
        self.current = context - 0x100

    def cuCtxGetDevice(self, out):
        put(out, "i", self.current)

    def cuPointerGetAttributes(self, count, attributes, outs, address):
        answers = {2: 0, 3: 0, 8: 0, 9: -2}  # The kind, the GPU's address, whether managed, and the device.
        if memory := self.memory_at(address):
            pointer = memory.device_address + address - memory.address
            answers = {2: min(memory.kind, DEVICE), 3: pointer, 8: memory.kind == MANAGED, 9: memory.device}
        for attribute, out in zip(
            get(attributes, f"{low(count)}i"), get(outs, f"{low(count)}Q"), strict=True
        ):
            put(out, {3: "Q", 8: "?"}.get(attribute, "i"), answers[attribute])

    def cuFuncSetAttribute(self, function, attribute, value):
        assert low(attribute) == 8
        self.handles[function].dynamic_lds = low(value)

    def read_image(self, address):
        """PTX, which ends at a NUL."""
        text = ctypes.string_at(address).decode()
        wanted, own = re.search(r"\.target sm_(\w+)\n", text)[1], self.targets[self.current][3:]
        assert wanted == own or int(wanted) <= int(own.rstrip("a"))  # Only its own GPU runs "sm_90a".
        name, listed, threads = re.search(
            r"\.entry (\w+)\((.*?)\)\s*\.reqntid (\d+)", text, re.DOTALL
        ).groups()
        arguments, end = {}, 0
        declarations = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,[]*(?:\[(\d+)\])?", listed)
        for index, (bits, count) in enumerate(declarations):
            size = int(bits) // 8 * int(count or 1)
            start = end + -end % size
            arguments[index] = slice(start, end := start + size)
        return text.encode(), {name: {"threads": int(threads), "dynamic_lds": 0, "arguments": arguments}}
