"""Runs a kernel's CPU code."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence

import numpy as np

from hipsr_dsl import dtypes
from hipsr_dsl.artifact import Artifact, Parameter
from hipsr_dsl.runtime.library import load_library

_SLOT_BYTES = 8


class CpuKernel:
    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._library = load_library(artifact.symbol, artifact.binary)

    def launch(self, grid: tuple[int, int, int], values: Sequence[int | float]) -> None:
        slots = b"".join(map(_slot, self._artifact.parameters, values))
        scratch = np.empty(self._artifact.resources["scratch_bytes"] + 64, np.uint8)
        self._library[self._artifact.symbol](
            slots,
            struct.pack("3i", *grid),
            ctypes.c_int64(0),
            ctypes.c_int64(math.prod(grid)),
            ctypes.c_void_p(scratch.ctypes.data + -scratch.ctypes.data % 64),
        )


def _slot(parameter: Parameter, value: int | float) -> bytes:
    dtype = dtypes.BY_NAME[parameter.dtype]
    if parameter.is_tensor or dtype.kind != "float":
        return struct.pack("Q", int(value) % (1 << 64))
    if dtype.array_name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  # It teaches NumPy the names of bfloat16 and fp8.
    with np.errstate(over="ignore"):
        return np.array(value, dtype.array_name).tobytes().ljust(_SLOT_BYTES, b"\0")
