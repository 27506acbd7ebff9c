"""Runs a GPU kernel's code on the wave simulator, with host memory standing for the GPU's."""

from __future__ import annotations

import contextvars
import ctypes
import dataclasses
import math
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hipsr_dsl.artifact import Artifact
from hipsr_dsl.errors import SimulationError
from hipsr_dsl.runtime.kernel_arguments import ArgumentPacker, Grid, Values
from hipsr_dsl.runtime.library import load_library
from hipsr_dsl.runtime.reporting import HostLog

_PROGRAMS_A_CALL = 16  # Python sees Ctrl-C between calls.
_MAP_NORESERVE = 0x4000


@dataclasses.dataclass
class AccessCounts:
    """What simulated kernels did. An access is one instruction of one wave."""

    barriers: int = 0
    global_accesses: int = 0
    global_bytes: int = 0  # What the lanes asked for.
    global_transactions: int = 0  # The aligned 64-byte segments that each access touched.
    lds_accesses: int = 0
    lds_bank_conflicts: int = 0  # The cycles that accesses waited for a bank.


_COUNTERS = [field.name for field in dataclasses.fields(AccessCounts)]
_open_counts: contextvars.ContextVar[tuple[AccessCounts, ...]] = contextvars.ContextVar("counts", default=())
_per_thread = threading.local()


@contextmanager
def count_accesses() -> Iterator[AccessCounts]:
    """Count the memory accesses of the kernels that this thread runs on the wave simulator."""
    counts = AccessCounts()
    token = _open_counts.set((*_open_counts.get(), counts))
    try:
        yield counts
    finally:
        _open_counts.reset(token)


class _Report(ctypes.Structure):
    """The start of the scratch memory."""

    _fields_ = [
        ("fault_details", ctypes.c_uint64 * 2),
        ("fault", ctypes.c_char_p),
        *((name, ctypes.c_uint64) for name in ("fault_site", "fault_thread", "program", *_COUNTERS)),
    ]


class SimulatedKernel:
    def __init__(self, simulation: Artifact) -> None:
        self._artifact = simulation
        self._packer = ArgumentPacker(simulation.parameters)
        self._library = load_library(simulation.symbol, simulation.binary)
        self._run = self._library.hipsr_simulate
        self._run.argtypes = [
            ctypes.c_char_p,
            ctypes.c_void_p,
            ctypes.c_int64,
            ctypes.c_int64,
            ctypes.c_void_p,
        ]

    def launch(self, grid: Grid, values: Values) -> None:
        self.launch_packed(grid, self._packer.pack(values))

    def launch_packed(self, grid: Grid, arguments: bytes) -> None:
        report = _Report.from_buffer(_scratch(self._artifact.resources["scratch_bytes"]))
        ctypes.memset(ctypes.byref(report), 0, ctypes.sizeof(report))
        sizes, programs = (ctypes.c_int64 * 3)(*grid), math.prod(grid)
        for first in range(0, programs, _PROGRAMS_A_CALL):
            self._run(arguments, sizes, first, min(first + _PROGRAMS_A_CALL, programs), ctypes.byref(report))
            if report.fault:
                raise SimulationError(self._describe(report, grid))
        for counts in _open_counts.get():
            for name in _COUNTERS:
                setattr(counts, name, getattr(counts, name) + getattr(report, name))

    def log(self) -> HostLog:
        return HostLog(self._library)

    def _describe(self, report: _Report, grid: Grid) -> str:
        artifact, line = self._artifact, report.fault_site & 0xFFFFFFFF
        program = tuple(int(index) for index in np.unravel_index(report.program, grid, order="F"))
        instruction = artifact.stages["llvm"].split("\n")[line - 1].strip()
        return (
            f"{report.fault.decode().format(*report.fault_details)}\n"
            f"  Kernel {artifact.name}, simulated for {artifact.target}: program {program}, "
            f'thread {report.fault_thread}, line {line} of asm["llvm"]\n    {instruction}'
        )


def _scratch(size: int) -> mmap.mmap:
    """This thread's memory for the simulator. It is kept, as touching fresh pages would dominate a launch."""
    if len(getattr(_per_thread, "scratch", b"")) < size:
        _per_thread.scratch = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return _per_thread.scratch
