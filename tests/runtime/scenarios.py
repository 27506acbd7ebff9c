"""Uses of a GPU. A process opens one runtime for good, so each scenario has a process of its own."""

import contextlib
import ctypes
import gc
import importlib
import io
import os
import shutil
import signal
import struct
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from runtime import stand_in, stand_in_pytorch

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl.host import rocm
from hipsr_dsl.host.libraries import loaded_libraries
from hipsr_dsl.runtime.drivers import DRIVERS

VENDORS = {"amd": (stand_in.Hip, "gfx942", "gfx1100"), "nvidia": (stand_in.Cuda, "sm_90a", "sm_80")}
SCENARIOS = []  # With the vendors that each applies to.


def scenario(*vendors):
    return lambda function: SCENARIOS.extend((vendor, function) for vendor in vendors or VENDORS)


def start(vendor, devices=1):
    runtime, *targets = VENDORS[vendor]
    if vendor == "nvidia":
        ctypes.CDLL(runtime.FILE)  # As the library that made the arrays would have.
    return runtime(*targets[:devices])


@hipsr.kernel
def scale(flag, n: tl.int32, x, factor: tl.float16, y, shift: tl.int64):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    scaled = tl.load(x + i, mask=i < n) * factor + shift
    tl.store(y + i, tl.where(flag, -scaled, scaled), mask=i < n)


def double(x, y, grid=(1,)):
    return scale[grid](False, x.host.size, x, 2.0, y, 0)


@scenario()
def a_launch_passes_its_grid_stream_and_arguments(vendor):
    gpu = start(vendor)
    stream = gpu.new_stream()
    x, y = gpu.array(range(100), stream=stream), gpu.array([9] * 100, stream=stream)

    scale[(2, 3, 4)](True, 99, x, 1.5, y, -(2**33))

    (launch,) = gpu.launches
    assert (launch.grid, launch.stream) == ((2, 3, 4), stream)
    sent = True, 99, x.host.ctypes.data, 1.5, y.host.ctypes.data, -(2**33)
    assert list(launch.arguments.values()) == list(map(struct.pack, "?iQeQq", sent))
    assert vendor == "nvidia" or list(launch.arguments) == ["flag", "n", "x", "factor", "y", "shift"]
    assert (y.host == 9).all(), "the launch does not wait"
    gpu.finish()
    assert y.host.tolist() == [*-(x.host[:99] * 1.5 - np.float32(2**33)), 9]


@scenario()
def each_device_has_its_own_module_and_the_current_device_is_kept(vendor):
    gpu = start(vendor, devices=2)
    pairs = [(gpu.array([1, 2], device=device), gpu.array([0, 0], device=device)) for device in (1, 0, 1)]

    targets = [double(x, y).target for x, y in pairs]

    assert targets == [gpu.targets[device] for device in (1, 0, 1)]
    assert [launch.device for launch in gpu.launches] == [1, 0, 1] and gpu.current == 0
    assert sum(call.endswith("ModuleLoadData") for call in gpu.calls) == 2
    gpu.finish()
    assert all(y.host.tolist() == [2, 4] for _, y in pairs)
    with pytest.raises(ValueError, match="`x` is on GPU 1, `y` is on GPU 0"):
        double(pairs[0][0], pairs[1][1])
    with pytest.raises(ValueError, match="the host has `y` and a GPU has `x`"):
        double(pairs[0][0], np.zeros(2, np.float32))


@scenario()
def tensors_live_until_their_launch_is_done(vendor):
    gpu = start(vendor)
    x, y = gpu.array([1, 2]), gpu.array([0, 0])
    watched = weakref.ref(x)
    double(x, y)
    del x
    double(y, y)
    gc.collect()
    assert watched() is not None

    gpu.finish()
    double(y, y)
    gc.collect()
    assert watched() is None
    assert sum(hasattr(handle, "mark") for handle in gpu.handles.values()) == 1, "events are freed"


@scenario()
def failures_are_named_and_leave_the_kernel_usable(vendor):
    gpu = start(vendor)
    x, y = gpu.array([1, 2]), gpu.array([0, 0])
    driver = DRIVERS[vendor]
    for function, status, name in [
        (driver.prefix + "ModuleLoadData", 209, "(?i)no_?binary_?for_?gpu"),
        (driver.prefix + "ModuleGetFunction", 500, "(?i)not_?found"),
        (driver.symbol("LaunchKernel"), 701, "(?i)launch_?out_?of_?resources"),
        (driver.symbol("LaunchKernel"), 54321, "54321"),
    ]:
        gpu.failures = {function: status}
        with pytest.raises(hipsr.DeviceError, match=name) as caught:
            double(x, y)
        assert f"scale() on GPU 0: {function} failed" in str(caught.value)
    gpu.failures = {}
    double(x, y)
    gpu.finish()
    assert y.host.tolist() == [2, 4]


