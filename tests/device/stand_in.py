"""Stand-ins for `libamdhip64.so` and `libcuda.so.1`, called through the real hip-python and cuda-bindings.

The library is a row of trampolines into the classes here. They check what a real runtime would trust,
queue each launch on its stream, and run it on the wave simulator when something waits for that stream.
"""

import ctypes
import gc
import itertools
import os
import re
import struct
import traceback
from types import SimpleNamespace

import msgpack
import numpy as np

from hipsr_dsl.artifact import Artifact
from hipsr_dsl.jit.compilation import obtain_simulation
from hipsr_dsl.runtime.simulator import SimulatedKernel

HANDLER_VARIABLE = "STAND_IN_HANDLER"
MAX_ARGUMENTS = 11
INVALID_VALUE, NO_DEVICE, INVALID_HANDLE, NOT_FOUND, NOT_READY = 1, 100, 400, 500, 600
MACHINE_FLAGS = {0x4C: "gfx942", 0x41: "gfx1100"}


def library_for(runtime):
    """A shared object whose functions pass their name and arguments to the handler in the environment."""
    from hipsr_dsl.backends.llvm import toolchain
    from hipsr_dsl.backends.llvm.builder import Module
    from hipsr_dsl.backends.simulator.words import Code
    from hipsr_dsl.targets import host_cpu

    module = Module()
    for name in filter(lambda name: re.match("(hip|cu)[A-Z]", name), dir(runtime)):
        code, arguments = Code.define(module, name, MAX_ARGUMENTS, "i32")
        listed = code.word(code.allocate(f"[{MAX_ARGUMENTS} x i64]"))
        for index, argument in enumerate(arguments):
            listed[index] = argument
        variable = code.invoke("getenv", code.text(HANDLER_VARIABLE), returns="i64")
        handler = code.invoke("atol", variable, returns="i64").pointer()
        code.ret(code.emit("i32", f"call i32 {handler.ref}({code.text(name).value}, {listed.value})"))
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

    def __init__(self, runtime, array, device=0, stream=None):
        self.host = array
        runtime.owners[array.ctypes.data] = device
        self.__cuda_array_interface__ = {**array.__array_interface__, "version": 3, "stream": stream}


class Runtime:
    """What HIP and CUDA share. Set `failures[function]` to have it return that status."""

    def __init__(self, *targets):
        self.targets, self.current = targets, 0
        self.calls, self.launches, self.failures, self.owners = [], [], {}, {}
        self.handles, self.queues, self._numbers = {}, {}, itertools.count(0x1000, 16)
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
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

    def finish(self):
        for stream in self.queues:
            self.wait_for(stream)

    def _new(self, out=None, **fields):
        self.handles[number := next(self._numbers)] = SimpleNamespace(**fields)
        return put(out, "Q", number) if out else number

    def _queue(self, stream):
        assert stream < 3 or self.handles[stream].device == self.current, "another device's stream"
        return self.queues.setdefault(stream, [])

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
        self._new(
            out, device=self.current, address=address, image=image, kernels=kernels, simulated=simulated
        )

    def find_function(self, out, module, name):
        module = self.handles[module]
        assert module.device == self.current, "the real runtime aborts here"
        if (kernel := module.kernels.get(ctypes.string_at(name).decode())) is None:
            return NOT_FOUND
        return self._new(out, module=module, **kernel)

    def find_global(self, address, size, module, name):
        library = self.handles[module].simulated._library
        put(address, "Q", ctypes.addressof(ctypes.c_int64.in_dll(library, ctypes.string_at(name).decode())))
        put(size, "Q", 8 * 65536)

    def launch(self, function, gx, gy, gz, bx, by, bz, lds, stream, pointers, extra):
        function, grid = self.handles[function], tuple(map(low, (gx, gy, gz)))
        module = function.module
        assert ctypes.string_at(module.address, len(module.image)) == module.image, "the image was freed"
        assert module.device == self.current and all(grid)
        assert tuple(map(low, (bx, by, bz, lds))) == (function.threads, 1, 1, function.dynamic_lds)
        assert bool(pointers) != bool(extra)
        if extra:
            one, buffer, two, size, end = get(extra, "5Q")
            assert (one, two, end) == (1, 2, self.END)
            packed = ctypes.string_at(buffer, *get(size, "Q"))
        else:
            packed, places = b"", function.arguments.values()
            for place, address in zip(places, get(pointers, f"{len(places)}Q"), strict=True):
                packed = packed.ljust(place.start) + ctypes.string_at(address, place.stop - place.start)
        assert len(packed) == max((place.stop for place in function.arguments.values()), default=0)
        arguments = {name: packed[place] for name, place in function.arguments.items()}
        seen = {"grid": grid, "stream": stream, "device": self.current, "arguments": arguments}
        self.launches.append(SimpleNamespace(**seen, lds_bytes=low(lds), is_native=not extra))
        self._queue(stream).append(lambda: module.simulated.launch_packed(grid, packed))

    def wait_for(self, stream):
        while self.queues.get(stream):
            self.queues[stream].pop(0)()

    def copy(self, destination, source, size, stream):
        self._queue(stream).append(lambda: ctypes.memmove(destination, source, size))

    def create_event(self, out):
        self._new(out, stream=None, has_happened=False)

    def record_event(self, event, stream):
        event = self.handles[event]
        event.stream = stream
        self._queue(stream).append(lambda: setattr(event, "has_happened", True))

    def query_event(self, event):
        return 0 if self.handles[event].has_happened else NOT_READY

    def wait_for_event(self, event):
        self.wait_for(self.handles[event].stream)

    def time_events(self, out, start, stop):
        assert self.handles[start].has_happened and self.handles[stop].has_happened
        put(out, "f", 1.0)

    def destroy_event(self, event):
        del self.handles[event]


