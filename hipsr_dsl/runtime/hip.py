"""AMD GPUs, through hip-python."""

from __future__ import annotations

import os
from typing import Any

from hipsr_dsl.artifact import Artifact
from hipsr_dsl.errors import DeviceError
from hipsr_dsl.runtime.gpu import NO_DEVICE, Device, Driver, loaded_libraries
from hipsr_dsl.runtime.kernel_arguments import Grid

_LIBRARY = "libamdhip64"
_SIMULATE = "With host tensors, HIPSR_TARGET=gfx942 runs a GPU's code on the wave simulator"


class Hip(Driver):
    name, prefix, get_current = "HIP", "hip", "hipGetDevice"
    create_event, launch_kernel, end_of_parameters = "hipEventCreateWithFlags", "hipModuleLaunchKernel", 3

    def _open(self) -> Any:
        try:
            from rocm.bindings import hip
            from rocm.bindings.util import paths
        except ImportError:
            raise DeviceError(
                "no HIP runtime: hip-python 10, which is for Linux on x86-64, is not installed"
            ) from None
        # PyTorch's streams point into its own copy of the runtime, which hip-python would not look for.
        find, loaded = paths.get_library_path, loaded_libraries(_LIBRARY)
        if loaded:
            paths.get_library_path = lambda name: os.fsencode(loaded[0]) if name == "amdhip64" else find(name)
        try:
            hip.hipRuntimeGetVersion()
        except RuntimeError as error:
            reason = str(error).partition("': b")[2][1:-1] or error
            raise DeviceError(
                f"no HIP runtime: {reason}. Install ROCm, or set ROCM_PATH. {_SIMULATE}"
            ) from None
        finally:
            paths.get_library_path = find
        if len(loaded := loaded_libraries(_LIBRARY)) > 1:
            raise DeviceError(
                f"this process has several HIP runtimes, which cannot share streams: {', '.join(loaded)}. "
                "Import PyTorch before anything else uses HIP, or point ROCM_PATH at its copy"
            )
        self.library = loaded[0] if loaded else os.fsdecode(find("amdhip64"))
        return hip

    def version(self) -> str:
        number = self.call("hipRuntimeGetVersion")
        return f"{number // 10_000_000}.{number // 100_000 % 100} ({', '.join(loaded_libraries(_LIBRARY))})"

    def _find_devices(self) -> list[Device]:
        count = 0 if self.call("hipInit", 0, tolerate=NO_DEVICE) else self.call("hipGetDeviceCount")
        if not count:
            raise DeviceError(
                f"no device: HIP {self.version()} finds no AMD GPU (hipErrorNoDevice). "
                f"Check HIP_VISIBLE_DEVICES, and that this user can open /dev/kfd. {_SIMULATE}"
            )
        found = [self.call("hipGetDeviceProperties", number) for number in range(count)]
        return [
            Device(number, device.name, device.gcnArchName.partition(":")[0], device.totalGlobalMem)
            for number, device in enumerate(found)
        ]

    def _find_owner(self, address: int) -> int:
        number = self.call("hipPointerGetAttributes", address).device
        if number < 0:
            raise DeviceError(f"the address {address:#x} is in no GPU's memory")
        return number

    def _has_happened(self, event: Any) -> bool:
        if not (has_happened := super()._has_happened(event)):
            self.api.hipGetLastError()  # Or PyTorch would take "not ready" for a failure of its next launch.
        return has_happened

    def largest_grid(self, threads: int) -> Grid:
        return min(2**31 - 1, (2**32 - 1) // threads), 65536, 65536

    def load_function(self, module: Any, artifact: Artifact) -> tuple[Any, int]:
        return self.call("hipModuleGetFunction", module, artifact.symbol.encode()), 0

    def enter(self, device: int) -> int | None:
        if (previous := self.call("hipGetDevice")) == device:
            return None
        self.call("hipSetDevice", device)
        return previous

    def leave(self, previous: int) -> None:
        self.call("hipSetDevice", previous)


DRIVER = Hip()
