"""Runs CPU code from Python's own threads, for a process that cannot have the native launcher."""

from __future__ import annotations

import ctypes
import math
from ctypes import c_int64, c_void_p

import numpy as np

from hipsr_dsl.launcher_abi import Code, Launch

_Kernel = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_int64, c_void_p)
_RANGES_A_THREAD = 8
_LEAST_SHARED_BYTES = 1 << 18  # Starting threads takes longer than a small launch.
_SCRATCH_ALIGNMENT = 64


class PlainLauncher:
    def meet_torch(self) -> None:
        """It has no use for PyTorch's threads."""

    def run(self, address: int) -> None:
        launch = Launch.from_address(address)
        code = Code.from_address(launch.code)
        total = math.prod((ctypes.c_int32 * 3).from_address(launch.grid))
        is_shared = launch.threads > 1 and launch.tensor_bytes >= _LEAST_SHARED_BYTES
        step = -(-total // (launch.threads * _RANGES_A_THREAD)) if is_shared else total

        def run_range(first: int) -> None:
            memory = np.empty(code.scratch_bytes + _SCRATCH_ALIGNMENT, np.uint8)
            scratch = memory.ctypes.data + -memory.ctypes.data % _SCRATCH_ALIGNMENT
            _Kernel(code.function)(launch.slots, launch.grid, first, min(first + step, total), scratch)

        if step == total:
            run_range(0)
            return
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(launch.threads) as pool:
            list(pool.map(run_range, range(0, total, step)))
