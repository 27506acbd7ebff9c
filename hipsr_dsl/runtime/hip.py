"""AMD GPUs, through HIP's runtime library."""

from __future__ import annotations

import contextlib
from typing import Any

from hipsr_dsl.errors import DeviceError
from hipsr_dsl.host import process, rocm
from hipsr_dsl.host.libraries import loaded_libraries
from hipsr_dsl.runtime import framework
from hipsr_dsl.runtime.gpu import Allocation, Device, Driver
from hipsr_dsl.runtime.hip_bindings import Bindings
from hipsr_dsl.runtime.kernel_arguments import Grid

_MEMORY_KINDS: dict[int, Any] = {1: "pinned", 2: "device", 3: "managed"}
_GLOBAL_CAPTURE = 0
_SIMULATE = "With host tensors, HIPSR_TARGET=gfx942 runs a GPU's code on the wave simulator"


class Hip(Driver):
    name, vendor, prefix, stem = "HIP", "amd", "hip", rocm.STEM
    advice = f"Check HIP_VISIBLE_DEVICES, and {rocm.ACCESS}. {_SIMULATE}"
    spellings = {
        **{name: f"Module{name}" for name in ("LaunchKernel", "LaunchCooperativeKernel")},
        **{name: f"{name}WithFlags" for name in ("EventCreate", "StreamCreate", "GraphInstantiate")},
        **{"CtxGetCurrent": "GetDevice", "CtxSetCurrent": "SetDevice", "CtxSynchronize": "DeviceSynchronize"},
        **{"MemAlloc": "Malloc", "MemFree": "Free", "MemHostAlloc": "HostMalloc"},
        "DeviceGetCount": "GetDeviceCount",
    }

    def _open(self) -> Bindings:
        # PyTorch's streams point into its own copy of the runtime, so one that is loaded comes first.
        if len(loaded := loaded_libraries(self.stem)) > 1:
            raise DeviceError(
                f"this process has several HIP runtimes, which cannot share streams: {', '.join(loaded)}. "
                "Import PyTorch before anything else uses HIP, or point ROCM_PATH at its copy"
            )
        failures = {}
        for path in loaded or rocm.candidates():
            try:
                bindings, self.library = Bindings(path), path
                return bindings
            except OSError as error:
                failures[path] = error
        nearest = min(failures, key=lambda path: rocm.is_absent(path, failures[path]))
        reason = str(failures[nearest]).partition(". Try using")[0]  # The rest is for users of ctypes.
        reason = reason.replace("%1", nearest)  # Windows leaves the name for its caller to fill in.
        raise DeviceError(f"no HIP runtime: {reason}. {rocm.INSTALL}. {_SIMULATE}")

    def version(self) -> str:
        number = self.call("RuntimeGetVersion")
        return f"{number // 10_000_000}.{number // 100_000 % 100} ({', '.join(loaded_libraries(self.stem))})"

    def _describe(self, number: int) -> Device:
        device = self.call("GetDevicePropertiesR0600", number)
        name, target = device.name.decode(errors="replace"), device.gcnArchName.decode().partition(":")[0]
        return Device(number, name, target, device.totalGlobalMem)

    def locate(self, address: int) -> Allocation | None:
        self.devices()
        found = self.call("PointerGetAttributes", address)
        kind = _MEMORY_KINDS.get(found.type)
        return kind and Allocation(kind, found.device, found.devicePointer)

    def current_device(self) -> int:
        return self.call("GetDevice")

    def is_started(self) -> bool:
        """Any call would start HIP. Where it is loaded early, the sign is its open device."""
        if framework.loads_hip_early():
            return process.has_open("/dev/kfd")
        with contextlib.suppress(DeviceError):
            return bool(self.devices())
        return False

    def begin_capture(self, stream: int) -> None:
        self.call("StreamBeginCapture", stream, _GLOBAL_CAPTURE)

    def can_capture_cooperative_launches(self) -> bool:
        """HIP 6.3 runs such a launch at once, and leaves it out of the graph."""
        return self.call("RuntimeGetVersion") >= 70_000_000

    def _forget_status(self) -> None:
        self.api.hipGetLastError()  # Or PyTorch would take it for a failure of its next launch.

    def largest_grid(self, threads: int) -> Grid:
        return min(2**31 - 1, (2**32 - 1) // threads), 65536, 65536