@scenario()
def empty_and_oversized_grids_never_reach_the_runtime(vendor):
    gpu = start(vendor)
    x = gpu.array([1, 2])
    double(x, x, grid=(4, 0))
    for grid in [(1, 65537), (1, 1, 65537), *([(2**24,)] if vendor == "amd" else [])]:
        with pytest.raises(ValueError, match=r"scale\(\) exceeds this GPU's limit"):
            double(x, x, grid)
    assert not gpu.launches


@scenario("amd")
def threads_do_not_share_arguments(vendor):
    gpu = start(vendor)
    arrays = [gpu.array([number, 0]) for number in range(6)]
    threads = [threading.Thread(target=lambda x=x: [double(x, x) for _ in range(10)]) for x in arrays]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    gpu.finish()
    assert [x.host[0] for x in arrays] == [1024 * number for number in range(6)]


def assert_told_to_spawn(gpu, launch):
    if (child := os.fork()) == 0:
        gpu.calls.clear()
        try:
            launch()
        except hipsr.DeviceError as error:
            os._exit(0 if "`spawn`" in str(error) and not gpu.calls else 2)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@scenario("amd")
def a_forked_child_is_told_to_spawn(vendor):
    gpu = start(vendor)
    x = gpu.array([1, 2])
    double(x, x)
    assert_told_to_spawn(gpu, lambda: double(x, x))
    double(x, x)
    assert len(gpu.launches) == 2


@scenario()
def no_device_is_told_from_no_runtime(vendor):
    gpu = start(vendor, devices=0)
    with pytest.raises(hipsr.DeviceError, match="^no device: "):
        double(gpu.array([1]), gpu.array([1]))


@scenario("amd")
def no_runtime_is_told_from_no_device(vendor):
    os.environ["ROCM_PATH"] = os.getcwd()
    gpu = start(vendor)
    with pytest.raises(hipsr.DeviceError, match="^no HIP runtime: .*ROCM_PATH"):
        double(gpu.array([1]), gpu.array([1]))


@scenario("amd")
def a_runtime_that_cannot_be_loaded_is_named_before_those_that_are_absent(vendor):
    (broken := Path(rocm.FILES[-1]).absolute()).write_bytes(b"no library")
    rocm.candidates = lambda: [str(broken.with_name(name)) for name in rocm.FILES]
    gpu = start(vendor)
    with pytest.raises(hipsr.DeviceError, match=f"^no HIP runtime: .*{broken.name}: "):
        double(gpu.array([1]), gpu.array([1]))


@scenario("amd")
def compiling_for_a_named_target_opens_no_runtime(vendor):
    gpu, x = start(vendor), np.zeros(2, np.float32)
    scale.compile(False, 2, x, 2.0, x.copy(), 0, target="gfx942")
    assert not gpu.calls and not loaded_libraries("libamdhip64")


@scenario("amd")
def a_runtime_that_is_already_loaded_is_shared(vendor):
    bundled = os.path.abspath("libamdhip64.so.6.3.42134-9a63ab0")  # Releases are named like this.
    ctypes.CDLL(shutil.copy(f"{os.environ['ROCM_PATH']}/lib/libamdhip64.so", bundled))
    gpu = start(vendor)
    double(gpu.array([1, 2]), gpu.array([0, 0]))
    assert loaded_libraries("libamdhip64") == [bundled] and len(gpu.launches) == 1


@scenario("amd")
def the_runtime_in_amds_wheels_comes_before_rocm_path(vendor):
    packaged = Path(shutil.copy(rocm.candidates()[0], os.getcwd()))
    sys.modules["rocm_sdk"] = SimpleNamespace(find_libraries={"amdhip64": [packaged]}.get)
    gpu = start(vendor)
    double(gpu.array([1, 2]), gpu.array([0, 0]))
    assert loaded_libraries(rocm.STEM) == [str(packaged)] and len(gpu.launches) == 1


@scenario("amd")
def a_runtime_that_is_too_old_is_named(vendor):
    del stand_in.Hip.hipGetDevicePropertiesR0600
    (file := Path(rocm.FOLDER, rocm.FILES[-1])).parent.mkdir()
    file.write_bytes(stand_in.library_for(stand_in.Hip))
    os.environ["ROCM_PATH"] = os.getcwd()
    gpu = start(vendor)
    with pytest.raises(hipsr.DeviceError, match=f"{file.name} has no hipGetDeviceProp.*HIP 6 or later"):
        double(gpu.array([1]), gpu.array([1]))


@hipsr.kernel
def accumulate(is_negative, x, step, wide: tl.int64):
    tl.store(x, tl.load(x) + tl.where(is_negative, -step, step) + wide)


