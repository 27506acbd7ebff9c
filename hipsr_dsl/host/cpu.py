"""This machine's processor, and how much of it this process may use."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from hipsr_dsl.errors import HipsrError
from hipsr_dsl.host import cpuid
from hipsr_dsl.host.memory import C_LIBRARY, THIS_PROCESS
from hipsr_dsl.host.platforms import REQUIREMENT, SYSTEM, TRIPLES, Platform


class ArmFeature(NamedTuple):
    hwcap: int  # Its bit in Linux's `AT_HWCAP`, or 64 more than its bit in `AT_HWCAP2`.
    llvm: str
    apple: str = ""  # What macOS calls it, unless every Mac has it.


# The instruction sets that compiled code may use, as Linux names them.
ARM_FEATURES = {
    "asimd": ArmFeature(1, "neon"),
    "atomics": ArmFeature(8, "lse"),
    "asimdhp": ArmFeature(10, "fullfp16"),
    "asimdrdm": ArmFeature(12, "rdm"),
    "lrcpc": ArmFeature(15, "rcpc"),
    "sha3": ArmFeature(17, "sha3"),
    "asimddp": ArmFeature(20, "dotprod"),
    "asimdfhm": ArmFeature(23, "fp16fml"),
    "i8mm": ArmFeature(64 + 13, "i8mm", "FEAT_I8MM"),
    "bf16": ArmFeature(64 + 14, "bf16", "FEAT_BF16"),
    # Vectors are of fixed length now, but a bundle from the first release may need these.
    "sve": ArmFeature(22, "", "FEAT_SVE"),
    "sve2": ArmFeature(64 + 1, "", "FEAT_SVE2"),
}
APPLE_M1 = frozenset(name for name, feature in ARM_FEATURES.items() if not feature.apple)

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_CORES = Path("/sys/devices/system/cpu")
_CORES_COMPARED = 16  # Enough to reach a second cluster.


def platform() -> Platform:
    # `platform.machine` makes a slow query of Windows, and describes the machine rather than this Python.
    if sys.platform == "win32":
        machine = "x86_64" if "AMD64" in sys.version else "another architecture"
    else:
        machine = os.uname().machine.replace("arm64", "aarch64")
    if (found := Platform(machine, SYSTEM)) not in TRIPLES:
        raise HipsrError(f"{REQUIREMENT}. This Python is for {SYSTEM} on {machine}")
    return found


def identify() -> tuple[Any, frozenset[str], str]:
    """Its architecture, instruction sets and model."""
    if (architecture := platform().architecture) == "x86_64":
        return architecture, cpuid.features(), cpuid.model()
    if SYSTEM == "macos":
        asked = ARM_FEATURES.keys() - APPLE_M1
        found = (name for name in asked if any(_sysctl(f"hw.optional.arm.{ARM_FEATURES[name].apple}")))
        return architecture, APPLE_M1.union(found), _sysctl("machdep.cpu.brand_string").decode().rstrip("\0")
    get = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64)(("getauxval", C_LIBRARY))
    bits = get(_AT_HWCAP) | get(_AT_HWCAP2) << 64
    features = frozenset(name for name, each in ARM_FEATURES.items() if bits >> each.hwcap & 1)
    return architecture, features, _read(_CORES / "cpu0/regs/identification/midr_el1")


def has_unequal_cores() -> bool:
    if platform().architecture == "x86_64":
        return cpuid.is_hybrid()
    if SYSTEM == "macos":
        return True
    capacities = {_read(_CORES / f"cpu{number}/cpu_capacity") for number in range(_CORES_COMPARED)}
    return len(capacities - {""}) > 1


def usable_cores() -> int:
    if SYSTEM == "linux":
        return min(len(os.sched_getaffinity(0)), _quota())
    if SYSTEM == "windows":  # A mask covers one group of at most 64 cores, so only a narrowed one is a limit.
        allowed, present = ctypes.c_size_t(), ctypes.c_size_t()
        C_LIBRARY.GetProcessAffinityMask(THIS_PROCESS, ctypes.byref(allowed), ctypes.byref(present))
        if 0 != allowed.value != present.value:
            return allowed.value.bit_count()
    return os.cpu_count() or 1


@functools.cache
def _quota() -> int:
    """A container may see every core and be allowed the time of a few. More threads would be throttled."""
    try:
        quota, period = map(int, _read(Path("/sys/fs/cgroup/cpu.max")).split())
    except ValueError:  # There is no such file, or it says "max".
        return sys.maxsize
    return -(-quota // period)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _sysctl(name: str) -> bytes:
    """Empty if macOS does not know the name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    status = C_LIBRARY.sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if status else value.raw[: size.value]