class Hip(Runtime):
    FILE, END = "libamdhip64.so", 3

    hipInit, hipGetDeviceCount = Runtime.init, Runtime.count_devices
    hipModuleLoadData, hipModuleGetFunction = Runtime.load, Runtime.find_function
    hipModuleGetGlobal, hipModuleLaunchKernel = Runtime.find_global, Runtime.launch
    hipStreamSynchronize, hipEventSynchronize = Runtime.wait_for, Runtime.wait_for_event
    hipMemcpyDtoHAsync = hipMemcpyHtoDAsync = Runtime.copy
    hipEventCreateWithFlags, hipEventRecord = Runtime.create_event, Runtime.record_event
    hipEventQuery, hipEventDestroy = Runtime.query_event, Runtime.destroy_event
    hipEventElapsedTime = Runtime.time_events

    def hipGetLastError(self):
        return 0

    def hipRuntimeGetVersion(self, out):
        put(out, "i", 70_100_000)

    def hipGetDevice(self, out):
        put(out, "i", self.current)

    def hipSetDevice(self, device):
        self.current = low(device)

    def hipGetDevicePropertiesR0600(self, out, device):
        put(out, "256s32xQ", b"Stand-in", 1 << 30)
        put(out + 1160, "256s", f"{self.targets[low(device)]}:sramecc+:xnack-".encode())

    def hipPointerGetAttributes(self, out, address):
        put(out, "ii", 2, self.owners.get(address, -2))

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


class Cuda(Runtime):
    FILE, END = "libcuda.so.1", 0

    cuInit, cuDeviceGetCount = Runtime.init, Runtime.count_devices
    cuModuleLoadData, cuModuleGetFunction = Runtime.load, Runtime.find_function
    cuModuleGetGlobal, cuLaunchKernel = Runtime.find_global, Runtime.launch
    cuStreamSynchronize, cuEventSynchronize = Runtime.wait_for, Runtime.wait_for_event
    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync = Runtime.copy
    cuEventCreate, cuEventRecord = Runtime.create_event, Runtime.record_event
    cuEventQuery, cuEventDestroy = Runtime.query_event, Runtime.destroy_event
    cuEventElapsedTime = Runtime.time_events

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
        major, minor = divmod(int(self.targets[low(device)][3:]), 10)
        shared_kib = {8: 163, 9: 227, 10: 227, 12: 99}[major]
        put(out, "i", {75: major, 76: minor, 97: shared_kib << 10}[low(attribute)])

    def cuDevicePrimaryCtxRetain(self, out, device):
        put(out, "Q", 0x100 + low(device))

    def cuCtxGetCurrent(self, out):
        put(out, "Q", 0x100 + self.current)

    def cuCtxSetCurrent(self, context):
        self.current = context - 0x100

    def cuPointerGetAttribute(self, out, attribute, address):
        assert low(attribute) == 9
        return put(out, "i", self.owners[address]) if address in self.owners else INVALID_VALUE

    def cuFuncSetAttribute(self, function, attribute, value):
        assert low(attribute) == 8
        self.handles[function].dynamic_lds = low(value)

    def read_image(self, address):
        """PTX, which ends at a NUL."""
        text = ctypes.string_at(address).decode()
        assert int(re.search(r"\.target sm_(\d+)\n", text)[1]) <= int(self.targets[self.current][3:])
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
