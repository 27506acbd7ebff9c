"""What tests need of the operating system, which not all of them have."""

import ctypes
import mmap
import os
import sys

import numpy as np
import pytest

from hipsr_dsl.host import linker, memory

HAS_LONG_DOUBLE = np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant
QUOTE = "'" if sys.platform == "win32" else '"'  # The most awkward one that a file's name may have.
UNDER_WINE = sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")
UNDER_QEMU = "QEMU_LD_PREFIX" in os.environ

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
needs_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="it needs Linux's /proc, /dev, loader or binaries"
)
needs_amd_assembler = pytest.mark.skipif(not linker.HAS_AMD_ASSEMBLER, reason="macOS has no AMD assembler")
needs_modes = pytest.mark.skipif(sys.platform == "win32", reason="files have no modes here")


def skip_unless_long_double_exceeds(dtype):
    if dtype is np.float64 and not HAS_LONG_DOUBLE:
        pytest.skip("the reference needs a long double that is wider than a double")


def untouched(size):
    """Gigabytes that cost only the pages that are used."""
    try:
        return memory.reserve(size)
    except OSError as error:  # Windows counts them all against its commit limit.
        if sys.platform != "win32":
            raise
        pytest.skip(f"cannot reserve {size:,} bytes: {error.strerror}")


def forbid_page(address):
    """Any access to it will end the process."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_int()))  # No access.
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0