@scenario()
def pytorch_tensors_take_its_current_stream_and_repeat_natively(vendor):
    gpu = start(vendor, devices=2)
    pytorch = stand_in_pytorch.Disguise(vendor, gpu)
    x, y, streams = pytorch.zeros(device=0), pytorch.zeros(device=1), [gpu.new_stream() for _ in range(3)]
    for count, pytorch.streams[0] in enumerate(streams):
        accumulate[(2, 3)](True, x, 0.5 + count, -5 - count)
    gpu.finish()

    assert [(each.stream, each.grid) for each in gpu.launches] == [(stream, (2, 3, 1)) for stream in streams]
    assert [each.is_native for each in gpu.launches] == [False, True, True]
    assert x.item() == 6 * (-0.5 - 1.5 - 2.5 - 5 - 6 - 7) and x._version == 3

    def launch(x, grid=(1,)):
        accumulate[grid](True, x, 1.0, 2)
        return gpu.launches[-1].device, gpu.launches[-1].is_native

    assert [launch(y), launch(y), launch(x)] == [(1, False), (1, False), (0, True)]
    gpu.current = 1
    assert [launch(y), launch(x), gpu.current] == [(1, True), (0, False), 1]

    with pytest.raises(ValueError, match="exceeds this GPU's limit"):
        launch(y, grid=(1, 70_000))
    gpu.failures = {DRIVERS[vendor].symbol("LaunchKernel"): 701}
    with pytest.raises(hipsr.DeviceError, match="701"):
        launch(y)
    gpu.failures = {}
    assert_told_to_spawn(gpu, lambda: launch(y))

    other = gpu.array([0], device=1)
    watched, _ = weakref.ref(other), launch(other)
    del other
    gpu.finish()
    assert [launch(y), watched(), launch(y)] == [(1, False), None, (1, True)]


@scenario("nvidia")
def shared_memory_is_asked_for_at_each_launch(vendor):
    @hipsr.kernel
    def reverse(x, SIZE: tl.constexpr):
        i = tl.arange(0, SIZE)
        tl.store(x + i, tl.gather(tl.load(x + i), SIZE - 1 - i, 0))

    gpu = start(vendor)
    x = gpu.array(range(16384))
    compiled = reverse[(1,)](x, 16384, num_warps=32)
    gpu.finish()
    assert gpu.launches[0].lds_bytes == compiled.resources["lds_bytes"] > 48 << 10
    assert x.host.tolist() == list(range(16383, -1, -1))


@scenario("nvidia")
def later_gpus_get_the_newest_ptx_that_fits(vendor):
    gpu = start(vendor)
    gpu.targets = "sm_100", "sm_120"
    arrays = [gpu.array([1, 2], device=device) for device in (0, 1)]
    assert [double(x, x).target for x in arrays] == ["sm_90", "sm_89"]


@scenario()
def a_kernel_can_print_and_assert(vendor):
    @hipsr.kernel
    def guard(x):
        tl.device_print("x is", tl.load(x))
        tl.device_assert(tl.load(x) > 0, "x must be positive")

    os.environ["HIPSR_CHECK"] = "1"
    gpu = start(vendor)
    with pytest.raises(AssertionError, match="x must be positive"):
        guard[(1,)](gpu.array([-1]))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        guard[(1,)](gpu.array([2.5]))
    assert "x is" in printed.getvalue() and "2.5" in printed.getvalue()


@scenario()
def autotuning_restores_device_memory(vendor):
    @hipsr.autotune([hipsr.Config({}, num_warps=warps) for warps in (1, 2)], key=[])
    @hipsr.kernel
    def triple(x):
        i = tl.arange(0, 2)
        tl.store(x + i, tl.load(x + i) * 3)

    gpu = start(vendor)
    x = gpu.array([2, 5])
    triple[(1,)](x)
    gpu.finish()
    assert x.host.tolist() == [6, 15] and len(gpu.launches) > 2


def every_scenario():
    for module in ("capture_scenarios", "memory_scenarios", "timing_scenarios"):
        importlib.import_module(f"runtime.{module}")
    return SCENARIOS


def serve():
    """Answer each line of input, a scenario's number and a folder, with the exit status of its process."""
    for module in ("hipsr_dsl.compiler", "cuda.bindings.driver", *sys.argv[1:]):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)  # Once for all, as it would be most of each scenario's time.
    scenarios = every_scenario()
    for line in sys.stdin:
        number, folder = line.rstrip("\n").split(" ", 1)
        if (child := os.fork()) == 0:
            os.chdir(folder)
            for descriptor in (1, 2):
                os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
            signal.alarm(300)
            vendor, run = scenarios[int(number)]
            run(vendor)
            os._exit(0)
        print(os.waitpid(child, 0)[1], flush=True)
