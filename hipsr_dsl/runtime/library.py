"""Loads a shared object from its bytes. With no file, a full disk or a noexec mount is no obstacle."""

from __future__ import annotations

import _ctypes
import ctypes
import itertools
import os
import weakref

_serial_numbers = itertools.count(2)


def load_library(name: str, binary: bytes) -> ctypes.CDLL:
    """The library is unloaded once nothing refers to the result."""
    with open(os.memfd_create(name[:200]), "wb") as memory:
        memory.write(binary)
        memory.flush()
        # `dlopen` returns an earlier library for a path that it has seen, and descriptor numbers are reused.
        # So each load spells the path in a way of its own: its serial number in binary, as "/" and "./".
        detour = "".join("./" if digit == "1" else "/" for digit in f"{next(_serial_numbers):b}")
        library = ctypes.CDLL(f"/proc/self/fd/{detour}{memory.fileno()}")
    unload = weakref.finalize(library, _ctypes.dlclose, library._handle)
    unload.atexit = False  # A daemon thread may still be inside it.
    return library
